import numpy as np
import pytest
import torch

from quantlab.calibrate.statistics import Statistics
from quantlab.methods.gptq import Gptq
from quantlab.methods.rtn import round_to_nearest
from quantlab.schemes import parse_scheme


def correlated_inputs(columns, seed=0, rows=2048):
    generator = np.random.default_rng(seed)
    mixing = np.eye(columns) + 0.3 * generator.standard_normal((columns, columns))
    sizes = np.exp(generator.standard_normal(columns))
    return generator.standard_normal((rows, columns)) @ mixing * sizes


def gptq(weight, inputs, name, blocks, split="rows", negative_scales=True):
    hessian = torch.tensor(np.stack([x.T @ x for x in inputs]), dtype=torch.float32)
    fitted = Gptq(Statistics(hessian, len(inputs[0]), split), negative_scales=negative_scales)
    return fitted(weight, parse_scheme(name), blocks)


def optimal_brain_quantizer(weight, hessian, scale, zero, code_range):
    """GPTQ as its paper first derives it: round a column, update the rest, shrink the inverse."""
    weight, codes = weight.astype(np.float64), np.zeros(weight.shape)
    inverse = np.linalg.inv(hessian + 0.01 * hessian.diagonal().mean() * np.eye(len(hessian)))
    for i in np.argsort(-hessian.diagonal()):
        codes[:, i] = np.clip(np.rint(weight[:, i] / scale[:, i]) + zero[:, i], *code_range)
        error = weight[:, i] - (codes[:, i] - zero[:, i]) * scale[:, i]
        weight -= np.outer(error, inverse[i] / inverse[i, i])
        inverse -= np.outer(inverse[:, i], inverse[i]) / inverse[i, i]
    return codes


def per_element(encoded):
    width = encoded.codes.shape[1] // encoded.scale.shape[1]
    return (a.astype(np.float64).repeat(width, 1) for a in (encoded.scale, encoded.zero_point))


def weight_of(*shape):
    return (np.random.default_rng(1).standard_normal(shape) * 0.1).astype(np.float16)


@pytest.mark.parametrize(("name", "blocks"), [("int4", 5), ("uint4", 1), ("uint4-sym", 10)])
def test_codes_equal_the_plain_algorithm(name, blocks):
    weight, x = weight_of(24, 160), correlated_inputs(160)
    encoded = gptq(weight, [x], name, blocks)
    code_range = parse_scheme(name).code_range
    expected = optimal_brain_quantizer(weight, x.T @ x, *per_element(encoded), code_range)
    np.testing.assert_array_equal(encoded.codes, expected)


@pytest.mark.parametrize(
    ("split", "parts"),
    [
        ("rows", [np.s_[:6, :], np.s_[6:, :]]),
        ("columns", [np.s_[:, :32], np.s_[:, 32:]]),
        ("interleaved columns", [np.s_[:, 0::2], np.s_[:, 1::2]]),
    ],
)
def test_each_problem_is_solved_with_its_own_hessian(split, parts):
    weight = weight_of(12, 64)
    inputs = [correlated_inputs(weight[part].shape[1], seed) for seed, part in enumerate(parts)]
    encoded = gptq(weight, inputs, "int4", 2, split)
    scale, zero = per_element(encoded)
    for part, x in zip(parts, inputs, strict=True):
        expected = optimal_brain_quantizer(weight[part], x.T @ x, scale[part], zero[part], (-8, 7))
        np.testing.assert_array_equal(encoded.codes[part], expected)


def test_rows_are_solved_alike_however_many_there_are():
    weight, x = weight_of(5000, 16), correlated_inputs(16)
    whole, tail = gptq(weight, [x], "int4", 1), gptq(weight[4000:], [x], "int4", 1)
    np.testing.assert_array_equal(whole.codes[4000:], tail.codes)


@pytest.mark.parametrize("name", ["int4", "uint4", "int8", "uint8"])
def test_output_error_on_new_inputs_is_well_below_rounding(name):
    weight, x = weight_of(64, 128), correlated_inputs(128, rows=4096)
    calibrated = gptq(weight, [x[:2048]], name, 4).decode()
    plain = round_to_nearest(weight, parse_scheme(name), 4).decode()
    errors = [np.square(x[2048:] @ (m - weight).T).sum() for m in (calibrated, plain)]
    assert errors[0] < 0.5 * errors[1]


def test_negative_scales_put_the_largest_value_on_minus_eight_and_can_be_switched_off():
    weight, x = weight_of(64, 64), np.eye(64)
    signed = gptq(weight, [x], "int4", 2)
    blocks = weight.reshape(64, 2, 32)
    peak = np.take_along_axis(blocks, np.abs(blocks).argmax(2)[..., None], 2)[..., 0]
    np.testing.assert_array_equal(np.sign(signed.scale), -np.sign(peak))
    assert (gptq(weight, [x], "int4", 2, negative_scales=False).scale > 0).all()
    assert (gptq(weight, [x], "int8", 2).scale > 0).all()
