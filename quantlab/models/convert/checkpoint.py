"""Read the headers of safetensors files, without torch."""

import json
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from quantlab.mil.blobs import refuse_lfs_pointer
from quantlab.support.errors import InputError, first_line

_LENGTH_BYTES = 8


@dataclass(frozen=True)
class StoredTensor:
    """`dtype` is safetensors' name, such as `BF16`, and `span` the tensor's bytes in its file."""

    file: Path
    dtype: str
    shape: tuple[int, ...]
    span: slice


def read_header(file: Path) -> dict[str, StoredTensor]:
    with file.open("rb") as stream:
        refuse_lfs_pointer(file, stream.read(64))
        try:
            safe_open(file, "numpy")  # This checks the header against the file.
        except SafetensorError as error:
            raise InputError(
                f"transformers cannot load {file}, which is damaged or cut off "
                f"({first_line(error)}); copy or download it again."
            ) from error
        stream.seek(0)
        length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
        entries = json.loads(stream.read(length))
    entries.pop("__metadata__", None)
    return {
        name: StoredTensor(
            file,
            entry["dtype"],
            tuple(entry["shape"]),
            slice(*(_LENGTH_BYTES + length + offset for offset in entry["data_offsets"])),
        )
        for name, entry in entries.items()
    }


def stored_shapes(folder: Path) -> dict[str, tuple[int, ...]]:
    """The name and shape of each tensor of a model, in all its shards."""
    headers = map(read_header, sorted(folder.glob("model*.safetensors")))
    return {name: tensor.shape for header in headers for name, tensor in header.items()}
