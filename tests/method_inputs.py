"""Layers for methods, and small packages with data to calibrate on."""

import numpy as np
import torch

from quantlab.fitting.chain.layers import Calibration
from quantlab.fitting.methods.interface import Format, Layer
from quantlab.fitting.statistics.statistics import Statistics
from quantlab.mil.read import read_package
from quantlab.runtime.model import Model
from quantlab.tasks import TASKS
from quantlab.tasks.data.source import DataSource
from quantlab.weights.prepare import prepare
from quantlab.weights.schemes import parse_scheme


def correlated_inputs(columns, seed=0, rows=2048):
    generator = np.random.default_rng(seed)
    mixing = np.eye(columns) + 0.3 * generator.standard_normal((columns, columns))
    sizes = np.exp(generator.standard_normal(columns))
    return generator.standard_normal((rows, columns)) @ mixing * sizes


def weight_of(*shape):
    return (np.random.default_rng(1).standard_normal(shape) * 0.1).astype(np.float16)


def on_grid(shape=(64, 128), codes=(-8, 7), block=32, shift=None, signs=False, scale_dtype="half"):
    """A float64 weight as quantization-aware training leaves it. A block need not use the end
    codes. Its zero point is 0, or a "whole" number, or "any"."""
    generator, (low, high) = np.random.default_rng(shape), codes
    blocks, span = np.prod(shape) // block, high - low
    steps = np.rint(generator.normal((low + high) / 2, span / 4, (blocks, block))).clip(low, high)
    zero = generator.uniform(low + span / 4, high - span / 4, (blocks, 1))
    steps -= {None: 0, "whole": np.rint(zero), "any": zero}[shift]
    scale = (generator.uniform(0.2, 0.6, (blocks, 1)) / span).astype(scale_dtype)
    scale *= generator.choice([-1, 1] if signs else [1], scale.shape)
    return (steps * scale).reshape(shape)


def pruned(weight, share):
    return weight * (np.random.default_rng(weight.shape).random(weight.shape) > share)


def tensor(array):
    return torch.tensor(np.asarray(array), dtype=torch.float32)


def layer_of(weight, inputs, scheme, groups, split="rows", negative_scales=False, **fields):
    """`inputs` has a matrix of rows for each problem."""
    statistics = Statistics(tensor([x.T @ x for x in inputs]), len(inputs[0]), split)
    form = Format(parse_scheme(scheme), groups, weight.dtype, negative_scales)
    return Layer("w", tensor(weight), form, statistics, **fields)


def calibration_for(package, data, task="causal-lm", samples=None):
    prepared = prepare(read_package(package), [parse_scheme("int4")], [], 18)
    model = Model(prepared.package, device="cpu")
    chosen = TASKS[task](model, None)
    data = chosen.read(DataSource(str(data)), "calibration").take(samples)
    return Calibration(chosen.runner(model), chosen, data, prepared.free)
