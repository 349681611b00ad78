"""What every method must do under every kind of scheme, on ordinary and extreme input."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from method_inputs import layer_of, tensor

from quantlab.fitting.chain.layers import through
from quantlab.fitting.chain.steps import Step
from quantlab.fitting.methods import METHODS
from quantlab.fitting.methods.settings import Settings
from quantlab.fitting.statistics.statistics import Drift, Fold, Gradients
from quantlab.runtime.saved_work import SavedWork

FAMILIES = ["int8", "uint8", "uint8-sym", "int4", "uint4", "uint4-sym", "uint4-float", "lut4"]
EVERY_FORM = [(family, groups) for family in FAMILIES for groups in (1, 4)] + [("lut6", 1)]
EACH_KIND = [("int8", 1), ("int4", 4), ("uint4", 1), ("uint4-float", 4), ("lut4", 4)]
COLUMNS = 64

pytestmark = [
    pytest.mark.filterwarnings("error"),
    pytest.mark.parametrize(
        ("method", "family", "groups"),
        [(method, *form) for method in ("rtn", "gptq") for form in EVERY_FORM]
        + [(m, *form) for m in METHODS if m not in ("rtn", "gptq") for form in EACH_KIND],
    ),
]


class OneLayer:
    """A network of one layer, whose inputs pass through a gain."""

    device, samples, seed, saved = torch.device("cpu"), 2, 0, SavedWork(None)
    settings = Settings()

    def __init__(self, layer, inputs):
        self.layer, self.inputs, self.factors = layer, tensor(inputs), torch.ones(COLUMNS)
        self.formats, self.codes = {"w": layer.format}, {"w": layer.encoded()}
        self.gains = {"gain": np.ones(COLUMNS, layer.format.dtype)}

    def folds(self):
        channels = torch.arange(COLUMNS)
        return [Fold(channels < 0, {"w": channels}, {}, {"gain": channels})]

    def weight(self, key):
        return self.layer.weight

    def layers(self, keys, done):
        return [("w", self.layer)]

    def rescale(self, fold, factors):
        self.factors = factors
        self.codes["w"] = self.layer.with_weight(self.layer.weight * factors).encoded()

    def product_dtype(self, key):
        return torch.float32

    def loss(self, sample, values):
        error = (values("w") * values("gain") - self.layer.weight) / self.layer.weight.abs().max()
        return (self.inputs[:256] @ error.T).square().mean()

    def validation_loss(self):
        values = {"w": tensor(self.codes["w"].decode()), "gain": tensor(self.gains["gain"])}
        return self.loss(0, values.get).item()


def encode(weight, method, family, groups, inputs=None):
    """The matrix that the method's result stands for."""
    generator = np.random.default_rng(0)
    inputs = generator.standard_normal((4096, COLUMNS)) if inputs is None else inputs
    layer = layer_of(weight, [inputs], family, groups)
    hessian, outputs = layer.hessian[0], tensor(generator.standard_normal((len(weight), 256)))
    drift = Drift(0.001 * layer.hessian.expand(2, -1, -1, -1))
    layer = replace(
        layer,
        statistics=replace(layer.statistics, drift=drift),
        gradients=Gradients(outputs.square().sum(1), outputs.corrcoef(), hessian, hessian),
    )
    chosen, factors = METHODS[method], 1
    if chosen.kind in ("rescales", "tunes"):
        chosen(network := OneLayer(layer, inputs))
        encoded, factors = network.codes["w"], network.gains["gain"] / network.factors.numpy()
    else:
        methods = [chosen, METHODS["gptq"]] if chosen.kind != "encodes" else [chosen]
        encoded = through(Step(tuple(methods)), layer).encoded()

    # `with_codes` refuses whatever the scheme cannot store.
    checked = layer.with_codes(**vars(encoded)).codes
    for name, array in vars(encoded).items():
        assert array.dtype == vars(checked)[name].dtype
    if not layer.format.scheme.uses_tables:
        assert (encoded.scale > 0).all()
    return encoded.decode().astype(weight.dtype).astype(np.float64) * factors


def worst_row_error(decoded, weight):
    exact = weight.astype(np.float64)
    return (np.linalg.norm(decoded - exact, axis=1) / np.linalg.norm(exact, axis=1)).max()


def tolerance(family):
    return 0.02 if "8" in family else 0.2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "size"),
    [(np.float16, size) for size in (0.02, 500, 60_000, 65_504)]
    + [(np.float32, size) for size in (0.02, 65_504)],
)
def test_large_and_ordinary_weights_decode_closely(method, family, groups, dtype, size):
    weight = np.random.default_rng(0).uniform(-size, size, (12, COLUMNS))
    weight[0], weight[1] = np.abs(weight[0]), -np.abs(weight[1])
    weight[2, :2], weight[0, 0] = (size, -size), size
    weight = weight.astype(dtype)
    assert worst_row_error(encode(weight, method, family, groups), weight) < tolerance(family)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_zeros_stay_zero_and_a_tiny_row_survives(method, family, groups, dtype):
    weight = np.random.default_rng(0).uniform(-1, 1, (24, COLUMNS))
    weight[0], weight[1] = 0, weight[1] * 1e-6
    weight = weight.astype(dtype)
    # Rows that share a table share its errors, so each gets its own here.
    decoded = encode(weight, method, family, 24 if "lut" in family else groups)
    assert not decoded[0].any()
    assert worst_row_error(decoded[1:], weight[1:]) < tolerance(family)


@pytest.mark.slow
@pytest.mark.parametrize("live", [0, COLUMNS // 2])
def test_dead_inputs_keep_their_weights(method, family, groups, live):
    weight = np.random.default_rng(0).uniform(-1, 1, (12, COLUMNS)).astype(np.float16)
    inputs = np.random.default_rng(1).standard_normal((4096, COLUMNS))
    inputs[:, live:] = 0
    decoded = encode(weight, method, family, groups, inputs)
    assert worst_row_error(decoded, weight) < 1.5 * tolerance(family)


def test_a_singular_hessian_gives_sensible_weights(method, family, groups):
    generator = np.random.default_rng(0)
    weight = generator.uniform(-1, 1, (12, COLUMNS)).astype(np.float16)
    inputs = generator.standard_normal((256, 3)) @ generator.standard_normal((3, COLUMNS))
    decoded = encode(weight, method, family, groups, inputs)
    assert worst_row_error(decoded, weight) < 1.5 * tolerance(family)


def test_fewer_values_than_codes_decode_closely(method, family, groups):
    weight = np.random.default_rng(0).choice([-0.5, 0.0, 0.5], (12, COLUMNS)).astype(np.float16)
    error = worst_row_error(encode(weight, method, family, groups), weight)
    assert error < (0.005 if "lut" in family else tolerance(family))
