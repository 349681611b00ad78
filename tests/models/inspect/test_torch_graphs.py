"""Graphs printed by torch itself, in each of its ways."""

import json
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pastes import PASTES, paste
from torch import nn

from quantlab.mil.text.pasted import read_dump
from quantlab.models.inspect import inspect_model
from quantlab.models.inspect.recipe import write_recipe
from quantlab.models.inspect.summary import summarize
from quantlab.support.errors import InputError

ROLES = {
    "embed": "embedding",
    "conv": "conv",
    "qkv": "attention",
    "out": "attention",
    "mlp.0": "mlp",
    "mlp.2": "mlp",
    "head": "head",
}
FORMS = ("nodes", "program", "unlifted", "traced nodes", "traced", "traced readable")


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.conv = nn.Embedding(50, 8), nn.Conv1d(8, 8, 3, padding=1, groups=2)
        self.qkv, self.out = nn.Linear(8, 24), nn.Linear(8, 8, bias=False)
        self.mlp = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
        self.head = nn.Linear(8, 50, bias=False)
        self.register_buffer("gain", torch.ones(8))

    def forward(self, tokens):
        x = self.conv(self.embed(tokens).transpose(1, 2)).transpose(1, 2) * self.gain
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        x = x + self.out(nn.functional.scaled_dot_product_attention(q, k, v))
        return self.head(x + self.mlp(x))


@pytest.fixture(scope="module")
def graphs():
    """Each printed form, with the graph that it was printed from."""
    program = torch.export.export(Tiny(), (torch.zeros(1, 5, dtype=torch.long),))
    unlifted, traced = program.module(), torch.fx.symbolic_trace(Tiny())
    return {
        "nodes": (str(program.graph), program.graph),
        "program": (str(program), program.graph),
        "unlifted": (unlifted.print_readable(print_output=False), unlifted.graph),
        "traced nodes": (str(traced.graph), traced.graph),
        "traced": (str(traced), traced.graph),
        "traced readable": (traced.print_readable(print_output=False), traced.graph),
    }


@pytest.fixture(scope="module")
def inspected(tmp_path_factory):
    path = tmp_path_factory.mktemp("graphs") / "graph.txt"

    def call(text):
        path.write_bytes(text.encode())
        return inspect_model(path)

    return call


@pytest.mark.parametrize("form", FORMS)
def test_every_call_and_input_is_found(graphs, inspected, form):
    text, graph = graphs[form]
    report = inspected(text)
    assert sum(report.ops.values()) == sum(node.op.startswith("call_") for node in graph.nodes)
    assert list(report.functions["forward"].inputs) == ["tokens"]
    assert len(report.functions["forward"].outputs) == 1
    assert not report.truncated
    assert not report.custom_ops


def test_an_exported_program_gives_shapes_roles_and_bytes(graphs, inspected):
    text, graph = graphs["program"]
    report = inspected(text)
    assert {w.name: (w.shape, w.scheme, w.bytes, w.roles) for w in report.weights} == {
        f"p_{name.replace('.', '_')}": (
            tuple(value.shape),
            "fp32",
            value.nbytes,
            (ROLES.get(name.removesuffix(".weight"), "other"),),
        )
        for name, value in Tiny().named_parameters()
    }
    targets = (str(node.target) for node in graph.nodes if node.op == "call_function")
    assert Counter(t for t in targets if t.startswith("aten")).items() <= report.ops.items()
    assert report.buffers == ["b_gain"]
    assert report.functions["forward"].inputs == {"tokens": "i64[1, 5]"}


@pytest.mark.parametrize("form", ["traced", "unlifted"])
def test_a_module_gives_its_layers_weights(graphs, inspected, form):
    weights = {w.name: (w.shape, w.roles) for w in inspected(graphs[form][0]).weights}
    parameters = dict(Tiny().named_parameters())
    for layer, role in ROLES.items():
        assert weights[f"{layer}.weight"] == (tuple(parameters[f"{layer}.weight"].shape), (role,))


@pytest.mark.slow
@given(form=st.sampled_from(FORMS), pastes=PASTES)
def test_decoration_changes_nothing(graphs, inspected, form, pastes):
    text = graphs[form][0]
    assert inspected(paste(text, pastes)).to_json() == inspected(text).to_json()


@pytest.mark.slow
@given(form=st.sampled_from(FORMS), pastes=PASTES, data=st.data())
def test_a_cut_is_reported_and_adds_nothing(graphs, inspected, form, pastes, data):
    text = graphs[form][0]
    start = text.index("def forward(self" if "def forward" in text else "graph():") + 16
    end = data.draw(st.integers(start, text.rindex("return ") + 7))
    whole, report = inspected(text), inspected(paste(text[:end], pastes))
    assert report.truncated
    assert Counter(report.ops) <= Counter(whole.ops)
    assert {w.name for w in report.weights} <= {w.name for w in whole.weights}
    assert "cut off" in summarize(report)
    assert json.dumps(report.to_json())


def test_a_custom_op_is_reported(inspected):
    @torch.library.custom_op("inspection_tests::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    double.register_fake(torch.empty_like)

    class Doubles(nn.Module):
        def forward(self, x):
            return double(x).relu()

    report = inspected(str(torch.export.export(Doubles(), (torch.ones(2),))))
    assert report.custom_ops == ["inspection_tests.double.default"]
    assert "inspection_tests.double.default" in report.warnings[0]


def test_a_torch_graph_gives_no_recipe_and_no_mil(graphs, inspected, tmp_path):
    with pytest.raises(InputError, match="does not say how Core ML stores"):
        write_recipe(inspected(graphs["program"][0]))
    (tmp_path / "graph.txt").write_text(graphs["nodes"][0])
    with pytest.raises(InputError, match="torch graph, not MIL"):
        read_dump(tmp_path / "graph.txt")
