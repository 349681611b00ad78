"""The language model step's dump: rebuilt, upgraded, calibrated, searched and scored."""

import numpy as np
import pytest
from builders import reload_with_coremltools
from dumps import shrunk
from language_models import byte_tokenizer, windows_of
from run_files import read_csv

import quantlab
from quantlab.mil.constexpr import constant_value
from quantlab.mil.read import read_package
from quantlab.models.rebuild import rebuild

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")]


@pytest.fixture(scope="module")
def rebuilt(shared, tmp_path_factory):
    dump = shrunk.llm_step(shared, tmp_path_factory.mktemp("llm"))
    return rebuild(dump, dump.with_suffix(".mlpackage"))


def stepped(path, tokens, junk=0.0, precision="fp32"):
    """The logits of one `predict` a token, from a cache that starts full of `junk`."""
    model = quantlab.load(path, precision=precision)
    k = v = np.full((2, 1, 4, shrunk.SLOTS, 16), junk)
    logits = []
    for position, token in enumerate(tokens):
        outputs = model.predict(
            {
                "input_ids": np.array([[token]]),
                "cur_len": np.array([position]),
                "kv_k": k,
                "kv_v": v,
            }
        )
        k, v = outputs["kv_k_out"], outputs["kv_v_out"]
        logits.append(outputs["logits"][0])
    return np.array(logits, np.float64)


def test_it_is_a_causal_decoder_with_rotary_positions(rebuilt):
    logits = stepped(rebuilt.path, [5, 6, 7, 8])
    assert 0.5 < logits.std() < 2
    assert np.array_equal(stepped(rebuilt.path, [5, 6, 7, 8], junk=9.0), logits)
    assert np.abs(stepped(rebuilt.path, [9, 6, 7, 8])[-1] - logits[-1]).max() > 0.1
    np.testing.assert_allclose(stepped(rebuilt.path, [5, 6, 7, 8], 0, "fp16"), logits, atol=0.05)

    frequencies = constant_value(*rebuilt.functions, "var_88_to_fp16").astype(float).ravel()
    ratios = frequencies[1:] / frequencies[:-1]
    assert frequencies[0] == 1
    assert ratios == pytest.approx(ratios[0], rel=1e-2)
    assert ratios[0] < 0.5


def test_the_shipped_recipe_searches_and_scores_it(rebuilt, texts, tmp_path):
    byte_tokenizer().save_pretrained(tmp_path / "tokenizer")
    overrides = {
        "model": str(rebuilt.path),
        "tokenizer": str(tmp_path / "tokenizer"),
        "calibration.data": str(texts / "calibration.txt"),
        "evaluate.data": str(texts / "test.txt"),
        "calibration.context": shrunk.SLOTS,
        "evaluate.context": shrunk.SLOTS,
        "evaluate.samples": 2,
        "search.budget.bits_per_weight": 6.5,
    }
    result = quantlab.run("llm-step", tmp_path / "run", overrides=overrides)
    assert not any("cannot be batched" in warning for warning in result.warnings)
    package, row = read_package(result.package), result.rows["quantized"]
    reload_with_coremltools(result.package)
    assert (rebuilt.os, package.os) == (17, 18)
    assert package.metadata["quantlab.rebuilt"] == "llm_step.mil"
    assert len(read_csv(result.folder / "trials.csv")) == 6
    assert row["method"] == "gptq"
    assert row["bits_per_weight"] <= 6.5
    assert 0 < row["kl"] < 0.1

    (function,) = package.functions
    readers = {op.type for op, _ in function.consumers("tok_weight_to_fp16")}
    assert readers == {"gather", "linear"}
    assert function.producers["tok_weight_to_fp16"].type == "constexpr_blockwise_shift_scale"
    assert sum(c.type.shape == (shrunk.VOCABULARY, 64) for c in package.literals()) == 1

    losses = []
    for window in windows_of((texts / "test.txt").read_text())[[0, -1]].numpy():
        logits = stepped(result.package, window[:-1])
        chosen = logits[np.arange(len(logits)), window[1:]]
        losses += list(np.log(np.exp(logits).sum(1)) - chosen)
    assert row["perplexity"] == pytest.approx(np.exp(np.mean(losses)), rel=1e-3)
