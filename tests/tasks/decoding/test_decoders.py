"""Decoders from elsewhere that have a cache."""

import json

import numpy as np
import pytest
import torch
from builders import DTYPES, build, mb
from coremltools.converters.mil.mil import get_new_symbol
from language_models import LENGTH, byte_tokenizer
from ruamel.yaml import YAML
from run_files import read_csv, write_recipe
from step_decoders import (
    EMBEDDING,
    SLOTS,
    VOCABULARY,
    WIDTH,
    expected_logits,
    renamed,
    step_decoder,
)

import quantlab
from quantlab.fitting.statistics.hessians import input_statistics
from quantlab.fitting.statistics.matrices import stored_weight
from quantlab.mil.read import read_package
from quantlab.mil.write import write_package
from quantlab.models.convert import open_model
from quantlab.runs.recipe.schema import InterfaceConfig
from quantlab.runtime.model import Model
from quantlab.support.errors import InputError, recorded_warnings
from quantlab.tasks.data.samples import Sample
from quantlab.tasks.decoding import checks
from quantlab.tasks.decoding.decoder import Decoder
from quantlab.tasks.decoding.find import find_interface
from quantlab.tasks.decoding.interface import DoubtError
from quantlab.tasks.decoding.sliding import WINDOW_KEY
from quantlab.tasks.language import causal_lm
from quantlab.tasks.language.model import LanguageModel, WindowRunner
from quantlab.tasks.names import Names
from quantlab.weights.sites import survey

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")]

TOKENS = np.random.default_rng(3).integers(VOCABULARY, size=SLOTS)
SAMPLE = Sample("tokens", "", dict)
MASKED = {"mask": "additive"}

BATCHED = [
    {},
    {"store": "each", "position": (1, 1), **MASKED, "hot": "write", "attention": "fused"},
    {"write": "added", "mask": "visible", "hot": "keep", "conv": True},
    {"write": "select", "mask": "hidden", "hot": "write"},
    {"store": "by caller", **MASKED, "hot": "write", "head": "split"},
    {"write": "blend", "hot": "write", "head": "argmax"},
    {"write": "slice", "ahead": 1, "extra": (1, 1, SLOTS, 1)},
    {"write": "scatter", "store": "each", "mask": "visible", "attention": "spelt out"},
    {"write": "scatter_along_axis"},
    {"write": "scatter_nd"},
    {"store": "state", "write": "in place"},
    {"store": "stacked state", **MASKED},
    {"count": 3, "store": "stacked state", **MASKED, "conv": True, "head": "channels first"},
    {"count": 4, "write": "matrix", "hot": "write", "mask": "visible", "head": "split"},
    {"count": 4, "write": "slice", "ahead": 4, "store": "by caller", "attention": "fused"},
    {"count": 3, "write": "scatter", "ahead": 2, **MASKED, "attention": "transposed"},
]
STEPPED = [
    {"write": "shift", **MASKED},
    {"write": "apart", "store": "each", **MASKED},
    {"write": "unshift", "mask": "hidden"},
    {"write": "append", "store": "by caller", **MASKED},
    {"count": 3, "write": "prepend", "store": "by caller", **MASKED},
    {"count": 4, "write": "outgrow", **MASKED},
]


def check_logits(decoder, *windows):
    """Of a whole window, of a text that fills no call, and token by token after a prompt."""
    expected, feed = expected_logits(TOKENS, *windows), decoder.start()
    fed = torch.stack([feed(TOKENS[:5]), *(feed([token]) for token in TOKENS[5:])])
    found = decoder.logits(TOKENS)[:], decoder.logits(TOKENS[:7])[2:], fed
    torch.testing.assert_close(found, (expected, expected[2:7], expected[4:]), atol=2e-4, rtol=1e-4)
    with pytest.raises(InputError, match=f"takes 1 to {SLOTS} tokens, not {SLOTS + 1}"):
        feed([0])


def filled_in(error, value):
    """The names that a user gets by following the error."""
    section = YAML(typ="safe").load(str(error).partition("\n")[2].replace("?", str(value)))
    return InterfaceConfig(**section["interface"]).names


@pytest.mark.parametrize("style", [*BATCHED, *STEPPED], ids=str)
def test_a_decoder_is_driven_from_its_graph(style, tmp_path):
    with recorded_warnings() as warnings:
        check_logits(LanguageModel(quantlab.load(step_decoder(tmp_path / "m.mlpackage", **style))))
    assert ["at a time" in warning for warning in warnings] == [True] * (style in STEPPED)


def test_batching_rounds_to_fp16_where_steps_do(llama):
    """Before iOS 18 attention is spelt out, so each of its ops is rounded."""
    package = open_model(str(llama), layout="step", length=LENGTH, os=16)
    found = {}
    for precision in ("fp32", "fp16"):
        model = Model(package, precision=precision)
        with recorded_warnings() as warnings:
            batched = LanguageModel(model).logits(TOKENS)[:]
        stepped = Decoder(model, find_interface(model)).logits(TOKENS)[:]
        found[precision] = stepped, (batched - stepped).abs().median()
        assert not warnings
    assert found["fp32"][1] < 1e-5
    assert found["fp16"][1] < (found["fp16"][0] - found["fp32"][0]).abs().median() / 4


@pytest.mark.parametrize(
    ("style", "message"),
    [
        ({"attention": "unmasked"}, "'a'.*attends to empty slots"),
        ({"write": "first slot", **MASKED}, "'a'.*a token is missing from a cache"),
        ({"extra": (1, 1, WIDTH), "is_read": True}, "'h'.*no position, mask or cache"),
        ({"count": 4, "write": "slice", "head": "last"}, "needs logits for every token"),
        ({"head": "none"}, "which output holds the logits"),
    ],
    ids=str,
)
def test_what_cannot_be_fed_rightly_is_refused(style, message, tmp_path):
    with pytest.raises(InputError, match=message):
        find_interface(quantlab.load(step_decoder(tmp_path / "m.mlpackage", **style)))


@pytest.mark.parametrize("write", ["slice", "one-hot", "shift"])
def test_a_short_cache_is_a_sliding_window(write, tmp_path):
    style = {"store": "each", "short": 5, "short_write": write, **MASKED}
    decoder = LanguageModel(quantlab.load(step_decoder(tmp_path / "m.mlpackage", **style)))
    with recorded_warnings() as warnings:
        short = decoder.logits(TOKENS[:5])[:]
    assert bool(warnings) == (write == "shift")
    torch.testing.assert_close(short, expected_logits(TOKENS[:5]), atol=1e-4, rtol=1e-4)
    with pytest.warns(quantlab.QuantlabWarning, match="one token at a time"):
        check_logits(decoder, 5)


@pytest.mark.parametrize(
    "style", [{"short": SLOTS}, {"short": 6, "short_write": "outgrow", "count": 3}], ids=str
)
def test_a_window_that_the_graph_does_not_show_must_be_stated(style, tmp_path):
    path = step_decoder(tmp_path / "m.mlpackage", store="each", write="slice", **MASKED, **style)
    with pytest.raises(DoubtError, match=r"how many tokens .*'f'") as refusal:
        find_interface(quantlab.load(path))
    names = filled_in(refusal.value, 4)
    check_logits(LanguageModel(quantlab.load(path), names), *[4] * len(names.windows))
    stated = renamed(path, {WINDOW_KEY: "5"}, f="slidingMask")
    check_logits(LanguageModel(quantlab.load(stated)), 5)


def test_an_input_in_doubt_is_shown_and_can_be_filled_in(cli, tmp_path):
    path = step_decoder(tmp_path / "m.mlpackage", **MASKED, extra=(1,), is_read=True)
    with pytest.raises(DoubtError, match="takes as 'h'") as refusal:
        find_interface(quantlab.load(path))
    check_logits(LanguageModel(quantlab.load(path), filled_in(refusal.value, 1)))
    report = json.loads(cli("inspect", path, "--json")[1])
    assert report["interface"] == refusal.value.section
    assert report["feeding"].keys() == {"a", "b", "c", "e0", "e1"}
    assert "c: a causal `additive` mask" in cli("inspect", path)[1]


def test_what_the_user_names_is_tested_too(tmp_path):
    model = quantlab.load(step_decoder(tmp_path / "m.mlpackage", **MASKED, hot="write"))
    right = Names(tokens="b", positions=["a"], masks={"c": "additive", "d": "write"})
    assert find_interface(model, right) == find_interface(model)
    for wrong in (Names(masks={"c": "hidden"}), Names(masks={"d": "keep"}), Names(lengths=["a"])):
        with pytest.raises(DoubtError, match=f"'{[*wrong.masks, *wrong.lengths][0]}'"):
            find_interface(model, wrong)
    with pytest.raises(InputError, match="unknown input in `interface` 'e7'"):
        find_interface(model, Names(caches={"e7": "x"}))
    with pytest.raises(InputError, match=r"how the output .* fits the cache 'e0'"):
        find_interface(model, Names(caches={"e0": list(model.outputs)[-1]}))


def test_later_keys_leave_the_digests_of_samples_alone():
    first = "Names(tokens='x', logits=None, positions=[], lengths=[], masks={}, caches={})"
    assert repr(InterfaceConfig(tokens="x").names) == first
    assert repr(InterfaceConfig(tokens="x", windows={"m": 4}).names) != first


def test_a_costly_verdict_is_cached(monkeypatch, tmp_path):
    model = quantlab.load(step_decoder(tmp_path / "m.mlpackage"))
    monkeypatch.setattr(checks, "_COSTLY_TOKENS", 0)
    monkeypatch.setattr(checks, "_COSTLY_WEIGHTS", 0)
    LanguageModel(model)
    monkeypatch.setattr(Decoder, "in_turn", None)
    check_logits(LanguageModel(model))


@pytest.mark.parametrize("style", [{"conv": True}, BATCHED[11], BATCHED[13]], ids=str)
def test_batching_gives_the_hessians_and_gradients_of_stepping(style, tmp_path):
    model = quantlab.load(step_decoder(tmp_path / "m.mlpackage", **style))
    sites, found = survey(model.package).sites, []
    for decoder in (LanguageModel(model), Decoder(model, find_interface(model))):
        runner = WindowRunner(decoder, lambda _: TOKENS[:-1])
        passed = input_statistics(runner, [SAMPLE, SAMPLE], sites)
        statistics = [result for _, result in sorted(passed, key=lambda p: p[0][0].name) if result]
        assert {result.count for result in statistics} == {2 * (SLOTS - 1)}
        leaves = {s.ops[0]: stored_weight(s, model.device).requires_grad_() for s in sites}
        runner.run(SAMPLE, leaves)["logits"][:].logsumexp(-1).sum().backward()
        found.append([result.hessian for result in statistics])
        found[-1] += [leaf.grad for leaf in leaves.values()]
    torch.testing.assert_close(*found, atol=1e-3, rtol=1e-3)


def test_a_model_without_a_cache_is_refused(tmp_path):
    def body(t):
        return mb.linear(x=mb.gather(x=EMBEDDING, indices=t), weight=EMBEDDING)

    with pytest.raises(InputError, match=r"(?s)which of its inputs are caches.*interface:"):
        find_interface(quantlab.load(build(tmp_path / "m.mlpackage", body, [((1, 1), "int32")])))


@pytest.mark.parametrize(
    ("most", "spare", "resumes"), [(SLOTS, 0, False), (SLOTS, 1, True), (4, 0, True), (1, 0, True)]
)
def test_the_length_of_a_mask_may_say_where_tokens_go(most, spare, resumes, tmp_path):
    """A graph that does not resume writes from its first slot in every call."""

    def body(a, b, c):
        x = mb.expand_dims(x=mb.gather(x=EMBEDDING.astype(np.float16), indices=a), axes=[1])
        last = mb.sub(x=mb.gather(x=mb.shape(x=b), indices=[3]), y=spare)
        first = mb.sub(x=last, y=mb.gather(x=mb.shape(x=a), indices=[1])) if resumes else [0]
        begin, end = (
            mb.concat(values=v, axis=0) for v in ([[0, 0], first, [0]], [[1, 1], last, [WIDTH]])
        )
        new = mb.slice_update(x=mb.read_state(input=c), update=x, begin=begin, end=end)
        keys = mb.slice_by_index(
            x=mb.coreml_update_state(state=c, value=new), begin=[0] * 4, end=end
        )
        mask = b
        if spare:
            bounds = mb.concat(values=[[1, 1, SLOTS], last], axis=0)
            mask = mb.slice_by_index(x=b, begin=[0] * 4, end=bounds)
        scores = mb.add(x=mb.matmul(x=x, y=keys, transpose_y=True), y=mask)
        y = mb.matmul(x=mb.softmax(x=scores), y=keys)
        y = mb.reshape(x=y, shape=[1, -1, WIDTH])
        return mb.linear(x=y, weight=EMBEDDING.astype(np.float16))

    count, keys = get_new_symbol() if most > 1 else 1, get_new_symbol()
    state = mb.StateTensorSpec((1, 1, SLOTS, WIDTH), DTYPES["fp16"])
    specs = [((1, count), "int32"), ((1, 1, count, keys), "fp16"), state]
    package = read_package(build(tmp_path / "m.mlpackage", body, specs))
    for feature in package.spec.description.input:
        for axis, size in enumerate(feature.type.multiArrayType.shapeRange.sizeRanges):
            if size.upperBound != 1:
                size.lowerBound, size.upperBound = 1, SLOTS + spare if axis == 3 else most
    decoder = LanguageModel(Model(package))
    assert (decoder.length, decoder.interface.resumes) == (SLOTS, resumes)
    x, feed = torch.tensor(EMBEDDING[TOKENS])[None], decoder.start()
    expected = torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True, scale=1.0)
    expected = expected[0] @ torch.tensor(EMBEDDING.T)
    with recorded_warnings() as warnings:
        found = decoder.logits(TOKENS)[:], feed(TOKENS[:-1]), feed(TOKENS[-1:])
    torch.testing.assert_close(found, (expected, *expected[-2:]), atol=3e-3, rtol=0)
    assert not warnings


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    byte_tokenizer().save_pretrained(folder)
    return folder


def test_a_search_ends_alike_batched_and_stepped(tokenizer, texts, tmp_path, monkeypatch):
    monkeypatch.setattr(causal_lm, "_LOGITS_AT_ONCE", 2 * VOCABULARY)
    monkeypatch.setattr(causal_lm, "_LOGITS_MADE_AT_ONCE", 4 * VOCABULARY)
    rows = {}
    for write in ("one-hot", "shift"):
        recipe = write_recipe(
            tmp_path / f"{write}.yaml",
            model=step_decoder(tmp_path / f"{write}.mlpackage", write=write, **MASKED),
            tokenizer=tokenizer,
            interface={"tokens": "b"},
            calibration={"data": texts / "calibration.txt", "samples": 6},
            quantize={"method": "gptq"},
            search={"budget": {"bits_per_weight": 8}, "trials": 2, "samples": 2},
            evaluate={"data": texts / "test.txt", "samples": 1, "context": 8, "examples": 0},
        )
        result = quantlab.run(recipe, tmp_path / write)
        assert any("one token at a time" in w for w in result.warnings) == (write == "shift")
        assert {row["method"] for row in read_csv(result.folder / "layers.csv")} == {"gptq"}
        rows[write] = result.rows
    tokens = byte_tokenizer()((texts / "test.txt").read_text())["input_ids"][:8]
    nll = torch.nn.functional.cross_entropy(expected_logits(tokens)[:-1], torch.tensor(tokens[1:]))
    for found in rows.values():
        assert found["float"]["perplexity"] == pytest.approx(nll.exp().item(), rel=1e-4)
        assert (found["float"]["context"], found["float"]["rebuilt"]) == (8, False)
    assert rows["shift"]["quantized"]["kl"] == pytest.approx(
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
