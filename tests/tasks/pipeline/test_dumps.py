"""A speech decoder's step and a codebook decoder, each in the loop that it is made for."""

import numpy as np
import pytest
import torch
from builders import normal
from dumps import shrunk, speech_step
from run_files import read_csv

import quantlab
from quantlab.fitting.statistics.hessians import input_statistics
from quantlab.models.rebuild import rebuild
from quantlab.runs.recipe.python_data import as_data
from quantlab.tasks.data.source import DataSource
from quantlab.tasks.pipeline.pipeline import Pipeline
from quantlab.tasks.pipeline.settings import Settings
from quantlab.weights.sites.parts import survey_parts

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")]

STEPS = 6
CACHES = {"k0": "first_k", "v0": "first_v", "k1": "second_k", "v1": "second_v"}
CODE_VECTORS = normal(speech_step.CODES, 6, scale=1) @ normal(6, speech_step.WIDTH, scale=0.4)


def sampled(logits):
    return (logits + np.random.gumbel(size=logits.shape)).argmax()


def speak(models, seed):
    inputs, codes = speech_step.sample(seed), [seed]
    inputs |= {name: np.zeros_like(inputs[name]) for name in CACHES}
    for position in range(STEPS):
        inputs |= {"audio": CODE_VECTORS[codes[-1]][None, None], "position": position}
        outputs = models["model"].predict(inputs)
        inputs |= {name: outputs[output] for name, output in CACHES.items()}
        codes.append(sampled(outputs["logits"]))
    return {"codes": codes}


@pytest.fixture(scope="module")
def step(tmp_path_factory):
    return speech_step.build_step(tmp_path_factory.mktemp("speech") / "step.mlpackage")


def test_a_speech_step_is_calibrated_in_its_loop(step, tmp_path):
    recipe = {
        "model": step,
        "pipeline": {"function": speak, "calls": 2},
        "calibration": {"data": range(6)},
        "quantize": {"scheme": "int4", "method": "gptq"},
        "evaluate": {"data": range(50, 53)},
        "baselines": ["int4"],
    }
    rows = quantlab.run(recipe, tmp_path).rows
    assert rows["quantized"]["sqnr_db.model.logits"] > rows["int4"]["sqnr_db.model.logits"] + 1
    assert rows["float"]["score.codes"] == 0 < rows["int4"]["score.codes"] < 1
    assert rows["quantized"]["calls.model"] == STEPS


def test_statistics_of_a_step_cover_every_call_however_few_are_kept(step):
    def hessians(calls):
        model = quantlab.load(step)
        task = Pipeline(model, None, pipeline=Settings(speak, calls=calls))
        samples = task.read(DataSource(as_data([1, 2])), "calibration").samples
        found = input_statistics(task.runner(model), samples, survey_parts(model.package).sites)
        return {sites[0].name: own for sites, own in found if own}

    few, every = hessians(1), hessians(STEPS)
    assert len(every) == 13
    for name, statistics in every.items():
        assert few[name].count == statistics.count == 2 * STEPS
        torch.testing.assert_close(few[name].hessian, statistics.hessian)


def fill_codebooks(models, seed):
    hidden = normal(1, 8, seed=seed, scale=1) @ normal(8, 64, seed=999, scale=0.35)
    slots, codes = models["depth_in"].predict({"h": hidden})["din"].reshape(1, 12, 64), []
    for book in range(3):
        codes.append(sampled(models["depth_pass"].predict({"slots": slots})["logits"][0, book]))
        slots[0, book + 1] += normal(64, seed=codes[-1])
    return {"codes": codes}


def test_both_functions_of_the_codebook_decoder_are_searched(shared, tmp_path):
    recipe = {
        "model": rebuild(shrunk.depth_decoder(shared, tmp_path), tmp_path / "d.mlpackage").path,
        "pipeline": fill_codebooks,
        "calibration": {"data": range(10), "samples": 4},
        "quantize": {"method": "gptq"},
        "search": {"budget": {"bits_per_weight": 7}, "trials": 1, "samples": 2, "probes": False},
        "evaluate": {"data": [50, 51]},
    }
    result = quantlab.run(recipe, tmp_path / "run", overrides={"search.schemes": ["int4", "int8"]})
    layers, rows = read_csv(result.folder / "layers.csv", "name"), result.rows
    for name in ("dd_depth_linear_weight_to_fp16", "var_534_to_fp16"):
        assert layers[name]["method"] == "gptq"
    assert rows["quantized"]["bits_per_weight"] <= 7
    assert rows["quantized"]["relative_error"] < 0.7 * rows["uniform"]["relative_error"]
    assert [rows["float"][f"calls.{name}"] for name in ("depth_in", "depth_pass")] == [1, 3]
