import os
import tempfile

import coremltools
import numpy as np
import pytest
import torch
from builders import reload_with_coremltools
from run_files import read_csv, write_recipe
from transformers.models.qwen2_5_vl import configuration_qwen2_5_vl, modeling_qwen2_5_vl

import quantlab
from quantlab.mil.read import read_package
from quantlab.models.convert.pt2 import load_pt2
from quantlab.weights.sites import survey

pytestmark = pytest.mark.slow


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = torch.nn.Embedding(50, 64)
        self.dropout = torch.nn.Dropout(0.5)
        self.layer = torch.nn.Linear(64, 48)

    def forward(self, x, ids):
        hidden = self.layer(self.dropout(x + self.table(ids)))
        return {"hidden": hidden, "pooled": hidden.mean(0)}


def example(rows=4, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {
        "x": torch.randn(rows, 64, generator=generator),
        "ids": torch.randint(50, (rows,), generator=generator),
    }


def assert_matches(path, module, inputs, **fixed):
    actual = quantlab.load(path).predict({name: t.numpy() for name, t in inputs.items()})
    with torch.no_grad():
        expected = module.eval()(**inputs, **fixed)
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert np.linalg.norm(actual[name] - value.numpy()) < 3e-3 * value.norm().item(), name


@pytest.mark.parametrize("inputs", [example(), tuple(example().values())])
def test_a_module_converts_with_its_own_names_and_is_left_as_it_was(inputs, tmp_path):
    module = Network()
    out = quantlab.convert_module(module, inputs, tmp_path / "m.mlpackage", os="ios17")
    assert module.dropout.training
    assert_matches(out, module, example(seed=1))
    assert [site.name for site in survey(read_package(out)).sites] == [
        "table_weight",
        "layer_weight",
    ]
    assert read_package(out).os == 17
    with pytest.raises(quantlab.InputError, match="already exists"):
        quantlab.convert_module(module, inputs, out)


def test_a_pt2_file_keeps_its_flexible_shapes_and_serves_as_a_model(cli, tmp_path):
    rows, file = torch.export.Dim("rows", min=2, max=16), tmp_path / "network.pt2"
    shapes = {"x": {0: rows}, "ids": {0: rows}}
    torch.export.save(
        torch.export.export(Network().eval(), (), example(), dynamic_shapes=shapes), file
    )
    status, _, errors = cli("convert", file, "--out", tmp_path / "m.mlpackage")
    assert status == 0, errors
    assert_matches(tmp_path / "m.mlpackage", Network(), example(rows=9))

    np.savez(tmp_path / "sample.npz", **example())
    recipe = write_recipe(
        tmp_path / "mine.yaml", model="network.pt2", evaluate={"data": "sample.npz"}
    )
    assert 30 < quantlab.run(recipe, tmp_path / "run").rows["quantized"]["sqnr_db"] < 60


def test_temporary_files_go_beside_the_output_only_while_converting(tmp_path, monkeypatch):
    before, during = tempfile.gettempdir(), []

    def fail(*_, **__):
        during.append(tempfile.gettempdir())
        raise ValueError("unknown op")

    monkeypatch.setattr(coremltools, "convert", fail)
    with pytest.raises(quantlab.InputError, match="unknown op"):
        quantlab.convert_module(torch.nn.Linear(2, 2), torch.ones(2), tmp_path / "m.mlpackage")
    assert during[0].startswith(str(tmp_path))
    assert tempfile.gettempdir() == before
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("setting", [None, "0"])
def test_loading_a_pt2_file_restores_the_environment(setting, tmp_path, monkeypatch):
    if setting:
        monkeypatch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", setting)
    program = torch.export.export(torch.nn.Linear(2, 2), (torch.ones(2),))
    torch.export.save(program, tmp_path / "m.pt2")
    load_pt2(tmp_path / "m.pt2")
    assert os.environ.get("TORCH_FORCE_WEIGHTS_ONLY_LOAD") == setting


def test_a_damaged_pt2_file_is_named(cli, tmp_path):
    (tmp_path / "bad.pt2").write_bytes(b"not a zip")
    status, _, errors = cli("convert", tmp_path / "bad.pt2", "--out", tmp_path / "m.mlpackage")
    assert status == 2
    assert "torch cannot load" in errors


class Branching(torch.nn.Module):
    def forward(self, x, read):
        return x * 2 if read(x) else -x


@pytest.mark.parametrize(
    ("read", "message"),
    [
        (lambda x: x[0] > 0, "reads the values of an input"),
        (lambda x: x.tolist()[0] > 0, "differs from its source"),
    ],
)
def test_a_graph_that_would_serve_only_its_example_is_refused(read, message, tmp_path):
    with pytest.raises(quantlab.InputError, match=message):
        quantlab.convert_module(
            Branching(), torch.tensor([1.0, -1.0]), tmp_path / "m.mlpackage", fixed={"read": read}
        )
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")
def test_a_qwen_vision_tower_converts_and_is_quantized(tmp_path):
    config = configuration_qwen2_5_vl.Qwen2_5_VLVisionConfig(
        depth=2,
        hidden_size=64,
        intermediate_size=96,
        num_heads=4,
        patch_size=4,
        window_size=16,
        out_hidden_size=48,
        fullatt_block_indexes=[1],
        initializer_range=0.1,
    )
    torch.manual_seed(0)
    tower = modeling_qwen2_5_vl.Qwen2_5_VisionTransformerPretrainedModel._from_config(config)
    grid, patches = torch.tensor([[1, 8, 6]]), torch.randn(8, 48, 96)
    out = quantlab.convert_module(
        tower, patches[0], tmp_path / "tower.mlpackage", fixed={"grid_thw": grid}
    )
    assert_matches(out, tower, {"hidden_states": patches[1]}, grid_thw=grid)

    for index, sample in enumerate(patches):
        folder = tmp_path / ("test" if index < 2 else "calibration")
        folder.mkdir(exist_ok=True)
        np.savez(folder / f"{index}.npz", hidden_states=sample)
    overrides = {
        "model": out,
        "calibration.data": tmp_path / "calibration",
        "evaluate.data": tmp_path / "test",
    }
    result = quantlab.run("vision-tower", tmp_path / "run", overrides=overrides)
    layers = read_csv(result.folder / "layers.csv", "shape")
    assert {(row["scheme"], row["method"]) for row in layers.values()} == {("int8", "gptq")}
    assert layers["64x3x2x4x4"]["role"] == "conv"
    assert result.rows["quantized"]["cosine"] > 0.999
    assert "main" in reload_with_coremltools(result.package).functions


def test_an_output_name_that_core_ml_forbids_is_changed_with_a_warning(tmp_path):
    class Dotted(torch.nn.Module):
        def forward(self, x):
            return {"pred.logits": x + 1, "state": x * 3}

    with pytest.warns(quantlab.QuantlabWarning, match="does not allow those names"):
        out = quantlab.convert_module(Dotted(), torch.ones(2), tmp_path / "m.mlpackage")
    assert [y.tolist() for y in quantlab.load(out).predict({"x": [2, 2]}).values()] == [
        [3, 3],
        [6, 6],
    ]


def test_one_tensor_returned_twice_is_named_as_the_cause(tmp_path):
    class Twice(torch.nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return y, y

    with pytest.raises(quantlab.InputError, match="returns one tensor twice"):
        quantlab.convert_module(Twice(2, 2), torch.ones(2), tmp_path / "twice.mlpackage")
