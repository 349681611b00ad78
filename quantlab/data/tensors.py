"""Samples from `.npz` files, one sample a file, with an array per input."""

import re
import zipfile
import zlib
from functools import partial
from pathlib import Path

import numpy as np

from quantlab.cache import file_digest
from quantlab.data.samples import Dataset, Sample
from quantlab.data.source import DataSource
from quantlab.errors import InputError, first_line


def npz_files(source: DataSource) -> list[Path]:
    """The `.npz` files that a source holds, with `2.npz` before `10.npz`."""
    if source.kind not in ("file", "folder"):
        return []
    files = source.path.iterdir() if source.kind == "folder" else [source.path]
    # macOS leaves a hidden `._` twin of each file on other file systems.
    found = (f for f in files if f.suffix.lower() == ".npz" and not f.name.startswith("."))
    return sorted(found, key=lambda f: re.sub(r"\d+", lambda n: n[0].zfill(20), f.name) + f.name)


def read_tensors(source: DataSource) -> Dataset:
    files = npz_files(source)
    if not files:
        raise InputError(f"the data {source.data} is not a folder of .npz files, one per sample.")
    source.refuse_options("split", "config", "column", "streaming", "rows")
    try:
        samples = [Sample(file.name, file_digest(file), partial(_load, file)) for file in files]
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}.") from error
    return Dataset(source.path.resolve().name, samples)


def _load(file: Path) -> dict[str, np.ndarray]:
    try:
        with file.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as archive:
            return {name: np.asarray(archive[name]) for name in archive.files}
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"the file is not an archive of numeric arrays ({first_line(error)}); write it with "
            "numpy.savez(file, input_name=array)."
        ) from error
