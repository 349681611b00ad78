"""Read Python samples as the rows of a table, or as a model's input arrays."""

import io
from collections.abc import Iterator, Mapping
from os.path import isfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from quantlab.support.errors import InputError, first_line
from quantlab.tasks.data.folders import AUDIO_SUFFIXES, IMAGE_SUFFIXES
from quantlab.tasks.data.sample_file import as_array, image_bytes, is_a
from quantlab.tasks.data.source import DataSource

_SOUND = ("array", "sampling_rate")


def records_of(source: DataSource) -> Iterator[tuple[int, Any]]:
    """Each item by its index, as a table would hold it: text, a chat, or cells by column."""
    source.refuse_options("split", "config", "streaming")
    for index, item in zip(range(source.rows or 2**63), source.held.items, strict=False):
        try:
            record = _record(item)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise InputError(f"{source.name}, index {index}: {first_line(error)}.") from error
        yield index, record


def is_inputs(item: Any) -> bool:
    """Whether a sample is arrays to feed as they are, or the path of a file of them."""
    if isinstance(item, str | Path):
        return str(item).lower().endswith(".npz")
    if isinstance(item, tuple) and item:
        item = item[0]  # Its reader then says that the parts need names.
    if not isinstance(item, Mapping):
        return _is_array(item) and not _is_picture(item)
    cells = list(item.values())
    if _is_sound(item) or any(map(_is_picture, cells)):
        return False
    return any(map(_is_array, cells)) and all(_is_array(c) or _is_number(c) for c in cells)


def _record(item: Any) -> Any:
    if hasattr(item, "_asdict"):
        item = item._asdict()
    if _is_sound(item):
        return {"audio": _cell(item)} | {k: _cell(v) for k, v in item.items() if k not in _SOUND}
    if isinstance(item, Mapping):
        return {str(name): _cell(cell) for name, cell in item.items()}
    if medium := _medium(item):
        return {medium: _cell(item)}
    is_chat = isinstance(item, list) and all(isinstance(m, Mapping) for m in item)
    if isinstance(item, list | tuple) and not is_chat:
        return dict(zip(_columns_of(item), map(_cell, item), strict=True))
    if item is not None and not is_chat and not isinstance(item, str):
        raise ValueError(
            f"expected text, an image, a recording or a dictionary, not a {type(item).__name__}"
        )
    return item


def _columns_of(row: list[Any] | tuple[Any, ...]) -> tuple[str, ...]:
    kinds = [_medium(cell) or ("text" if isinstance(cell, str) else "") for cell in row]
    match kinds:
        case ["image", "text" | ""]:
            return "image", "label"
        case ["audio", "text"]:
            return "audio", "text"
        case ["text", ""]:
            return "text", "label"
        case ["text", "text"] | ["text", "text", "text" | ""]:
            return ("sentence1", "sentence2", "label")[: len(row)]
    raise ValueError("cannot tell what its parts are; give a dictionary that names each")


def _medium(cell: Any) -> str | None:
    """A sentence may end in a file's name, so text with a space must also exist."""
    if isinstance(cell, str | Path):
        name = str(cell).lower()
        is_media = name.endswith((*IMAGE_SUFFIXES, *AUDIO_SUFFIXES))
        if is_media and (" " not in name or isinstance(cell, Path) or isfile(cell)):  # noqa: PTH113
            return "image" if name.endswith(IMAGE_SUFFIXES) else "audio"
    return "image" if _is_picture(cell) else "audio" if _is_sound(cell) else None


def _cell(value: Any) -> Any:
    if _is_picture(value):
        image = value if isinstance(value, Image.Image) else Image.fromarray(value)
        return {"bytes": image_bytes(image), "path": None}
    if _is_sound(value):
        return {"bytes": _wave(as_array(value["array"]), value["sampling_rate"]), "path": None}
    if isinstance(value, np.ndarray | np.generic) or is_a(value, "torch", "Tensor"):
        return value.tolist()
    return str(value) if isinstance(value, Path) else value


def _wave(samples: np.ndarray, rate: Any) -> bytes:
    """Channels may come first, as torch has them, or last, as soundfile does."""
    import soundfile

    if samples.ndim not in (1, 2) or not (samples.dtype.kind == "f" or samples.dtype == np.int16):
        raise ValueError("a recording's `array` must be floats or int16, of one or two axes")
    if not _is_number(rate) or rate < 1 or rate != int(rate):
        raise ValueError(f"the `sampling_rate` is {rate!r}; give a whole number, such as 16000")
    scaled = samples.astype(np.float32) / (2**15 if samples.dtype == np.int16 else 1)
    frames = scaled.T if len(scaled) < scaled.shape[-1] else scaled
    soundfile.write(file := io.BytesIO(), frames, int(rate), "FLOAT", format="WAV")
    return file.getvalue()


def _is_sound(value: Any) -> bool:
    return isinstance(value, Mapping) and all(key in value for key in _SOUND)


def _is_picture(value: Any) -> bool:
    """A model's own tensor of an image has four axes."""
    if isinstance(value, np.ndarray):
        return value.dtype == np.uint8 and value.ndim == 3 and value.shape[-1] in (3, 4)
    return isinstance(value, Image.Image)


def _is_array(value: Any) -> bool:
    """Arrays, and the nested lists of numbers that a `datasets.Dataset` gives for them."""
    if isinstance(value, list):
        return bool(value) and (_is_number(value[0]) or _is_array(value[0]))
    is_numeric = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
    return is_numeric or is_a(value, "torch", "Tensor")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number | np.bool_)
