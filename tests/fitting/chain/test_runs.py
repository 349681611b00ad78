"""Chains of methods, from a recipe to a written package."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from builders import build, decoded_by_coremltools, normal
from coremltools.converters.mil import Builder as mb
from language_models import LENGTH
from method_inputs import correlated_inputs, layer_of
from run_files import read_csv, weight_file, write_recipe

import quantlab
from quantlab.fitting.chain import run as fitting
from quantlab.fitting.chain.candidates import Candidates
from quantlab.fitting.chain.network import SiteNetwork
from quantlab.fitting.methods import distill
from quantlab.search import sensitivity

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")]


@pytest.fixture
def run(llama_package, texts, tmp_path):
    def call(method, scheme="int4-b16", name=None, methods=None, **keys):
        keys = {
            "model": llama_package,
            "calibration": {"data": texts / "calibration.txt"},
            "quantize": {"scheme": scheme, "method": method},
            "evaluate": {"data": texts / "test.txt"},
        } | keys
        recipe = write_recipe(tmp_path / "recipe.yaml", **keys)
        return quantlab.run(recipe, tmp_path / (name or str(method)), methods=methods)

    return call


def kl(result):
    return result.rows["quantized"]["kl"]


@pytest.mark.parametrize("scheme", ["int4-b16", "lut3-g16"])
def test_best_beats_gptq_on_new_text_at_the_same_size(run, scheme):
    plain, best = run("gptq", scheme), run("best", scheme)
    assert kl(best) < 0.75 * kl(plain)
    assert best.rows["quantized"]["weight_bytes"] == plain.rows["quantized"]["weight_bytes"]
    steps = read_csv(best.folder / "steps.csv", "step")
    assert list(steps)[:2] == ["rtn", "gradients"]
    assert float(steps["distill"]["kl"]) < float(steps["rtn"]["kl"])
    assert all(
        "gptq" in row["method"] for row in read_csv(best.folder / "layers.csv") if row["method"]
    )
    assert len(decoded_by_coremltools(best.package)) > 14


def test_the_validation_loss_is_that_of_the_written_package(run, texts, tmp_path, monkeypatch):
    """So the gains, which are no sites, are written too."""
    monkeypatch.setattr(fitting, "_is_kept", lambda *_: True)
    text = (texts / "calibration.txt").read_text()
    (tmp_path / "held.txt").write_text("".join(text[i * LENGTH :][:LENGTH] for i in (6, 18)))
    result = run(
        ["awq", "gptq", "distill"], "lut2-g16", evaluate={"data": tmp_path / "held.txt"}, seed=5
    )
    assert float(read_csv(result.folder / "steps.csv")[-1]["kl"]) == pytest.approx(kl(result), 1e-4)


@pytest.mark.parametrize("scheme", ["int4-b16", "uint4-b16", "uint4-b16-float", "lut2-g16"])
def test_distilling_alone_improves_on_rounding(run, scheme):
    assert kl(run("distill", scheme)) < 0.98 * kl(run("rtn", scheme))


def test_a_step_that_does_harm_is_undone_and_reported(run):
    def wreck(layer):
        layer.weight.neg_()
        return layer

    methods = {"wreck": wreck}
    plain = run(["gptq", "same"], methods={"same": lambda layer: layer})
    result = run(["gptq", "wreck"], methods=methods)
    assert weight_file(result.folder).read_bytes() == weight_file(plain.folder).read_bytes()
    assert re.search(r"step wreck raised the validation kl .* undone", " ".join(result.warnings))
    assert read_csv(result.folder / "steps.csv", "step")["wreck"]["kept"] == "False"


def test_distilling_that_diverges_stops_early_and_is_undone(run, monkeypatch):
    monkeypatch.setattr(distill, "RATES", {"scale": 1.0})
    steps, loss = [], SiteNetwork.loss
    monkeypatch.setattr(SiteNetwork, "loss", lambda *given: steps.append(1) or loss(*given))
    result = run("distill", seed=1)
    assert 0 < len(steps) <= 12  # A third of about 32.
    assert kl(result) == kl(run("rtn"))
    assert any("distill raised" in warning for warning in result.warnings)


def test_a_killed_run_goes_on_from_its_last_step(run, monkeypatch, tmp_path):
    def killed(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(distill, "distill", killed)
        with pytest.raises(KeyboardInterrupt):
            run(["fisher", "gptq", "distill"], name="a", seed=2)
    with monkeypatch.context() as patch:
        patch.setattr(fitting, "_fit_layers", killed)
        resumed = run(["fisher", "gptq", "distill"], name="a", seed=2)
    monkeypatch.setenv("QUANTLAB_CACHE", str(tmp_path / "empty"))
    whole = run(["fisher", "gptq", "distill"], name="b", seed=2)
    assert weight_file(resumed.folder).read_bytes() == weight_file(whole.folder).read_bytes()


def test_one_sentence_runs_with_warnings(run, tmp_path):
    (tmp_path / "short.txt").write_text("one short sentence")
    result = run("best", calibration={"data": tmp_path / "short.txt"})
    assert np.isfinite(kl(result))
    assert "none for validation" in " ".join(result.warnings)
    assert "fewer rows" in " ".join(result.warnings)


def test_best_serves_a_cached_decoder(run, llama):
    keys = {"model": llama, "convert": {"layout": "stateful", "length": LENGTH}}
    assert kl(run("best", **keys)) < 0.75 * kl(run("gptq"))


def test_best_serves_convolutions_matmuls_and_lookups(run, tmp_path):
    def body(x, tokens):
        def weight(*shape, seed):
            return normal(*shape, seed=seed, dtype=np.float32)

        x = mb.add(x=x, y=mb.gather(x=weight(200, 24, seed=1), indices=tokens))
        x = mb.relu(x=mb.conv(x=x, weight=weight(48, 32, 3, seed=2), pad_type="same"))
        x = mb.conv(x=x, weight=weight(48, 24, 3, seed=3), groups=2, pad_type="same")
        x = mb.conv_transpose(x=x, weight=weight(48, 32, 2, seed=4), strides=[2])
        x = mb.matmul(x=weight(80, 32, seed=5), y=x)
        return mb.matmul(x=x, y=weight(2, 48, 32, seed=6))

    inputs = [((2, 32, 24), "fp32"), ((2, 32), "int32")]
    package, generator = build(tmp_path / "m.mlpackage", body, inputs), np.random.default_rng(0)
    for index in range(20):
        (folder := tmp_path / ("fit" if index < 16 else "new")).mkdir(exist_ok=True)
        x = generator.standard_normal((2, 32, 24)).cumsum(1) / 20
        np.savez(folder / f"{index}.npz", x=x, tokens=generator.integers(200, size=(2, 32)))
    keys = {"calibration": {"data": tmp_path / "fit"}, "evaluate": {"data": tmp_path / "new"}}
    plain, best = (run(m, "int4", model=package, **keys) for m in ("gptq", "best"))
    assert best.rows["quantized"]["sqnr_db"] > plain.rows["quantized"]["sqnr_db"] + 0.3
    assert all("gptq" in row["method"] for row in read_csv(best.folder / "layers.csv"))


def test_the_documented_method_runs_and_beats_rounding(llama_package, texts, tmp_path, monkeypatch):
    text = (Path(__file__).parents[3] / "docs" / "methods.md").read_text()
    example = re.search(r"```python\n(.*?)```", text, re.DOTALL)[1]
    assert len(example.splitlines()) < 30
    write_recipe(
        tmp_path / "recipe.yaml",
        model=llama_package,
        calibration={"data": texts / "calibration.txt"},
        quantize={"scheme": "int4"},
        evaluate={"data": texts / "test.txt"},
    )
    monkeypatch.chdir(tmp_path)
    exec(example, scope := {})
    assert list(read_csv(scope["result"].folder / "steps.csv", "step")) == ["rtn", "clip"]
    assert scope["result"].rows["quantized"]["method"] == "clip"

    weight, x = np.random.default_rng(0).laplace(size=(32, 512)), correlated_inputs(512)
    layer = layer_of(weight.astype(np.float16), [x], "int4", 1)
    errors = [
        np.square(x @ (each.rounded().numpy() - weight).T).sum()
        for each in (scope["clip"](layer), layer)
    ]
    assert errors[0] < 0.9 * errors[1]


def test_a_method_s_own_codes_are_the_ones_written(run):
    chosen = {}

    def by_rounding_error(layer):
        scale = (layer.weight.abs().amax(1, keepdim=True) / 8.5).half().float()
        codes = (layer.weight / scale).round().clamp(-8, 7)
        chosen[layer.name] = (codes * scale).half().numpy()
        return layer.with_codes(codes, scale=scale)

    result = run("own", "int4", methods={"own": by_rounding_error})
    written = decoded_by_coremltools(result.package)
    for name, values in chosen.items():
        np.testing.assert_array_equal(written[name], values)


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (lambda layer: layer.weight, "must return a layer"),
        (lambda layer: layer.with_weight(layer.weight * torch.nan), "must be finite"),
        (lambda layer: layer.with_codes(layer.weight * 0 + 9, scale=1), "integers from -8 to 7"),
        (lambda layer: layer.with_codes(layer.weight * 0), "`scale` that int4-b16 cannot"),
    ],
)
def test_a_method_that_returns_nonsense_is_named(run, method, message):
    with pytest.raises(quantlab.InputError, match=message):
        run("own", methods={"own": method})


def test_baselines_are_scored_beside_the_result(run):
    rows = run("gptq", baselines=["int8", "lut4", {"method": ["fisher", "gptq"]}]).rows
    assert [(name, row["schemes"], row["method"]) for name, row in rows.items()][1:] == [
        ("quantized", "int4-b16", "gptq"),
        ("fisher+gptq", "int4-b16", "fisher+gptq"),
        ("int8", "int8", "rtn"),
        ("lut4", "lut4", "rtn"),
    ]
    assert rows["int8"]["kl"] == kl(run("rtn", "int8"))
    assert rows["int8"]["calibration"] is None
    assert rows["fisher+gptq"]["kl"] == kl(run(["fisher", "gptq"]))


def test_a_search_rebuilds_its_winner_with_the_whole_chain(run, texts):
    search = {"budget": {"bits_per_weight": 5.6}, "trials": 2, "samples": 4}
    result = run("best", calibration={"data": texts / "calibration.txt"}, search=search)
    assert result.rows["quantized"]["bits_per_weight"] <= 5.6
    assert result.rows["uniform"]["method"] == "fisher+tied+gptq"
    assert kl(result) < result.rows["uniform"]["kl"]


def test_a_search_writes_its_candidates_where_the_chain_does_worse(run, monkeypatch):
    monkeypatch.setattr(fitting, "_is_kept", lambda loss, before: before is None)
    search = {"budget": {"bits_per_weight": 5.6}, "trials": 1, "samples": 4}
    result = run(["fisher", "upstream", "gptq"], search=search, seed=7)
    assert kl(result) == result.rows["winner"]["kl"]
    steps = read_csv(result.folder / "steps.csv", "step")
    assert float(steps["candidates"]["kl"]) < float(steps["rtn"]["kl"])


def test_sensitivity_is_estimated_on_samples_that_no_candidate_was_fitted_on(run, monkeypatch):
    seen, estimate = [], sensitivity.estimate_losses
    monkeypatch.setattr(
        sensitivity, "estimate_losses", lambda *given: seen.extend(given[2]) or estimate(*given)
    )
    fitted, build = [], Candidates.build

    def watched(self, wanted):
        fitted.extend(self._calibration.data.samples)
        build(self, wanted)

    monkeypatch.setattr(Candidates, "build", watched)
    run("gptq", search={"budget": {"bits_per_weight": 5.6}, "trials": 1, "samples": 3}, seed=8)
    assert len(seen) == 3
    assert {sample.digest for sample in seen}.isdisjoint(sample.digest for sample in fitted)


@pytest.mark.parametrize(
    ("losses", "kept"),
    [([1, 1.5, 0.5], "awq gptq"), ([1, 2.5, 0.5], "gptq"), ([1, 1.5, 1.2], ""), ([1, 1.5], "")],
)
def test_awq_may_raise_the_loss_of_rounding_where_gptq_makes_up_for_it(
    run, texts, monkeypatch, tmp_path, losses, kept
):
    monkeypatch.setenv("QUANTLAB_CACHE", str(tmp_path / "cache"))
    method, given = ["awq", "gptq"][: len(losses) - 1], iter(losses)
    monkeypatch.setattr(SiteNetwork, "validation_loss", lambda _: next(given))
    few = {"calibration": {"data": texts / "calibration.txt", "samples": 4}, "evaluate": None}
    result = run(method, **few)
    steps = read_csv(result.folder / "steps.csv", "step")
    assert [name for name in method if steps[name]["kept"] == "True"] == kept.split()
    plain = run("rtn", calibration=None, evaluate=None)
    is_plain = weight_file(result.folder).read_bytes() == weight_file(plain.folder).read_bytes()
    assert is_plain == (not kept)
