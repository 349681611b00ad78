"""Every mode of the resampling and recurrent ops, against loops that follow their definitions."""

import math
from itertools import product

import numpy as np
import pytest
from op_calls import assert_close, call, floats, ints

from quantlab.support.errors import QuantlabWarning

IMAGE = floats(2, 3, 5, 7)
MARGIN = 24
NUMPY_PADDING = {"border": "edge", "reflection": "reflect", "symmetric": "symmetric"}
BOX_SAMPLING = [
    "DEFAULT",
    *(f"{m}_CORNERS" for m in ("STRICT_ALIGN", "ALIGN", "OFFSET", "UNALIGN")),
]
ACTIVATIONS = {
    "hard_sigmoid": lambda x: np.clip(x / 5 + 0.5, 0, 1),
    "linear": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "scaled_tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
}
SEQUENCE = floats(4, 2, 3)


def padded(image, mode, value=0.0):
    margins = [(0, 0), (MARGIN, MARGIN), (MARGIN, MARGIN)]
    if mode == "constant":
        return np.pad(image, margins, constant_values=value)
    return np.pad(image, margins, NUMPY_PADDING[mode])


def bilinear(canvas, row, column):
    """Each pixel counts by a tent function of its distance from the point."""
    rows, columns = (
        np.maximum(0, 1 - np.abs(np.arange(size) - MARGIN - place))
        for size, place in zip(canvas.shape[1:], (row, column), strict=True)
    )
    return np.einsum("chw,h,w->c", canvas, rows, columns)


def nearest(canvas, row, column):
    return canvas[:, MARGIN + math.floor(row + 0.5), MARGIN + math.floor(column + 0.5)]


@pytest.mark.parametrize("padding", ["constant", *NUMPY_PADDING])
@pytest.mark.parametrize("read", [bilinear, nearest])
def test_resample(read, padding):
    spans = {"normalized_minus_one_to_one": (-1, 1), "normalized_zero_to_one": (0, 1)}
    fractional = floats(2, 3, 4, 2, seed=1).clip(-2, 2)
    for mode, align, points in product(
        [*spans, "unnormalized"], [False, True], [fractional, ints(fractional.round())]
    ):
        points = points if mode in spans else points * 6
        expected = np.zeros((2, 3, 3, 4))
        for image, h, w in np.ndindex(2, 3, 4):
            place = points[image, h, w, ::-1].astype(float)
            if mode in spans:
                low, high = spans[mode]
                edge = 0 if align else 0.5
                place = (place - low) / (high - low) * (np.array([4, 6]) + 2 * edge) - edge
            expected[image, :, h, w] = read(padded(IMAGE[image], padding, 2.5), *place)
        options = {"sampling_mode": read.__name__, "padding_mode": padding, "padding_value": 2.5}
        options |= {"coordinates_mode": mode, "align_corners": align}
        assert_close(call("resample", x=IMAGE, coordinates=points, **options), expected, 1e-4)


def grid(start, end, count, mode):
    """The points that sample `start` to `end`, taken as an image of that many pixels."""
    size = abs(end - start) + 1
    cell = max(1, size - 1) / count
    first, last = {
        "STRICT_ALIGN_CORNERS": (0, size - 1),
        "ALIGN_CORNERS": (0, size - 1) if count > 1 else ((size - 1) / 2,) * 2,
        "DEFAULT": (0, size - size / count),
        "OFFSET_CORNERS": (cell / 2, cell * (count - 0.5)),
        "UNALIGN_CORNERS": (size / count / 2 - 0.5, size - size / count / 2 - 0.5),
    }[mode]
    return start + np.sign(end - start) * np.linspace(first, last, count).clip(0, size - 1)


def cropped(image, box, target, mode, outside):
    """`outside` is the value beyond the image, or None for the image's reflection."""
    rows, columns = (grid(box[axis], box[axis + 2], target[axis], mode) for axis in (0, 1))
    canvas, crop = padded(image, "reflection"), np.zeros((3, *target))
    for (h, row), (w, column) in product(enumerate(rows), enumerate(columns)):
        is_read = outside is None or (0 <= row <= 4 and 0 <= column <= 6)
        crop[:, h, w] = bilinear(canvas, row, column) if is_read else outside
    return crop


@pytest.mark.filterwarnings("ignore:a crop_resize op samples outside")
@pytest.mark.parametrize("mode", BOX_SAMPLING)
def test_crop_resize(mode):
    corners = np.array([[0.5, 1.25, 3.5, 6], [3.75, 5, 1, 0.5], [2, 2, 2, 2.5], [-1.3, 3, 2, 8.1]])
    images = [1, 0, 0, 1]
    for target, normalized, centred, swapped in product([(1, 4), (3, 2)], *[[False, True]] * 3):
        first, last = np.split(2 * corners / ([4, 6, 4, 6] if normalized else 1), 2, 1)
        halves = [(first + last) / 2, last - first] if centred else [first, last]
        boxes = np.hstack([half[:, ::-1] if swapped else half for half in halves], dtype="f4")
        layout = (
            f"{'CENTER_SIZE' if centred else 'CORNERS'}_{'WIDTH' if swapped else 'HEIGHT'}_FIRST"
        )
        options = {"x": IMAGE, "target_height": target[0], "target_width": target[1]}
        options |= {"normalized_coordinates": normalized, "spatial_scale": 0.5, "pad_value": 9.0}
        options |= {"box_coordinate_mode": layout, "sampling_mode": mode}
        every = np.array([[cropped(x, box, target, mode, 9) for x in IMAGE] for box in corners])
        chosen = every[range(4), images]
        indexed = np.column_stack([np.float32(images), boxes]).reshape(4, 1, 5, 1, 1)
        assert_close(call("crop_resize", 16, roi=boxes.reshape(4, 1, 4, 1, 1), **options), every)
        assert_close(call("crop_resize", 16, roi=indexed, **options), chosen[:, None])
        assert_close(call("crop_resize", 17, boxes=boxes, box_indices=images, **options), chosen)
        assert_close(call("crop_resize", 17, boxes=boxes[:2], **options), every[[0, 1], [0, 1]])


@pytest.mark.parametrize("os", [15, 16, 17])
def test_an_unaligned_crop_with_no_pad_value_reflects_the_image_and_warns(os):
    box = np.float32([[7, 2, 3, 9]])
    given = {"boxes": box} if os >= 17 else {"roi": box.reshape(1, 1, 4, 1, 1)}
    options = {"target_height": 3, "target_width": 3, "sampling_mode": "UNALIGN_CORNERS"}
    with pytest.warns(QuantlabWarning, match="samples outside its image"):
        crop = call("crop_resize", os, x=IMAGE[:1], **given, **options)
    assert_close(crop.squeeze(), cropped(IMAGE[0], box[0], (3, 3), "UNALIGN_CORNERS", None))


def layer(gates, seed=0):
    """The weights of a recurrent layer of 5 units."""
    shapes = {"weight_ih": (5 * gates, 3), "weight_hh": (5 * gates, 5), "bias": (5 * gates,)}
    return {name: floats(*shape, seed=seed + len(shape)) / 4 for name, shape in shapes.items()}


def unrolled(step, state, direction, whole):
    """The outputs in the order of their computation, then the last state."""
    outputs = []
    for x in SEQUENCE[::-1] if direction == "reverse" else SEQUENCE:
        state = step(x, *state)
        outputs.append(state[0])
    return [np.array(outputs if whole else outputs[-1:]), *state]


def assert_all_close(actual, expected):
    for result, value in zip(actual, expected, strict=True):
        assert_close(result, value, 1e-4)


@pytest.mark.parametrize("direction", ["forward", "reverse"])
def test_rnn(direction):
    weights, h = layer(1), floats(2, 5, seed=7)
    W, R, b = weights.values()
    functions = ACTIVATIONS | {"sigmoid_hard": ACTIVATIONS["hard_sigmoid"]}
    for (name, f), whole in product(functions.items(), [False, True]):
        expected = unrolled(lambda x, h, f=f: [f(x @ W.T + h @ R.T + b)], [h], direction, whole)
        options = {"direction": direction, "output_sequence": whole, "activation": name.upper()}
        assert_all_close(call("rnn", x=SEQUENCE, initial_h=h, **weights, **options), expected)


@pytest.mark.parametrize("direction", ["forward", "reverse"])
def test_gru_resets_its_state_before_the_product(direction):
    weights, h = layer(3), floats(2, 5, seed=7)
    W, R, b = (np.split(value, 3) for value in weights.values())
    for gate, output, whole in product(ACTIVATIONS, ACTIVATIONS, [False, True]):

        def step(x, h, f=ACTIVATIONS[gate], g=ACTIVATIONS[output]):
            reset, update = (f(x @ W[i].T + h @ R[i].T + b[i]) for i in (0, 2))
            return [update * h + (1 - update) * g(x @ W[1].T + (reset * h) @ R[1].T + b[1])]

        options = {"direction": direction, "output_sequence": whole}
        options |= {"recurrent_activation": gate, "activation": output}
        result = call("gru", x=SEQUENCE, initial_h=h, **weights, **options)
        assert_all_close(result, unrolled(step, [h], direction, whole))


def lstm_step(weights, names, clip):
    gate, cell, output = (ACTIVATIONS[name] for name in names)
    W, R, b, p = weights.values()

    def step(x, h, c):
        i, f, o, z = np.split(x @ W.T + h @ R.T + b, 4, 1)
        c = np.clip(gate(f + p[5:10] * c) * c + gate(i + p[:5] * c) * cell(z), -clip, clip)
        return [gate(o + p[10:] * c) * output(c), c]

    return step


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
def test_lstm(direction):
    ahead, back = (layer(4, seed) | {"peephole": floats(15, seed=seed) / 4} for seed in (0, 10))
    state = floats(2, 2, 10, seed=7)
    # Each activation takes each of the three places once.
    trios = zip(*(np.roll(list(ACTIVATIONS), shift) for shift in (0, 1, 3)), strict=True)
    for names, clip, whole in product(trios, [0.3, math.inf], [False, True]):
        options = dict(
            zip(("recurrent_activation", "cell_activation", "activation"), names, strict=True)
        )
        options |= {"direction": direction, "output_sequence": whole, **ahead}
        options |= {"clip": clip} if clip < math.inf else {}
        h, c = state[..., :5]
        expected = unrolled(lstm_step(ahead, names, clip), [h, c], direction, whole)
        if direction == "bidirectional":
            y, *last = unrolled(lstm_step(back, names, clip), state[..., 5:], "reverse", whole)
            pairs = zip(expected, [y[::-1], *last], strict=True)
            expected, (h, c) = [np.concatenate(pair, -1) for pair in pairs], state
            options |= {f"{name}_back": value for name, value in back.items()}
        assert_all_close(call("lstm", x=SEQUENCE, initial_h=h, initial_c=c, **options), expected)


SAMPLING = {"sampling_mode": "bilinear", "padding_mode": "border", "padding_value": 0.0}
SAMPLING |= {"coordinates_mode": "normalized_minus_one_to_one", "align_corners": True}
BOX = floats(1, 4)


@pytest.mark.parametrize(
    ("op", "arguments", "message"),
    [
        ("resample", {"coordinates": floats(1, 2, 2, 2), **SAMPLING}, "coordinates, but got"),
        ("resample", {"coordinates": floats(2, 2, 2, 3), **SAMPLING}, "coordinates, but got"),
        (
            "affine",
            {"transform_matrix": floats(1, 6), "output_height": 0, "output_width": 2, **SAMPLING},
            "output size must be positive",
        ),
        ("crop_resize", {"boxes": BOX, "target_width": 0}, "target size must be positive"),
        ("crop_resize", {"boxes": BOX, "box_indices": [0, 1]}, "2 box_indices for 1 boxes"),
        ("crop_resize", {"roi": floats(1, 1, 3, 1, 1)}, "4 or 5 numbers"),
        ("rnn", {"x": SEQUENCE[:0], "initial_h": floats(2, 5), **layer(1)}, "a step or more"),
        ("gru", {"x": SEQUENCE, "initial_h": floats(1, 5), **layer(3)}, "states of"),
    ],
)
def test_shapes_that_the_definition_forbids(op, arguments, message):
    with pytest.raises(ValueError, match=message):
        call(op, **{"x": IMAGE} | arguments)
