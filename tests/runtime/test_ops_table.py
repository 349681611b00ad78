"""The table of ops against coremltools' registry, and what every op must keep to."""

import inspect
import re

import coremltools as ct
import numpy as np
import pytest
import torch
from coremltools.converters.mil.mil.ops.registry import SSAOpRegistry
from op_calls import as_value, assert_close, bind, call, defined, floats, ints, positive

from quantlab.mil.constexpr import DECODERS
from quantlab.runtime.ops import OPS

OPSETS = [ct.target.iOS15, ct.target.iOS16, ct.target.iOS17, ct.target.iOS18, ct.target.iOS26]

X, Y, IMAGE = floats(2, 3, 4), floats(2, 3, 4, seed=1), floats(2, 4, 4, 6)
FLAGS, MATRIX, CHANNELS = X > 0, floats(5, 4, seed=2), positive(3, seed=3)
WINDOW = {"x": IMAGE, "kernel_sizes": [3, 2], "strides": [2, 2], "pad_type": "same"}
KERNEL = {"x": IMAGE, "weight": floats(4, 2, 3, 2), "bias": floats(4), "groups": 2}
SAMPLING = {
    "sampling_mode": "bilinear",
    "padding_mode": "constant",
    "padding_value": 0.0,
    "coordinates_mode": "normalized_minus_one_to_one",
    "align_corners": True,
}


def each(names, **arguments):
    return dict.fromkeys(names.split(), arguments)


def recurrent(gates):
    weights = {"weight_ih": floats(gates * 2, 4), "weight_hh": floats(gates * 2, 2, seed=1)}
    return {"x": X, "initial_h": floats(3, 2), "bias": floats(gates * 2), **weights}


SAMPLES = {
    **each("abs atan ceil cos cosh erf exp exp2 floor round sign sin sinh square tanh", x=X),
    **each("gelu relu relu6 sigmoid silu softmax softplus softsign", x=X),
    **each("argsort cumsum identity l2_norm non_zero reduce_argmax reduce_argmin", x=X),
    **each("flatten2d reverse shape", x=X),
    **each("acos asin atanh tan", x=X / 4),
    **each("inverse log rsqrt sqrt", x=positive(2, 3)),
    **each("add equal greater greater_equal less less_equal not_equal", x=X, y=Y[0]),
    **each("maximum minimum mul sub", x=X, y=Y[0]),
    **each("floor_div mod real_div", x=X, y=positive(4, seed=1) * np.float32([1, -1, 1, -1])),
    **each("logical_and logical_or logical_xor", x=FLAGS, y=Y[0] > 0),
    **each("elu leaky_relu threshold thresholded_relu", x=X, alpha=0.25),
    **each(
        "clamped_relu clip linear_activation scaled_tanh sigmoid_hard", x=X, alpha=0.3, beta=0.6
    ),
    **each("reduce_l1_norm reduce_l2_norm reduce_log_sum_exp reduce_max", x=X, axes=[0, -1]),
    **each("reduce_mean reduce_min reduce_prod reduce_sum reduce_sum_square", x=X, axes=[2, 0]),
    **each("avg_pool l2_pool max_pool", **WINDOW),
    **each("conv conv_transpose", **KERNEL, strides=[2, 1], pad_type="same"),
    **each("depth_to_space space_to_depth", x=IMAGE, block_size=2),
    **each("concat stack", values=(X, Y), axis=-2),
    **each("random_bernoulli random_normal random_uniform fill", shape=[2, 3]),
    **each(
        "resize_bilinear resize_nearest_neighbor",
        x=IMAGE,
        target_size_height=7,
        target_size_width=4,
    ),
    **each("upsample_bilinear upsample_nearest_neighbor", x=IMAGE, scale_factor_width=1.5),
    "affine": {
        "x": IMAGE,
        "transform_matrix": floats(1, 6) / 2,
        "output_height": 2,
        "output_width": 3,
        **SAMPLING,
    },
    "band_part": {"x": X, "lower": 1, "upper": 0},
    "batch_norm": {"x": X, "mean": floats(3), "variance": CHANNELS, "gamma": CHANNELS},
    "batch_to_space": {"x": IMAGE, "block_shape": [2, 1], "crops": [[1, 0], [0, 2]]},
    "cast": {"x": X * 9, "dtype": "int8"},
    "conv_quantized": {
        "x": IMAGE,
        "groups": 2,
        "weight": (positive(4, 2, 3, 2) * 9).astype(np.uint8),
        "quantization_type": "linear",
        "quant_scale": 0.5,
        "quant_bias": 0.25,
    },
    "crop": {"x": IMAGE, "crop_height": [1, 0], "crop_width": [2, 1]},
    "crop_resize": {"x": IMAGE, "boxes": np.float32([[0.3, 0.2, 2.4, 4.3]]), "target_width": 3},
    "dequantize": {"input": (X * 9).astype(np.int8), "scale": CHANNELS, "axis": 1},
    "einsum": {"values": (X, floats(4, 3, 5)), "equation": "chw,whr->chr"},
    "expand_dims": {"x": X, "axes": [-1, 1]},
    "fill_like": {"ref_tensor": X, "value": 7},
    "gather": {"x": X, "indices": ints([[3, 0], [1, 1]]), "axis": 2, "batch_dims": 1},
    "gather_along_axis": {"x": X, "indices": Y.argsort(1).astype(np.int32), "axis": 1},
    "gather_nd": {"x": X, "indices": ints([[2], [0]]), "batch_dims": 1},
    "gru": recurrent(3),
    "instance_norm": {"x": X, "gamma": CHANNELS, "beta": floats(3)},
    "layer_norm": {"x": X, "axes": [2, 0], "gamma": floats(2, 4), "beta": floats(2, 4, seed=1)},
    "linear": {"x": X, "weight": MATRIX, "bias": floats(5)},
    "local_response_norm": {"x": X, "size": 2, "alpha": 0.5},
    "logical_not": {"x": FLAGS},
    "lstm": {**recurrent(4), "initial_c": floats(3, 2, seed=1), "peephole": floats(6)},
    "matmul": {"x": X, "y": MATRIX, "transpose_y": True},
    "non_maximum_suppression": {
        "boxes": positive(2, 4, 6),
        "scores": floats(2, 3, 6),
        "iou_threshold": 0.3,
        "max_boxes": 8,
    },
    "one_hot": {"indices": ints([[2, 0]]), "one_hot_vector_size": 3, "axis": 1},
    "pad": {"x": X, "pad": [1, 0, 2, 1, 0, 3], "mode": "reflect"},
    "pixel_shuffle": {"x": IMAGE, "upscale_factor": 2},
    "pixel_unshuffle": {"x": IMAGE, "downscale_factor": np.uint32(2)},
    "pow": {"x": positive(2, 3), "y": np.float32([2])},
    "prelu": {"x": IMAGE, "alpha": floats(4)},
    "quantize": {"input": X * 99, "scale": CHANNELS, "axis": 1, "output_dtype": "int8"},
    "random_categorical": {"x": X, "size": 5},
    "range_1d": {"start": np.float32(2.5), "end": np.float32(-1.1), "step": np.float32(-0.75)},
    "reduce_log_sum": {"x": positive(2, 3), "keep_dims": True},
    "resample": {"x": IMAGE, "coordinates": floats(2, 2, 3, 2) / 2, **SAMPLING},
    "reshape": {"x": X, "shape": [0, 1, -1, 0]},
    "reshape_like": {
        "x": X,
        "ref_tensors": (IMAGE > 0,),
        "begins": (2,),
        "ends": (0,),
        "end_masks": (True,),
    },
    "resize": {"x": IMAGE, "shape": [3, 0, 9], "resized_dims": np.uint32(3)},
    "reverse_sequence": {"x": X, "lengths": ints([3, 2]), "seq_axis": 2},
    "rnn": recurrent(1),
    "scaled_dot_product_attention": {
        "query": X,
        "key": Y,
        "value": floats(2, 3, 5),
        "attn_mask": floats(3, 3),
    },
    "scatter": {"data": X, "indices": ints([1, 1]), "updates": Y, "mode": "mul"},
    "scatter_along_axis": {
        "data": X,
        "indices": Y.argsort(1)[:, :2].astype(np.int32),
        "updates": Y[:, :2],
        "axis": 1,
        "mode": "update",
    },
    "scatter_nd": {"data": X, "indices": ints([[1, 2]]), "updates": positive(1, 4), "mode": "div"},
    "select": {"cond": FLAGS, "a": X, "b": Y},
    "slice_by_index": {
        "x": X,
        "begin": [1, 0, -1],
        "end": [0, 3, 0],
        "stride": [1, 2, -2],
        "squeeze_mask": [True, False, False],
    },
    "slice_by_size": {"x": X, "begin": [0, 1, -3], "size": [1, -1, 2]},
    "slice_update": {
        "x": X,
        "update": Y[:1, :, :2],
        "begin": [1, 0, 3],
        "end": [2, 3, 0],
        "stride": [1, 1, -2],
    },
    "sliding_windows": {"x": X, "axis": -2, "size": 2},
    "softplus_parametric": {"x": X, "alpha": CHANNELS, "beta": floats(3)},
    "space_to_batch": {"x": IMAGE, "block_shape": [2, 3], "paddings": [[1, 1], [0, 3]]},
    "split": {"x": X, "split_sizes": [1, 3], "axis": -1},
    "squeeze": {"x": X[:1], "axes": [0]},
    "tile": {"x": X, "reps": [2, 1, 3]},
    "topk": {"x": X, "k": 2, "axis": 1},
    "transpose": {"x": X, "perm": [-1, 0, 1]},
}

# These take blocks, lists, states or labels, so their tests run whole packages.
RUN_IN_PACKAGES = {"classify", "cond", "make_list", "read_state", "while_loop", "write_state"} | {
    op for op in OPS if op.startswith("list_")
}
# These round, or use an input only to settle a shape.
NO_GRADIENT = {"cast", "fill_like", "floor_div", "quantize", "range_1d"}


def registered(opset):
    """coremltools' class for each op. It has no entries for iOS 26, which changed no op."""
    return {
        name: versions[max(version for version in versions if version <= opset)]
        for name, versions in SSAOpRegistry.core_ops.items()
        if min(versions) <= opset and not name.startswith("_")
    }


def parameters(op):
    signature = inspect.signature({**OPS, **DECODERS}[op])
    return {name: p for name, p in signature.parameters.items() if p.kind is not p.KEYWORD_ONLY}


def inputs_of(definition):
    return {k: v for k, v in definition.input_spec.input_types.items() if not k.startswith("_")}


def outputs(result):
    return list(result) if isinstance(result, list | tuple) else [result]


def leaves(arguments):
    values = [value for given in arguments.values() for value in outputs(given)]
    return [value for value in values if isinstance(value, torch.Tensor)]


@pytest.mark.slow
def test_the_table_is_the_registry():
    names = {name for opset in OPSETS for name in registered(opset)}
    assert OPS.keys() | DECODERS.keys() == names | {"write_state"}


@pytest.mark.parametrize("opset", OPSETS, ids=lambda opset: opset.name)
def test_functions_take_every_input_and_need_no_optional_one(opset):
    for op, definition in registered(opset).items():
        taken, inputs = parameters(op), inputs_of(definition)
        assert inputs.keys() <= taken.keys(), op
        needed = {name for name, p in taken.items() if p.default is p.empty}
        assert needed <= {name for name, kind in inputs.items() if not kind.optional}, op


def test_functions_take_nothing_that_no_opset_defines():
    known = {}
    for opset in OPSETS:
        for op, definition in registered(opset).items():
            known.setdefault(op, set()).update(inputs_of(definition))
    assert {op: set(parameters(op)) for op in known} == known


def test_the_ops_of_the_dumps_are_in_the_table(shared):
    dumps = sorted((shared / "dumps").glob("*.mil"))
    assert len(dumps) == 4
    for dump in dumps:
        # A literal also looks like a call, but its argument has no name.
        used = set(re.findall(r"\w = (\w+)\((?:\w+ = |\)\[)", dump.read_text())) - {"BLOBFILE"}
        assert {"const", "add", "mul"} < used
        assert used <= OPS.keys() | DECODERS.keys()


def test_every_op_has_a_sample():
    assert SAMPLES.keys() | RUN_IN_PACKAGES == OPS.keys()


@pytest.mark.parametrize("op", SAMPLES)
def test_shapes_values_and_defaults_are_those_that_coremltools_infers(op):
    variables = outputs(defined(op, **SAMPLES[op]))
    for actual, variable in zip(outputs(call(op, **SAMPLES[op])), variables, strict=True):
        assert actual.shape == tuple(map(int, variable.shape))
        if variable.val is not None:
            assert_close(actual, variable.val)
    for name, variable in variables[0].op.inputs.items():
        default = parameters(op)[name].default
        if name not in SAMPLES[op] and default is not None:
            is_float = isinstance(default, float)
            assert (np.float32(default) if is_float else default) == variable.val, name


@pytest.mark.parametrize("op", SAMPLES)
def test_ops_leave_their_arguments_alone_and_ignore_the_default_device(op):
    arguments = bind(op, **SAMPLES[op])
    before = [tensor.clone() for tensor in leaves(arguments)]
    with torch.device("meta"):
        results = outputs(OPS[op](**arguments))
    assert all(map(torch.equal, leaves(arguments), before))
    assert all(result.is_cpu and result.dtype != torch.float64 for result in results)


def is_differentiable(op):
    arguments = bind(op, **SAMPLES[op])
    has_floats = any(tensor.is_floating_point() for tensor in leaves(arguments))
    makes_floats = outputs(OPS[op](**arguments))[0].is_floating_point()
    return has_floats and makes_floats and op not in NO_GRADIENT


@pytest.mark.parametrize("op", list(filter(is_differentiable, SAMPLES)))
def test_gradients_match_finite_differences(op):
    arguments = bind(op, **SAMPLES[op])
    inputs = [t.requires_grad_() for t in leaves(arguments) if t.is_floating_point()]

    def loss():
        results = [r for r in outputs(OPS[op](**arguments)) if r.is_floating_point()]
        return sum(
            (r.double() * as_value(floats(r.numel(), seed=5)).view(r.shape)).sum() for r in results
        )

    step = 5e-4
    for tensor, gradient in zip(inputs, torch.autograd.grad(loss(), inputs), strict=True):
        direction = as_value(floats(tensor.numel(), seed=6)).view(tensor.shape)
        start, ends = tensor.detach().clone(), []
        with torch.no_grad():
            for sign in (1, -1):
                tensor.copy_(start + sign * step * direction)
                ends.append(loss().item())
            tensor.copy_(start)
        slope = (ends[0] - ends[1]) / (2 * step)
        assert (gradient * direction).sum().item() == pytest.approx(slope, rel=0.02, abs=0.02)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no CUDA device")
@pytest.mark.parametrize("op", SAMPLES)
def test_cuda_gives_what_the_cpu_does(op):
    def moved(value):
        if isinstance(value, tuple):
            return tuple(map(moved, value))
        return value.cuda() if isinstance(value, torch.Tensor) else value

    arguments = bind(op, **SAMPLES[op])
    on_cuda = {k: torch.device("cuda") if k == "device" else moved(v) for k, v in arguments.items()}
    actual, expected = (outputs(OPS[op](**given)) for given in (on_cuda, arguments))
    torch.testing.assert_close(actual, [t.cuda() for t in expected], rtol=1e-5, atol=1e-5)
