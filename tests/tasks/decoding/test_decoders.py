"""Decoders from elsewhere that take one token a call."""

import json

import coremltools as ct
import numpy as np
import pytest
import torch
from builders import DTYPES, build, mb
from coremltools.converters.mil.mil import get_new_symbol
from language_models import LENGTH, byte_tokenizer
from run_files import read_csv, write_recipe
from step_decoders import EMBEDDING, SLOTS, VOCABULARY, WIDTH, expected_logits, step_decoder

import quantlab
from quantlab.fitting.statistics.hessians import input_statistics
from quantlab.fitting.statistics.matrices import stored_weight
from quantlab.mil.read import read_package
from quantlab.mil.write import write_package
from quantlab.models.convert import open_model
from quantlab.runtime.model import Model
from quantlab.support.errors import InputError, recorded_warnings
from quantlab.tasks.data.samples import Sample
from quantlab.tasks.decoding.decoder import BatchedDecoder, SteppedDecoder, decoder
from quantlab.tasks.language import causal_lm
from quantlab.tasks.language.inputs import find_interface
from quantlab.tasks.names import Names
from quantlab.tasks.runner import whole
from quantlab.weights.sites import survey

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")]

TOKENS = np.random.default_rng(3).integers(VOCABULARY, size=SLOTS)
SAMPLE = Sample("tokens", "", dict)

BATCHED = [
    {},
    {"store": "each", "position": (1, 1), "mask": "additive", "hot": "write"},
    {"write": "added", "mask": "visible", "hot": "keep", "conv": True},
    {"write": "select", "mask": "hidden", "hot": "write"},
    {"store": "by caller", "mask": "additive", "hot": "write"},
    {"write": "slice"},
    {"write": "scatter", "store": "each"},
    {"write": "scatter_along_axis"},
    {"write": "scatter_nd"},
    {"store": "state"},
    {"store": "stacked state", "mask": "additive"},
]
STEPPED = [
    {"write": "blend"},
    {"write": "shift", "mask": "additive"},
    {"write": "append", "store": "by caller", "mask": "additive"},
]


def open_decoder(path, names=None):
    model = quantlab.load(path)
    with recorded_warnings() as warnings:
        return decoder(model, find_interface(model, names), lambda _: TOKENS), warnings


def logits_of(runner, weights=None):
    return whole(runner.run(SAMPLE, weights)["logits"]).cpu()


@pytest.mark.parametrize("style", [*BATCHED, *STEPPED], ids=str)
def test_a_decoder_is_driven_from_its_graph(style, tmp_path):
    runner, warnings = open_decoder(step_decoder(tmp_path / "m.mlpackage", **style))
    assert isinstance(runner, BatchedDecoder) == (style in BATCHED) == (not warnings), warnings
    assert style in BATCHED or "one token at a time" in warnings[0]
    torch.testing.assert_close(logits_of(runner), expected_logits(TOKENS), atol=1e-4, rtol=1e-4)


def test_batching_rounds_to_fp16_where_steps_do(llama):
    """Before iOS 18 attention is spelt out, so each of its ops is rounded."""
    package = open_model(str(llama), layout="step", length=LENGTH, os=16)
    found = {}
    for precision in ("fp32", "fp16"):
        model = Model(package, precision=precision)
        batched, stepped = (
            logits_of(kind(model, find_interface(model), lambda _: TOKENS))
            for kind in (BatchedDecoder, SteppedDecoder)
        )
        found[precision] = stepped, (batched - stepped).abs().median()
    assert found["fp32"][1] < 1e-5
    assert found["fp16"][1] < (found["fp16"][0] - found["fp32"][0]).abs().median() / 4


def test_a_graph_that_does_not_hide_the_future_is_stepped(tmp_path):
    runner, warnings = open_decoder(step_decoder(tmp_path / "m.mlpackage", unmasked=True))
    assert type(runner) is SteppedDecoder
    assert "other logits than real steps" in warnings[0]


@pytest.mark.parametrize(
    "style", [{"hot": "write"}, {"write": "slice"}, {"write": "scatter"}], ids=str
)
def test_a_ring_is_stepped_past_its_end(style, tmp_path):
    model = quantlab.load(step_decoder(tmp_path / "m.mlpackage", **style, ring=5))
    interface = find_interface(model)
    assert interface.length == 5
    longer = type(interface)(**vars(interface) | {"length": SLOTS})
    with pytest.warns(quantlab.QuantlabWarning, match="used again"):
        runner = decoder(model, longer, lambda _: TOKENS)
    torch.testing.assert_close(logits_of(runner), expected_logits(TOKENS, 5), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("style", [{"conv": True}, {"store": "stacked state"}], ids=str)
def test_batching_gives_the_hessians_and_gradients_of_stepping(style, tmp_path):
    model = quantlab.load(step_decoder(tmp_path / "m.mlpackage", **style))
    sites, found = survey(model.package).sites, []
    for kind in (BatchedDecoder, SteppedDecoder):
        runner = kind(model, find_interface(model), lambda _: TOKENS)
        passed = input_statistics(runner, [SAMPLE, SAMPLE], sites)
        statistics = {site.name: result for group, result in passed for site in group}
        assert {result.count for result in statistics.values()} == {2 * SLOTS}
        leaves = {s.ops[0]: stored_weight(s, model.device).requires_grad_() for s in sites}
        logits_of(runner, leaves).logsumexp(-1).sum().backward()
        found.append([statistics[site.name].hessian for site in sites])
        found[-1] += [leaf.grad for leaf in leaves.values()]
    torch.testing.assert_close(*found, atol=1e-3, rtol=1e-3)


def test_names_go_before_what_is_worked_out(tmp_path):
    path = step_decoder(tmp_path / "m.mlpackage", mask="additive")
    model = quantlab.load(path)
    assert find_interface(model, Names(masks={"c": "hidden"})).masks["c"].kind == "hidden"
    assert find_interface(model, Names(lengths=["a"])).counters == {"a": 1}
    with pytest.raises(InputError, match="unknown input in `interface` 'e7'"):
        find_interface(model, Names(caches={"e7": "x"}))
    with pytest.raises(InputError, match=r"how the output .* fits the cache 'e0'"):
        find_interface(model, Names(caches={"e0": list(model.outputs)[-1]}))


def test_a_counter_that_may_be_a_length_gets_a_warning_until_it_is_named(tmp_path):
    path = step_decoder(tmp_path / "m.mlpackage", from_one=True)
    package = ct.models.MLModel(str(path), skip_model_load=True)
    spec = package.get_spec()
    ct.utils.rename_feature(spec, "a", "seq_len")
    renamed = ct.models.MLModel(spec, weights_dir=package.weights_dir, skip_model_load=True)
    renamed.save(str(tmp_path / "renamed.mlpackage"))
    model = quantlab.load(tmp_path / "renamed.mlpackage")
    with pytest.warns(quantlab.QuantlabWarning, match="'seq_len' is fed the position") as caught:
        counters = [
            find_interface(model, n).counters for n in (Names(), Names(lengths=["seq_len"]))
        ]
    assert (counters, len(caught)) == ([{"seq_len": 0}, {"seq_len": 1}], 1)


def test_a_model_without_a_cache_is_refused(tmp_path):
    path = build(
        tmp_path / "m.mlpackage", lambda t: mb.gather(x=EMBEDDING, indices=t), [((1, 1), "int32")]
    )
    with pytest.raises(
        InputError, match=r"cannot tell which of its inputs are caches.*`interface`"
    ):
        find_interface(quantlab.load(path))


def test_a_stateful_model_that_takes_many_tokens_gets_one_call(tmp_path):
    """The width of its mask tells it how much of the cache is in use."""

    def body(a, b, c):
        x = mb.expand_dims(x=mb.gather(x=EMBEDDING.astype(np.float16), indices=a), axes=[1])
        end = mb.concat(values=[[1, 1], mb.gather(x=mb.shape(x=b), indices=[3]), [WIDTH]], axis=0)
        new = mb.slice_update(x=mb.read_state(input=c), update=x, begin=[0] * 4, end=end)
        keys = mb.slice_by_index(
            x=mb.coreml_update_state(state=c, value=new), begin=[0] * 4, end=end
        )
        scores = mb.add(x=mb.matmul(x=x, y=keys, transpose_y=True), y=b)
        y = mb.matmul(x=mb.softmax(x=scores), y=keys)
        return mb.linear(x=mb.squeeze(x=y, axes=[1]), weight=EMBEDDING.astype(np.float16))

    count, keys = get_new_symbol(), get_new_symbol()
    state = mb.StateTensorSpec((1, 1, SLOTS, WIDTH), DTYPES["fp16"])
    specs = [((1, count), "int32"), ((1, 1, count, keys), "fp16"), state]
    path = build(tmp_path / "m.mlpackage", body, specs)
    package = read_package(path)
    for feature in package.spec.description.input:
        ranges = feature.type.multiArrayType.shapeRange.sizeRanges
        for size in (r for r in ranges if r.upperBound != 1):
            size.lowerBound, size.upperBound = 1, SLOTS
    model = Model(package)
    (logits,) = model.predict(find_interface(model).inputs(TOKENS), model.make_state()).values()
    x = torch.tensor(EMBEDDING[TOKENS])[None]
    expected = torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True, scale=1.0)
    np.testing.assert_allclose(logits, expected.numpy() @ EMBEDDING.T, atol=3e-3)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    byte_tokenizer().save_pretrained(folder)
    return folder


def test_a_search_ends_alike_batched_and_stepped(tokenizer, texts, tmp_path, monkeypatch):
    monkeypatch.setattr(causal_lm, "_LOGITS_AT_ONCE", 2 * VOCABULARY)
    monkeypatch.setattr(causal_lm, "_LOGITS_MADE_AT_ONCE", 4 * VOCABULARY)
    rows = {}
    for write in ("one-hot", "blend"):
        recipe = write_recipe(
            tmp_path / f"{write}.yaml",
            model=step_decoder(tmp_path / f"{write}.mlpackage", write),
            tokenizer=tokenizer,
            interface={"tokens": "b"},
            calibration={"data": texts / "calibration.txt", "samples": 6},
            quantize={"method": "gptq"},
            search={"budget": {"bits_per_weight": 8}, "trials": 2, "samples": 2},
            evaluate={"data": texts / "test.txt", "samples": 1, "context": 8},
        )
        result = quantlab.run(recipe, tmp_path / write)
        assert any("one token at a time" in w for w in result.warnings) == (write == "blend")
        assert {row["method"] for row in read_csv(result.folder / "layers.csv")} == {"gptq"}
        rows[write] = result.rows
    tokens = byte_tokenizer()((texts / "test.txt").read_text())["input_ids"][:8]
    nll = torch.nn.functional.cross_entropy(expected_logits(tokens)[:-1], torch.tensor(tokens[1:]))
    for found in rows.values():
        assert found["float"]["perplexity"] == pytest.approx(nll.exp().item(), rel=1e-4)
        assert (found["float"]["context"], found["float"]["rebuilt"]) == (8, False)
    assert rows["blend"]["quantized"]["kl"] == pytest.approx(
        rows["one-hot"]["quantized"]["kl"], rel=0.1
    )


def test_a_rebuilt_model_is_marked(tokenizer, texts, cli, tmp_path):
    package, marked = read_package(step_decoder(tmp_path / "m.mlpackage")), tmp_path / "r.mlpackage"
    write_package(package, marked, metadata={"quantlab.rebuilt": "step.mil"})
    data = {"data": texts / "test.txt", "samples": 2}
    keys = {"model": marked, "tokenizer": tokenizer}
    result = quantlab.run(
        write_recipe(tmp_path / "r.yaml", **keys, evaluate=data), tmp_path / "run"
    )
    assert {row["rebuilt"] for row in read_csv(result.folder / "results.csv")} == {"True"}
    _, output, _ = cli(
        "eval", result.package, "--data", data["data"], "--tokenizer", tokenizer, "--json"
    )
    row = json.loads(output)
    assert row["rebuilt"] is True
    assert all(any("never quality" in w for w in ws) for ws in (row["warnings"], result.warnings))
    with pytest.raises(InputError, match="longer than the model's window; use 12"):
        quantlab.run(
            write_recipe(tmp_path / "c.yaml", **keys, evaluate=data | {"context": 13}),
            tmp_path / "c",
        )
