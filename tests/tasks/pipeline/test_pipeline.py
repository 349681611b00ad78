"""Small pipelines given in Python: a denoising loop between two other parts."""

import random
import sys
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from builders import build, mb, normal
from run_files import read_csv

import quantlab
from quantlab.runs.recipe import load_recipe
from quantlab.runtime import store

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")]

WIDTH, STEPS = 64, 3
SEARCH = {"trials": 1, "samples": 3, "schemes": ["int4", "int8"], "probes": False}


@dataclass
class Prompt:
    number: int

    @property
    def x(self):
        return normal(4, WIDTH, seed=self.number, scale=1)


CALIBRATION, TEST = (list(map(Prompt, own)) for own in (range(10), range(50, 54)))


def layer(x, name, seed):
    return mb.linear(x=x, weight=mb.const(val=normal(WIDTH, WIDTH, seed=seed), name=name))


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    """The denoiser reads the text strongly and the style hardly at all."""

    def encoder(x):
        style = mb.identity(x=layer(x, "for_style", 2), name="style")
        return mb.identity(x=layer(x, "for_text", 1), name="text"), style

    def denoiser(latent, text, style):
        guide = mb.add(x=mb.mul(x=text, y=np.float16(4)), y=mb.mul(x=style, y=np.float16(0.01)))
        return mb.tanh(x=layer(mb.add(x=latent, y=guide), "denoise", 3), name="velocity")

    def decoder(x):
        return mb.identity(x=layer(x, "decode", 4), name="image")

    folder, one = tmp_path_factory.mktemp("parts"), ((4, WIDTH), "fp16")
    return {
        body.__name__: build(folder / f"{body.__name__}.mlpackage", body, [one] * count)
        for body, count in ((encoder, 1), (denoiser, 3), (decoder, 1))
    }


def latent_of(models, prompt):
    guides = models["encoder"].predict({"x": prompt.x})
    latent = np.random.standard_normal((4, WIDTH)) + random.random() + torch.rand(()).item()
    for _ in range(STEPS):
        latent -= models["denoiser"].predict({"latent": latent, **guides})["velocity"] / STEPS
    return latent


def draw(models, prompt):
    image = models["decoder"].predict({"x": latent_of(models, prompt)})["image"]
    return {"number": prompt.number, "image": image, "noise": np.random.rand()}


def error(models, prompt):
    """How far the encoder is from the product that it stands for."""
    exact = prompt.x.astype(float) @ normal(WIDTH, WIDTH, seed=1).T.astype(float)
    found = np.square(models["encoder"].predict({"x": prompt.x})["text"] - exact).sum()
    draw(models, prompt)
    return {"error": (found, np.square(exact).sum()), "fit": -found / np.square(exact).sum()}


@pytest.fixture
def run(parts, tmp_path):
    def run(pipeline, out="run", **keys):
        recipe = {"model": parts, "pipeline": pipeline, "evaluate": {"data": TEST}}
        return quantlab.run(recipe | keys, tmp_path / out)

    return run


def schemes(result):
    return {
        row["name"].rpartition("/")[2]: (row["scheme"], row["method"])
        for row in read_csv(result.folder / "layers.csv")
    }


def test_every_variant_meets_the_same_noise(run):
    np.random.seed(7)
    result = run(draw, baselines=["int4"])
    assert np.random.rand() == np.random.RandomState(7).rand()
    rows, noises = result.rows, {(s["sample"], s["score.noise"]) for s in result.samples}
    assert len(noises) == len({noise for _, noise in noises}) == len(TEST)
    errors = [rows[name]["score.image"] for name in ("float", "quantized", "int4")]
    assert 0 == errors[0] < errors[1] < 1e-3 < errors[2] < 0.1
    assert (rows["int4"]["score.number"], rows["int4"]["calls.denoiser"]) == (51.5, STEPS)
    assert run(draw, "other", seed=1).rows["float"]["score.noise"] != rows["float"]["score.noise"]
    assert "(0.0%) differ from float in number" in (result.folder / "report.html").read_text()
    with pytest.raises(quantlab.InputError, match="given in Python as draw"):
        quantlab.run(result.folder / "recipe.yaml")


def test_scores_are_the_same_when_nothing_fits_in_memory(run, monkeypatch, tmp_path):
    keys = {"calibration": {"data": CALIBRATION[:2]}, "quantize": {"method": "gptq"}}
    monkeypatch.setattr("quantlab.runtime.store.SMALLEST_MAPPED", 64)
    with monkeypatch.context() as patch:
        patch.setattr("quantlab.runs.memory.Needs.applied", lambda _: store.bounded(1))
        patch.setenv("QUANTLAB_CACHE", str(tmp_path / "cache"))
        mapped = run(draw, "mapped", **keys).rows["quantized"]
    plain = run(draw, **keys).rows["quantized"]
    assert all(0 < mapped[key] == plain[key] for key in ("score.image", "relative_error"))


def test_a_part_is_judged_by_its_effect_on_the_next(run):
    search = SEARCH | {"budget": {"bits_per_weight": 8}}
    result = run(draw, calibration={"data": CALIBRATION, "samples": 4}, search=search)
    rows = read_csv(result.folder / "sensitivity.csv")
    loss = {r["name"].rpartition("/")[2]: float(r["loss"]) for r in rows if r["scheme"] == "int4"}
    assert loss["for_text"] > 10 * loss["for_style"] > 0
    assert [name for name, own in schemes(result).items() if own[0] == "int4"] == ["for_style"]


@pytest.mark.parametrize(
    ("budget", "is_kept"),
    [
        ({"score_change": "error", "at_most": 1e-3}, lambda row: row["score.error"] < 1e-3),
        ({"score": "fit", "at_least": -1e-3}, lambda row: row["score.fit"] > -1e-3),
    ],
)
def test_a_goal_on_a_score_is_kept_in_either_direction(budget, is_kept, run):
    result = run(
        error,
        calibration={"data": CALIBRATION, "samples": 3},
        search=SEARCH | {"budget": budget, "trials": 4},
        evaluate={"data": "held-out", "samples": 3},
        baselines=["int4"],
    )
    assert is_kept(result.rows["quantized"])
    assert not is_kept(result.rows["int4"])
    assert (schemes(result)["for_text"][0], schemes(result)["for_style"][0]) == ("int8", "int4")


def test_a_goal_that_no_plan_keeps_is_refused_and_its_trials_serve_no_other_function(run):
    search = SEARCH | {"budget": {"score_change": "fit", "at_least": 0}}
    calibration = {"data": CALIBRATION, "samples": 2}
    with pytest.raises(quantlab.InputError, match=r"no plan keeps score_change\.fit at or above 0"):
        run(error, calibration=calibration, search=search)
    with pytest.raises(quantlab.InputError, match="a run with another pipeline"):
        run(lambda *given: error(*given) | {"fit": 0}, calibration=calibration, search=search)


def test_trials_serve_no_other_scores_of_the_same_code(run):
    settings = {"scale": 1}

    def scaled(models, prompt):
        return {"fit": settings["scale"] * error(models, prompt)["fit"]}

    search = SEARCH | {"budget": {"score": "fit", "at_least": -1}}
    keys = {"calibration": {"data": CALIBRATION, "samples": 2}, "search": search, "evaluate": None}
    assert run(scaled, **keys).rows.keys() == run(scaled, **keys).rows.keys()
    settings["scale"] = 1000
    with pytest.raises(quantlab.InputError, match="a run with another pipeline"):
        run(scaled, **keys)


@pytest.mark.parametrize(
    ("better", "word"), [({"fit": "higher"}, "worse"), ({"fit": "lower"}, "better"), ({}, "lower")]
)
def test_only_the_user_says_which_way_is_better(better, word, run):
    def fit(models, prompt):
        return {"fit": error(models, prompt)["fit"]}

    result = run({"function": fit, "better": better})
    assert f"fit is measurably {word} than float" in (result.folder / "report.html").read_text()


def test_a_part_that_is_never_called_is_rounded(run):
    def without_decoder(models, prompt):
        return latent_of(models, prompt).mean() if prompt.number != 0 else 0

    result = run(
        without_decoder,
        calibration={"data": CALIBRATION, "samples": 5},
        quantize={"method": "best"},
        search=SEARCH | {"budget": {"bits_per_weight": 6}},
    )
    found = schemes(result)
    assert found.pop("decode") == ("int8", "rtn")
    assert {scheme for scheme, _ in found.values()} == {"int4"}
    assert "rtn" not in {method for _, method in found.values()}
    said = " ".join(result.warnings)
    assert "never calls 'decoder' on the calibration samples, so the weights there are" in said
    assert "never calls 'decoder' on the samples that are scored" in said


def on_52(fault, models, prompt):
    scores = {"mean": latent_of(models, prompt).mean()}
    return fault(models) if prompt.number == 52 else scores


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda _: 1 / 0, r"failed on index 2 \(test_pipeline.py, line \d+\): ZeroDivisionError"),
        (lambda _: sys.exit(3), "failed on index 2 .*SystemExit: 3"),
        (lambda m: m["decodr"], "on index 2 .*unknown part 'decodr'; did you mean 'decoder'"),
        (lambda m: m["decoder"].predict({"y": 1}), "index 2 .*part 'decoder', unknown input 'y'"),
        (lambda _: {"mean": np.nan}, "on index 2, the pipeline on_52 returned NaN as 'mean'"),
        (lambda _: None, "on index 2, .* returned None"),
        (lambda _: {}, "on index 2, .* nothing as 'mean', but a number on index 0"),
    ],
)
def test_a_fault_names_the_sample(fault, message, run, tmp_path):
    with pytest.raises(quantlab.InputError, match=message):
        run(partial(on_52, fault))
    assert not list((tmp_path / "run").glob("*.mlpackage"))


def test_a_loop_that_never_ends_is_stopped(run, parts, monkeypatch):
    monkeypatch.setattr("quantlab.tasks.pipeline.runner._RUNAWAY", (5, 2))
    exact = quantlab.load(parts["decoder"]).predict({"x": TEST[0].x})["image"]

    def until_exact(models, prompt):
        while (models["decoder"].predict({"x": TEST[0].x})["image"] != exact).any():
            pass
        return 1

    with pytest.raises(quantlab.InputError, match=r"index 0 with a model .* after 7 .* quantized"):
        run(until_exact)


def unseeded(models, prompt):
    x = np.random.default_rng().standard_normal((4, WIDTH))
    return models["decoder"].predict({"x": x})["image"].mean()


@pytest.mark.parametrize(
    ("pipeline", "message"),
    [
        (unseeded, "makes other calls when it is run again on index 0"),
        (lambda models, prompt: 1, "calls no part of the model"),
        (lambda prompt: 1, "takes 1 positional argument but 2 were given"),
        ({"function": draw, "better": {"nosie": "lower"}}, "did you mean 'noise'"),
    ],
)
def test_an_unfit_function_is_refused(pipeline, message, run):
    with pytest.raises(quantlab.InputError, match=message):
        run(pipeline)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"pipeline": "loop.py"}, "FILE.py:FUNCTION"),
        ({"pipeline.better": {"wer": "low"}}, "did you mean 'lower'"),
        ({"search.budget": {"wer_change": 1}}, "name one of its own scores"),
        ({"search.budget": {"score": "wer"}}, "by one of `at_most` and `at_least`"),
        ({"search.budget": {"megabytes": 1, "at_most": 1}}, "by one of `at_most` and `at_least`"),
        ({"search.budget": {"score": "wer", "at_least": 1}}, "limit it by `at_most`"),
        ({"search.budget": {"score": "wer", "at_most": 0}, "pipeline": None}, "there is none"),
        ({"calibration": None}, "needs samples"),
    ],
)
def test_a_bad_recipe_is_refused(keys, message):
    pipeline = {"function": "loop.py:run", "better": {"wer": "lower"}}
    recipe = {"model": "m", "pipeline": pipeline, "calibration": {"data": "wikitext2-valid"}}
    with pytest.raises(quantlab.InputError, match=message):
        load_recipe(recipe, keys)


def test_a_sweep_scores_again_and_sets_are_kept_apart(parts, tmp_path):
    settings = {"offset": 0}

    def shifted(models, prompt):
        models["step"].predict({"x": prompt.x})
        return prompt.number + settings["offset"]

    recipe = {
        "model": {"step": parts["decoder"]},
        "pipeline": shifted,
        "quantize": {"scheme": ["int8", "int4"]},
        "evaluate": {"sets": {"a": TEST[:2], "b": TEST[2:]}},
    }
    for settings["offset"] in (0, 100):
        rows = quantlab.run(recipe, tmp_path / "sweep").rows.values()
        scores = {(row["set"], row["score.value"] - settings["offset"]) for row in rows}
        assert scores == {("a", 50.5), ("b", 52.5)}


def test_quantize_and_evaluate_take_a_function(parts, tmp_path):
    folder = parts["encoder"].parent
    path = quantlab.quantize(
        folder, tmp_path / "small", bits=7, data=CALIBRATION[:5], pipeline=draw, effort="quick"
    )
    held_out = read_csv(tmp_path / "small.run/results.csv", "variant")["quantized"]
    row = quantlab.evaluate(path, TEST, pipeline=draw, reference=folder)
    assert row["bits_per_weight"] <= 7
    assert 0 < row["score.image"] < 0.1
    assert 0 < float(held_out["score.image"]) < 0.1
    alone = quantlab.evaluate(path, TEST, pipeline=draw)
    assert "score.image" not in alone
    assert "'image' is an array, so it has no score" in " ".join(alone["warnings"])
