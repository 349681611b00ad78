"""Convolutions, pools, resampling and recurrent ops, against torch and plain loops."""

import coremltools as ct
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from builders import target
from hypothesis import given
from hypothesis import strategies as st
from op_calls import assert_close, call, defined, floats
from torch import nn

import quantlab

IMAGE = floats(2, 4, 7, 6)


class Layers(nn.Module):
    """Several layers that read one input, so that one conversion covers them all."""

    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        return tuple(layer(x) for layer in self.layers)


def sequence_layers():
    return Layers(
        nn.Conv1d(4, 6, 4, stride=2, padding=3, dilation=2, groups=2),
        nn.ConvTranspose1d(4, 2, 3, stride=3, padding=1, output_padding=1),
        nn.MaxPool1d(3, 2, padding=1, ceil_mode=True),
        nn.LayerNorm([4, 10]),
    )


def image_layers():
    return Layers(
        nn.Conv2d(4, 4, (2, 3), padding=(0, 2), groups=4),
        nn.ConvTranspose2d(4, 6, 3, stride=(2, 1), padding=(1, 0), dilation=(1, 2), groups=2),
        nn.AvgPool2d(3, 2, padding=1, ceil_mode=True),
        nn.AvgPool2d(3, 2, padding=1, ceil_mode=True, count_include_pad=False),
        nn.BatchNorm2d(4),
        nn.InstanceNorm2d(4, affine=True),
        nn.PixelShuffle(2),
        nn.ReflectionPad2d((1, 2, 3, 0)),
        nn.Upsample(scale_factor=3),
        nn.Upsample((10, 4), mode="bilinear"),
        nn.Upsample((10, 15), mode="bilinear", align_corners=True),
    )


def volume_layers():
    return Layers(
        nn.Conv3d(4, 2, (1, 2, 3), stride=(1, 2, 1), padding=1),
        nn.ConvTranspose3d(4, 2, 2, stride=2),
        nn.AvgPool3d(2, 1, padding=1, count_include_pad=False),
        nn.MaxPool3d(2),
    )


@pytest.mark.slow
@pytest.mark.parametrize("os", [15, 18])
@pytest.mark.parametrize(
    ("make", "x"),
    [
        (sequence_layers, floats(5, 4, 10)),
        (image_layers, IMAGE),
        (volume_layers, floats(1, 4, 3, 4, 5)),
    ],
    ids=["sequence", "image", "volume"],
)
def test_converted_torch_layers(tmp_path, make, x, os):
    torch.manual_seed(0)
    module = make().eval()
    program = torch.export.export(module, (torch.from_numpy(x),)).run_decompositions({})
    names = [f"y{index}" for index in range(len(module.layers))]
    ct.convert(
        program,
        outputs=[ct.TensorType(name) for name in names],
        minimum_deployment_target=target(os),
        compute_precision=ct.precision.FLOAT32,
        pass_pipeline=ct.PassPipeline.CLEANUP,
        skip_model_load=True,
    ).save(str(tmp_path / "layers.mlpackage"))
    outputs = quantlab.load(tmp_path / "layers.mlpackage").predict({"x": x})
    for name, expected in zip(names, module(torch.from_numpy(x)), strict=True):
        assert_close(outputs[name], expected.detach().numpy())


windows = st.fixed_dictionaries(
    {
        "strides": st.lists(st.integers(1, 3), min_size=2, max_size=2),
        "dilations": st.lists(st.integers(1, 2), min_size=2, max_size=2),
        "pad_type": st.sampled_from(["valid", "same", "same_lower", "custom"]),
        "pad": st.lists(st.integers(0, 3), min_size=4, max_size=4),
    }
)


@pytest.mark.parametrize(("pad_type", "margins"), [("same", (1, 2)), ("same_lower", (2, 1))])
def test_odd_padding_goes_to_the_side_that_the_pad_type_names(pad_type, margins):
    x, weight = floats(7), floats(4, seed=1)
    result = call(
        "conv", x=x[None, None], weight=weight[None, None], strides=[2], pad_type=pad_type
    )
    assert_close(result[0, 0], np.correlate(np.pad(x, margins), weight)[::2])


@pytest.mark.slow
@given(windows)
def test_conv_transpose_is_the_adjoint_of_conv(window):
    weight = floats(6, 2, 3, 2)
    forward = call("conv", x=IMAGE, weight=weight, groups=2, **window)
    y = floats(*forward.shape, seed=1)
    shape = list(IMAGE.shape)
    back = call("conv_transpose", x=y, weight=weight, groups=2, output_shape=shape, **window)
    assert np.vdot(back, IMAGE) == pytest.approx(np.vdot(forward, y), abs=1e-3)


def test_conv_quantized_scales_each_output_channel():
    codes, scale, shift = np.round(floats(3, 4, 2, 2) * 9), floats(3), floats(3, seed=1)
    weight = np.stack([codes[row] * scale[row] + shift[row] for row in range(3)])
    quantized = {"quantization_type": "linear", "quant_scale": scale, "quant_bias": shift}
    expected = F.conv2d(torch.from_numpy(IMAGE), torch.from_numpy(weight))
    assert_close(call("conv_quantized", x=IMAGE, weight=codes, **quantized), expected, 1e-4)


@pytest.mark.slow
@given(st.integers(4, 9), st.integers(2, 4), st.integers(1, 2), st.integers(0, 1), st.booleans())
def test_pools_in_ceil_mode_match_torch(size, kernel, stride, pad, exclude):
    x = floats(1, 2, size)
    window = {"kernel_sizes": [kernel], "strides": [stride], "pad": [pad, pad], "ceil_mode": True}
    window |= {"x": x, "pad_type": "custom"}
    average = F.avg_pool1d(torch.from_numpy(x), kernel, stride, pad, True, not exclude)
    assert_close(call("avg_pool", exclude_padding_from_average=exclude, **window), average)
    largest = F.max_pool1d(torch.from_numpy(x), kernel, stride, pad, ceil_mode=True)
    assert_close(call("max_pool", **window), largest)


def test_l2_pool_is_the_root_of_a_sum():
    result = call("l2_pool", x=IMAGE, kernel_sizes=[3, 2], strides=[2, 2], pad_type="valid")
    assert_close(result, F.lp_pool2d(torch.from_numpy(IMAGE), 2, (3, 2), 2))


@pytest.mark.parametrize(
    ("mode", "places"),
    [
        ("UNALIGN_CORNERS", [0, 0.1, 0.5, 0.9, 1]),
        ("STRICT_ALIGN_CORNERS", [0, 0.25, 0.5, 0.75, 1]),
        ("STRICT_ALIGN_CORNERS", [0]),
        ("ALIGN_CORNERS", [0.5]),
        ("DEFAULT", [0, 0.4, 0.8, 1, 1]),
        ("OFFSET_CORNERS", [0.1, 0.3, 0.5, 0.7, 0.9]),
    ],
)
def test_sampling_modes_give_the_places_in_their_definition(mode, places):
    ramp, count = np.float32([[[[0, 1]]]]), len(places)
    resized = call("resize_bilinear", x=ramp, target_size_width=count, sampling_mode=mode)
    assert_close(resized.ravel(), places)
    whole = np.float32([[0, 0, 0, 1]])
    cropped = call("crop_resize", x=ramp, boxes=whole, target_width=count, sampling_mode=mode)
    assert_close(cropped.ravel(), places)


def test_the_two_nearest_neighbor_ops_differ_by_half_a_pixel():
    x = torch.from_numpy(IMAGE)
    resized = call("resize_nearest_neighbor", x=x, target_size_height=10, target_size_width=4)
    assert_close(resized, F.interpolate(x, (10, 4), mode="nearest-exact"))
    scaled = call("upsample_nearest_neighbor", x=x, scale_factor_height=1.5, scale_factor_width=0.7)
    assert_close(scaled, F.interpolate(x, (10, 4), mode="nearest"))


def test_a_fractional_scale_gives_the_size_that_coremltools_declares():
    arguments = {
        "x": floats(1, 10, 10),
        "scale_factor_height": np.float32(0.7),
        "scale_factor_width": np.float32(0.9),
    }
    declared = defined("upsample_bilinear", **arguments).shape
    assert call("upsample_bilinear", **arguments).shape == declared


@pytest.mark.parametrize("sampling", ["bilinear", "nearest"])
@pytest.mark.parametrize(
    ("padding", "torch_padding", "align"),
    [
        ("constant", "zeros", False),
        ("constant", "zeros", True),
        ("border", "border", False),
        ("reflection", "reflection", True),
        ("symmetric", "reflection", False),
    ],
)
def test_resample_and_affine_match_grid_sample(sampling, padding, torch_padding, align):
    matrix = floats(2, 6, seed=3) * 2
    grid = F.affine_grid(torch.from_numpy(matrix).view(2, 2, 3), [2, 4, 5, 8], align)
    expected = F.grid_sample(torch.from_numpy(IMAGE), grid, sampling, torch_padding, align)
    modes = {"sampling_mode": sampling, "padding_mode": padding, "align_corners": align}
    modes |= {"x": IMAGE, "padding_value": 0.0, "coordinates_mode": "normalized_minus_one_to_one"}
    assert_close(call("resample", coordinates=grid, **modes), expected, 1e-4)
    moved = call("affine", transform_matrix=matrix, output_height=5, output_width=8, **modes)
    assert_close(moved, expected, 1e-4)


@pytest.mark.parametrize(
    ("mode", "box"),
    [
        ("CORNERS_HEIGHT_FIRST", [1, 2, 3, 5]),
        ("CORNERS_WIDTH_FIRST", [2, 1, 5, 3]),
        ("CENTER_SIZE_HEIGHT_FIRST", [2, 3.5, 2, 3]),
        ("CENTER_SIZE_WIDTH_FIRST", [3.5, 2, 3, 2]),
    ],
)
def test_crop_resize_in_each_layout(mode, box):
    options = {"x": IMAGE, "target_height": 3, "target_width": 4, "spatial_scale": 0.5}
    options |= {"box_coordinate_mode": mode, "sampling_mode": "ALIGN_CORNERS"}
    boxes, expected = np.float32([box]) * 2, IMAGE[:, :, 1:4, 2:6]
    assert_close(call("crop_resize", 16, roi=boxes.reshape(1, 1, 4, 1, 1), **options), [expected])
    indexed = np.float32([1, *boxes[0]]).reshape(1, 1, 5, 1, 1)
    assert_close(call("crop_resize", 16, roi=indexed, **options), [expected[1:]])
    assert_close(call("crop_resize", 17, boxes=boxes, box_indices=[1], **options), expected[1:])


@pytest.mark.parametrize("direction", ["forward", "reverse"])
def test_gru_with_reset_after_is_torchs(direction):
    torch.manual_seed(0)
    layer, x, h = nn.GRU(3, 4).requires_grad_(False), floats(5, 2, 3), floats(2, 4, seed=1)
    steps = torch.from_numpy(x).flip(0) if direction == "reverse" else torch.from_numpy(x)
    sequence, last = layer(steps, torch.from_numpy(h)[None])
    weights = {
        name: torch.cat([parameter.chunk(3)[gate] for gate in (0, 2, 1)])
        for name, parameter in zip(
            ("weight_ih", "weight_hh", "input_bias", "bias"), layer.parameters(), strict=True
        )
    }
    options = {"direction": direction, "output_sequence": True, "reset_after": True}
    result = call("gru", x=x, initial_h=h, **weights, **options)
    assert_close(result[0], sequence)
    assert_close(result[1], last[0])


def test_a_bidirectional_lstm_is_torchs():
    torch.manual_seed(0)
    layer = nn.LSTM(3, 4, bidirectional=True).requires_grad_(False)
    x, h, c = torch.randn(5, 2, 3), torch.randn(2, 2, 4), torch.randn(2, 2, 4)
    sequence, last = layer(x, (h, c))
    arguments = {"x": x, "initial_h": torch.cat([*h], 1), "initial_c": torch.cat([*c], 1)}
    for suffix, (w_ih, w_hh, b_ih, b_hh) in zip(("", "_back"), layer.all_weights, strict=True):
        for name, tensor in {"weight_ih": w_ih, "weight_hh": w_hh, "bias": b_ih + b_hh}.items():
            arguments[name + suffix] = torch.cat([tensor.chunk(4)[gate] for gate in (0, 1, 3, 2)])
    result = call("lstm", direction="bidirectional", output_sequence=True, **arguments)
    assert_close(result[0], sequence)
    for actual, expected in zip(result[1:], last, strict=True):
        assert_close(actual, torch.cat([*expected], 1))
