"""Read samples from `.npz` files or from memory. Each has an array for each input."""

from collections.abc import Collection, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from quantlab.support.cache import file_digest
from quantlab.support.errors import InputError, first_line
from quantlab.tasks.data.folders import in_order, is_hidden
from quantlab.tasks.data.records import is_inputs
from quantlab.tasks.data.sample_file import as_array
from quantlab.tasks.data.samples import Dataset, Sample, array_digest
from quantlab.tasks.data.source import DataSource


def npz_files(source: DataSource) -> list[Path]:
    """The `.npz` files that a source holds, or else that its subfolders hold."""
    if source.kind != "folder":
        return _in_order([source.path] if source.kind == "file" else [])
    return _in_order(source.path.iterdir()) or _in_subfolders(source.path)


def read_tensors(
    source: DataSource, subfolders: Collection[str] = (), inputs: Collection[str] = ()
) -> Dataset:
    """The samples that a source holds itself and in `subfolders`, named by their relative paths.

    In memory, an array with no name is for the only one of `inputs`.
    """
    if source.kind == "memory":
        source.refuse_options("split", "config", "column", "columns", "streaming")
        indices = range(len(source.held.items))[: source.rows]
        return Dataset(source.name, [_held_sample(source, index, inputs) for index in indices])
    files = npz_files(source)
    if not files:
        raise InputError(f"the data {source.data} is not a folder of .npz files, one per sample.")
    source.refuse_options("split", "config", "column", "columns", "streaming", "rows")
    root = source.path if source.kind == "folder" else source.path.parent
    if files[0].parent != root and not subfolders:
        raise InputError(
            f"the data {source.data} has .npz files only in subfolders, which suits a package "
            f"with several functions; give one of them, such as {files[0].parent}."
        )
    if source.kind == "folder" and files[0].parent == root:
        files += [file for file in _in_subfolders(root) if file.parent.name in subfolders]
    try:
        names = {file: file.relative_to(root).as_posix() for file in files}
        samples = [Sample(names[f], file_digest(f), partial(load_arrays, f)) for f in files]
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}.") from error
    return Dataset(source.path.resolve().name, samples)


def _held_sample(source: DataSource, index: int, inputs: Collection[str]) -> Sample:
    def load() -> dict[str, np.ndarray]:
        return _arrays(source.held.items[index], source.held.root, inputs)

    try:
        return Sample(f"index {index}", array_digest(load()), load)
    except (ValueError, TypeError) as error:
        raise InputError(f"{source.name}, index {index}: {first_line(error)}.") from error


def _arrays(item: Any, root: Path, inputs: Collection[str]) -> dict[str, np.ndarray]:
    """Copies, so that nothing done to them reaches the user's own."""
    if isinstance(item, str | Path) and is_inputs(item):
        return load_arrays(root / item)
    if not isinstance(item, Mapping):
        if len(inputs) != 1 or isinstance(item, tuple):
            raise ValueError(f"give a dictionary with an array for each input, {list(inputs)}")
        item = dict.fromkeys(inputs, item)
    arrays = {str(name): as_array(value).copy() for name, value in item.items()}
    if odd := [name for name, array in arrays.items() if array.dtype.kind not in "biuf"]:
        raise ValueError(f"'{odd[0]}' is not an array of numbers; correct or remove it")
    return arrays


def _in_subfolders(folder: Path) -> list[Path]:
    return _in_order(file for file in folder.glob("*/*") if not file.parent.name.startswith("."))


def _in_order(files: Iterable[Path]) -> list[Path]:
    return in_order(f for f in files if f.suffix.lower() == ".npz" and not is_hidden(f.name))


def load_arrays(file: Path) -> dict[str, np.ndarray]:
    try:
        with file.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as archive:
            return {name: np.asarray(archive[name]) for name in archive.files}
    except Exception as error:  # zipfile, zlib and NumPy's header parser each raise their own.
        raise InputError(
            f"the file is not an archive of numeric arrays ({first_line(error)}); write it with "
            "numpy.savez(file, input_name=array)."
        ) from error
