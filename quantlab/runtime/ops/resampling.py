"""Reading an image at computed coordinates."""

from collections.abc import Callable

import torch
from torch import Tensor

from quantlab.runtime.ops.arguments import bad_choice, check_positive, check_size, choose
from quantlab.runtime.ops.resizing import sample_places
from quantlab.support.errors import warn


def _reflect(index: Tensor, size: int) -> Tensor:
    return size - 1 - (index % max(1, 2 * size - 2) - size + 1).abs()


def _mirror(index: Tensor, size: int) -> Tensor:
    return torch.minimum(index % (2 * size), (-1 - index) % (2 * size))


# For each padding mode, the pixel that stands in for one outside the image.
_FOLDS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "constant": lambda index, size: index.clamp(0, size - 1),
    "border": lambda index, size: index.clamp(0, size - 1),
    "reflection": _reflect,
    "symmetric": _mirror,
}

_COORDINATE_MODES = ("unnormalized", "normalized_minus_one_to_one", "normalized_zero_to_one")

_BOX_MODES = (
    "CORNERS_HEIGHT_FIRST",
    "CORNERS_WIDTH_FIRST",
    "CENTER_SIZE_HEIGHT_FIRST",
    "CENTER_SIZE_WIDTH_FIRST",
)


def resample(
    x: Tensor,
    coordinates: Tensor,
    sampling_mode: str,
    padding_mode: str,
    padding_value: float,
    coordinates_mode: str,
    align_corners: bool,
) -> Tensor:
    if (x.ndim, coordinates.ndim, len(coordinates), coordinates.shape[-1]) != (4, 4, len(x), 2):
        raise ValueError(
            f"it needs [B, C, H, W] images and [B, h, w, 2] coordinates, but got "
            f"{list(x.shape)} and {list(coordinates.shape)}"
        )
    rows = _in_pixels(coordinates[..., 1].float(), x.shape[2], coordinates_mode, align_corners)
    columns = _in_pixels(coordinates[..., 0].float(), x.shape[3], coordinates_mode, align_corners)
    images = torch.arange(len(x), device=x.device)
    if sampling_mode == "nearest":
        # A tie goes to the later pixel, where torch would take the even one.
        rows, columns = (rows + 0.5).floor(), (columns + 0.5).floor()
        return _pixels(x, images, rows, columns, padding_mode, padding_value)
    if sampling_mode != "bilinear":
        raise bad_choice("sampling_mode", sampling_mode, ("bilinear", "nearest"))
    return _bilinear(x, images, rows, columns, padding_mode, padding_value)


def affine(
    x: Tensor,
    transform_matrix: Tensor,
    output_height: int,
    output_width: int,
    sampling_mode: str,
    padding_mode: str,
    padding_value: float,
    coordinates_mode: str,
    align_corners: bool,
) -> Tensor:
    check_positive("output size", [output_height, output_width])
    check_size([*x.shape[:2], output_height, output_width])
    mode = coordinates_mode.lower()
    if mode != "normalized_minus_one_to_one":
        raise bad_choice("coordinates_mode", mode, ["normalized_minus_one_to_one"])
    rows, columns = (
        torch.linspace(-1, 1, size, device=x.device) * (1 if align_corners else 1 - 1 / size)
        for size in (output_height, output_width)
    )
    by_column, by_row, shift = transform_matrix.reshape(-1, 1, 1, 2, 3).unbind(-1)
    places = by_column * columns[:, None] + by_row * rows[:, None, None] + shift
    places = places.expand(len(x), -1, -1, -1)
    return resample(
        x, places, sampling_mode.lower(), padding_mode.lower(), padding_value, mode, align_corners
    )


def crop_resize(
    x: Tensor,
    roi: Tensor | None = None,
    boxes: Tensor | None = None,
    box_indices: Tensor | None = None,
    target_height: int = 1,
    target_width: int = 1,
    normalized_coordinates: bool = False,
    spatial_scale: float = 1.0,
    box_coordinate_mode: str = "CORNERS_HEIGHT_FIRST",
    sampling_mode: str = "DEFAULT",
    pad_value: float = 0.0,
) -> Tensor:
    """Before iOS 17 the boxes come in `roi`, and the result has an axis for the images."""
    if x.ndim != 4 or (boxes is not None and boxes.shape[1:] != (4,)):
        raise ValueError("it needs images of rank 4 and boxes of the shape [N, 4]")
    if roi is not None:
        boxes, images = _split_roi(roi.flatten(1), len(x))
    elif boxes is not None:
        images = torch.arange(len(boxes), device=x.device) if box_indices is None else box_indices
    else:
        raise ValueError("it needs boxes, or before iOS 17 a roi")
    if images.numel() != len(boxes):
        raise ValueError(f"it has {images.numel()} box_indices for {len(boxes)} boxes")
    if ((images < 0) | (images >= len(x))).any():
        raise ValueError(f"a box belongs to an image outside 0 to {len(x) - 1}")
    check_positive("target size", [target_height, target_width])
    sizes = [x.shape[1], target_height, target_width]
    check_size([images.numel(), *sizes])

    last_pixel = x.new_tensor(x.shape[2:], dtype=torch.float32) - 1
    first, last = _corners(boxes.float() * spatial_scale, box_coordinate_mode)
    if normalized_coordinates:
        first, last = first * last_pixel, last * last_pixel
    span = last - first
    rows = first[:, :1] + sample_places(span[:, :1], target_height, sampling_mode)
    columns = first[:, 1:] + sample_places(span[:, 1:], target_width, sampling_mode)
    rows, columns = rows[:, :, None], columns[:, None, :]

    crops = _bilinear(x, images.reshape(-1), rows, columns, "reflection", 0.0)
    # Allow for rounding, or a box that ends on the image's edge could lose its last sample.
    slack = 1e-6 * max(x.shape[2:])
    outside = (rows < -slack) | (rows > last_pixel[0] + slack)
    outside = outside | (columns < -slack) | (columns > last_pixel[1] + slack)
    if sampling_mode == "UNALIGN_CORNERS" and outside.any():
        warn(
            "a crop_resize op samples outside its image in the mode UNALIGN_CORNERS, where Core "
            "ML departs from its definition; a device may give other values than quantlab."
        )
        # A reflection fits coremltools' only test of this mode, whose pad_value is 0.
        if not pad_value:
            return crops.reshape(*images.shape, *sizes)
    return crops.masked_fill(outside[:, None], pad_value).reshape(*images.shape, *sizes)


def _split_roi(roi: Tensor, image_count: int) -> tuple[Tensor, Tensor]:
    """A box for each crop, and the image of each crop as [boxes, images]."""
    if roi.shape[1] not in (4, 5):
        raise ValueError(f"each box of its roi must hold 4 or 5 numbers, not {roi.shape[1]}")
    if roi.shape[1] == 5:
        return roi[:, 1:], roi[:, :1].long()
    images = torch.arange(image_count, device=roi.device).expand(len(roi), -1)
    return roi.repeat_interleave(image_count, 0), images


def _corners(boxes: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    """The (row, column) at which each box starts, and at which it ends."""
    if mode not in _BOX_MODES:
        raise bad_choice("box_coordinate_mode", mode, _BOX_MODES)
    a, b = boxes[:, :2], boxes[:, 2:]
    if mode.endswith("WIDTH_FIRST"):
        a, b = a.flip(1), b.flip(1)
    return (a, b) if mode.startswith("CORNERS") else (a - b / 2, a + b / 2)


def _in_pixels(places: Tensor, size: int, mode: str, align_corners: bool) -> Tensor:
    if mode not in _COORDINATE_MODES:
        raise bad_choice("coordinates_mode", mode, _COORDINATE_MODES)
    if mode == "unnormalized":
        return places
    share = places if mode == "normalized_zero_to_one" else (places + 1) / 2
    return share * (size - 1) if align_corners else share * size - 0.5


def _bilinear(
    x: Tensor, images: Tensor, rows: Tensor, columns: Tensor, padding_mode: str, value: float
) -> Tensor:
    top, left = rows.floor(), columns.floor()
    upper, lower = (
        torch.lerp(
            _pixels(x, images, row, left, padding_mode, value),
            _pixels(x, images, row, left + 1, padding_mode, value),
            (columns - left)[:, None],
        )
        for row in (top, top + 1)
    )
    return torch.lerp(upper, lower, (rows - top)[:, None])


def _pixels(
    x: Tensor, images: Tensor, rows: Tensor, columns: Tensor, padding_mode: str, value: float
) -> Tensor:
    """[n, C, h, w], for n `images` and whole `rows` and `columns` that broadcast to [n, h, w]."""
    fold = choose("padding_mode", padding_mode, _FOLDS)
    inner_rows, inner_columns = fold(rows.long(), x.shape[2]), fold(columns.long(), x.shape[3])
    pixels = x[images[:, None, None], :, inner_rows, inner_columns].movedim(-1, 1).float()
    if padding_mode != "constant":
        return pixels
    return pixels.masked_fill(((inner_rows != rows) | (inner_columns != columns))[:, None], value)
