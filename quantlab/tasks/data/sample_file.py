"""Write Python samples as lines of JSON, to hash them and to keep them. Reading runs no code.

A value that JSON lacks is an object with one key, such as `{"$array": "<base64>"}`.
"""

import hashlib
import io
import json
import pickle
import secrets
import sys
from base64 import b64decode, b64encode
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from PIL import Image

SUFFIX = ".samples"

_PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")


def is_a(value: object, library: str, name: str) -> bool:
    """`isinstance`, without importing a library that the caller has not."""
    return isinstance(value, getattr(sys.modules.get(library), name, ()))


def image_bytes(image: Image.Image) -> bytes:
    """A file with the same pixels and orientation."""
    file, exif = io.BytesIO(), image.getexif()
    if image.mode in _PNG_MODES:
        image.save(file, "PNG", compress_level=1, exif=exif)
    else:
        image.save(file, "TIFF", tiffinfo={274: exif.get(274, 1)})
    return file.getvalue()


def to_line(sample: object) -> tuple[bytes, bool]:
    """The sample's line, and whether `from_line` can read it. If not, it serves only as a key."""
    others: list[object] = []
    return json.dumps(_encoded(sample, others)).encode() + b"\n", not others


def from_line(line: bytes) -> Any:
    return json.loads(line, object_hook=_decoded)


def digest_of(sample: object) -> str:
    """Differs whenever the samples do. An object that cannot be pickled equals no other."""
    return hashlib.sha256(to_line(sample)[0]).hexdigest()


def _encoded(value: Any, others: list[object]) -> Any:
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return {"$array" if isinstance(value, np.ndarray) else "$scalar": _array_text(value)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Mapping):
        if all(type(key) is str and not key.startswith("$") for key in value):
            return {key: _encoded(item, others) for key, item in value.items()}
        return {"$dict": [_encoded(list(pair), others) for pair in value.items()]}
    if type(value) in (list, tuple):
        items = [_encoded(item, others) for item in value]
        return items if type(value) is list else {"$tuple": items}
    if isinstance(value, bytes):
        return {"$bytes": b64encode(value).decode()}
    if isinstance(value, Path):
        return {"$path": str(value)}
    if isinstance(value, Image.Image):
        return {"$image": b64encode(image_bytes(value)).decode()}
    if is_a(value, "torch", "Tensor"):
        return {"$tensor": [_array_text(as_array(value)), str(value.dtype).removeprefix("torch.")]}
    others.append(value)
    if (parts := _parts(value)) is not None:
        return {"$other": [type(value).__qualname__, _encoded(parts, others)]}
    try:
        return {"$other": hashlib.sha256(pickle.dumps(value)).hexdigest()}
    except Exception:  # An object's own code may raise anything.
        return {"$other": secrets.token_hex()}


def _parts(value: Any) -> Any:
    """What a plain container holds. Its pickle may fail, or differ between equal ones."""
    if is_dataclass(value) and not isinstance(value, type):
        declared = {field.name: getattr(value, field.name, None) for field in fields(value)}
        return declared | getattr(value, "__dict__", {})
    if isinstance(value, set | frozenset):
        return sorted(map(digest_of, value))
    if isinstance(value, SimpleNamespace):
        return vars(value)
    return list(value) if isinstance(value, tuple) and hasattr(value, "_fields") else None


def as_array(value: Any) -> np.ndarray:
    """NumPy has no bfloat16, and float32 holds it exactly."""
    if not is_a(value, "torch", "Tensor"):
        return np.asarray(value)
    return (value.float() if str(value.dtype) == "torch.bfloat16" else value).numpy(force=True)


def _array_text(array: Any) -> str:
    np.save(file := io.BytesIO(), np.asarray(array, order="C"), allow_pickle=False)
    return b64encode(file.getvalue()).decode()


def _array(text: str) -> np.ndarray:
    return np.load(io.BytesIO(b64decode(text)), allow_pickle=False)


def _tensor(stored: list[str]) -> Any:
    import torch

    return torch.from_numpy(_array(stored[0])).to(getattr(torch, stored[1]))


_READERS: dict[str, Callable[[Any], Any]] = {
    "$array": _array,
    "$scalar": lambda text: _array(text)[()],
    "$dict": dict,
    "$tuple": tuple,
    "$bytes": b64decode,
    "$path": Path,
    "$image": lambda text: Image.open(io.BytesIO(b64decode(text))),
    "$tensor": _tensor,
}


def _decoded(stored: dict[str, Any]) -> Any:
    tag = next(iter(stored), "")
    return _READERS[tag](stored[tag]) if tag.startswith("$") else stored
