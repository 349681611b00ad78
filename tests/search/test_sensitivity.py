import numpy as np
import pytest
import torch
from builders import build, mb, normal

import quantlab
from quantlab.runtime.saved_work import SavedWork
from quantlab.search.sensitivity import estimate_losses
from quantlab.tasks import TASKS
from quantlab.tasks.data.samples import Sample
from quantlab.tasks.data.source import DataSource
from quantlab.weights.schemes import parse_scheme
from quantlab.weights.sites import survey
from quantlab.weights.write import rounded

SCHEMES = [parse_scheme("int4-b16"), parse_scheme("int8")]


def estimated_over_measured(model, task, samples):
    sites = survey(model.package).sites

    def alternatives(site):
        return [torch.from_numpy(rounded(site, s.fitted(site.layout)).decode()) for s in SCHEMES]

    runner = task.runner(model)
    estimated = estimate_losses(
        runner, task, samples, sites, alternatives, 2, 0, SavedWork(None)
    ).mean(axis=0)
    expected = [runner.run(sample) for sample in samples]

    def measured(site, matrix):
        weights = dict.fromkeys(site.ops, torch.tensor(site.layout.from_matrix(matrix.numpy())))
        outputs = (runner.run(sample, weights) for sample in samples)
        return np.mean(
            [
                task.loss(task.measure(*args))
                for args in zip(samples, outputs, expected, strict=True)
            ]
        )

    return estimated / [[measured(site, matrix) for matrix in alternatives(site)] for site in sites]


@pytest.mark.slow
def test_estimates_match_the_measured_kl_of_each_site_alone(llama_package, texts):
    model = quantlab.load(llama_package, device="cpu")
    task = TASKS["causal-lm"](model, None)
    samples = task.read(DataSource(str(texts / "calibration.txt")), "calibration").take(16).samples
    ratios = estimated_over_measured(model, task, samples)
    assert ratios.shape == (15, 2)
    assert ratios == pytest.approx(1, rel=0.35)


def test_estimates_match_the_measured_error_of_a_convolutional_model(tmp_path):
    def body(x):
        x = mb.relu(x=mb.conv(x=x, weight=normal(64, 16, 3, 3)))
        return mb.conv_transpose(x=x, weight=normal(64, 32, 2, 2, seed=1)), mb.reduce_mean(
            x=x, axes=[2, 3]
        )

    model = quantlab.load(
        build(tmp_path / "m.mlpackage", body, [((1, 16, 6, 6), "fp16")]), device="cpu"
    )
    samples = [
        Sample(str(i), str(i), lambda i=i: {"x": normal(1, 16, 6, 6, seed=i)}) for i in range(16)
    ]
    assert estimated_over_measured(model, TASKS["tensors"](model, None), samples) == pytest.approx(
        1, rel=0.35
    )
