import numpy as np
import pytest
from method_inputs import correlated_inputs, layer_of, tensor, weight_of

from quantlab.fitting.methods import METHODS
from quantlab.weights.schemes import parse_scheme


def gptq(*arguments, **keywords):
    return METHODS["gptq"](layer_of(*arguments, **keywords)).codes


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
    plain = parse_scheme(name).encode(weight, 4).decode()
    errors = [np.square(x[2048:] @ (m - weight).T).sum() for m in (calibrated, plain)]
    assert errors[0] < 0.5 * errors[1]


def test_negative_scales_put_the_largest_value_on_minus_eight_and_only_on_request():
    weight, x = weight_of(64, 64), np.eye(64)
    signed = gptq(weight, [x], "int4", 2, negative_scales=True)
    blocks = weight.reshape(64, 2, 32)
    peak = np.take_along_axis(blocks, np.abs(blocks).argmax(2)[..., None], 2)[..., 0]
    np.testing.assert_array_equal(np.sign(signed.scale), -np.sign(peak))
    assert (gptq(weight, [x], "int4", 2).scale > 0).all()
    assert (gptq(weight, [x], "int8", 2, negative_scales=True).scale > 0).all()


def test_palette_codes_equal_the_plain_algorithm():
    weight, x = weight_of(32, 96), correlated_inputs(96)
    encoded = gptq(weight, [x], "lut3", 4)
    tables, rest = encoded.tables.astype(np.float64).repeat(8, 0), weight.astype(np.float64)
    inverse = np.linalg.inv(x.T @ x + 0.01 * np.square(x).sum(0).mean() * np.eye(96))
    for i in np.argsort(-np.square(x).sum(0)):
        codes = np.abs(tables - rest[:, i, None]).argmin(1)
        np.testing.assert_array_equal(encoded.codes[:, i], codes)
        rest -= np.outer(rest[:, i] - tables[np.arange(32), codes], inverse[i] / inverse[i, i])
        inverse -= np.outer(inverse[:, i], inverse[i]) / inverse[i, i]


@pytest.mark.parametrize("name", ["lut2", "lut4"])
def test_a_palette_does_far_better_on_new_inputs_than_k_means(name):
    weight, x = weight_of(64, 128), correlated_inputs(128, rows=4096)
    calibrated, plain = gptq(weight, [x[:2048]], name, 4), parse_scheme(name).encode(weight, 4)
    errors = [np.square(x[2048:] @ (m.decode() - weight).T).sum() for m in (calibrated, plain)]
    assert errors[0] < 0.5 * errors[1]


def test_a_float_offset_serves_blocks_that_lie_far_from_zero():
    weight, x = weight_of(16, 64) + np.float16(3), correlated_inputs(64)
    fitted = (gptq(weight, [x], name, 2).decode() for name in ("uint4-float", "uint4"))
    with_float, with_integer = (np.square(x @ (matrix - weight).T).sum() for matrix in fitted)
    assert with_float < 0.1 * with_integer


@pytest.mark.parametrize(("name", "groups"), [("int4", 2), ("lut4", 6)])
def test_rows_that_the_loss_couples_make_up_for_each_other(name, groups):
    weight, x = weight_of(96, 64), correlated_inputs(64)
    generator = np.random.default_rng(2)
    d = generator.standard_normal((512, 8)) @ generator.standard_normal((8, 96))
    correlation = tensor(0.9 * np.corrcoef(d.T) + 0.1 * np.eye(96))
    rows = tensor(np.square(d).mean(0))
    coupled = gptq(weight, [x], name, groups, row_weights=rows, row_correlation=correlation)
    apart = gptq(weight, [x], name, groups, row_weights=rows)
    losses = [np.square(d @ (m.decode() - weight) @ x.T).sum() for m in (coupled, apart)]
    assert losses[0] < 0.5 * losses[1]
