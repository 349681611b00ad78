"""Samples that were given in Python, and the copy of them that a run keeps."""

import hashlib
import json
import shutil
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

from quantlab.mil.provenance import check_version
from quantlab.support.errors import InputError, first_line
from quantlab.support.files import staged
from quantlab.tasks.data.sample_file import SUFFIX, from_line, is_a, to_line

MOST_KEPT = 100 * 10**6
"""A run keeps no copy of more bytes than this."""

_VERSION = 1


@dataclass(frozen=True)
class Held:
    """`items` are the user's own objects, and paths in them start from `root`. `classes` has the
    names of the classes in each column of class numbers."""

    items: Sequence[Any]
    classes: Mapping[str, list[str]]
    root: Path


class InMemory(str):
    """Stands in a recipe for samples. Its text is the name of their copy, made from their content,
    so whatever stores, hashes or compares recipes needs to know nothing of it."""

    held: Held
    _copy: IO[bytes] | None

    def __new__(cls, held: Held) -> Self:
        digest, is_whole = hashlib.sha256(json.dumps(held.classes).encode()), True
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        header = {"version": _VERSION, "count": len(held.items), "classes": held.classes}
        copy.write(json.dumps(header | {"root": str(held.root)}).encode() + b"\n")
        for index, item in enumerate(held.items):
            try:
                line, is_readable = to_line(item)
            except (OSError, ValueError, TypeError, RuntimeError) as error:
                raise InputError(
                    f"the data's item at index {index} cannot be read ({first_line(error)}); "
                    "correct or remove it."
                ) from error
            digest.update(line)
            if is_whole := is_whole and is_readable and copy.tell() + len(line) <= MOST_KEPT:
                copy.write(line)
        self = super().__new__(cls, f"in-memory-{digest.hexdigest()[:12]}{SUFFIX}")
        self.held, self._copy = held, copy if is_whole else None
        weakref.finalize(held, copy.close)
        return self

    def __deepcopy__(self, _: object) -> Self:
        return self

    def keep_in(self, folder: Path) -> None:
        """Write the copy, if there is one, where a recipe in `folder` finds it."""
        if self._copy is not None:
            self._copy.seek(0)
            with staged(folder / self) as draft, draft.open("wb") as file:
                shutil.copyfileobj(self._copy, file)


def is_table_object(data: object) -> bool:
    return is_a(data, "datasets", "Dataset") or is_a(data, "pandas", "DataFrame")


def in_memory(data: Any, where: str) -> InMemory:
    """`where` names the key or the argument, for messages."""
    classes: dict[str, list[str]] = {}
    if is_a(data, "datasets", "Dataset"):
        items, classes = _rows_of(data), class_names(data.features)
    elif is_a(data, "pandas", "DataFrame"):
        items = data.astype(object).where(data.notna(), None).to_dict("records")
    elif is_a(data, "pandas", "Series"):
        items = data.astype(object).where(data.notna(), None).tolist()
    elif isinstance(data, Sequence) and not isinstance(data, str | bytes):
        items = list(data)
    elif is_a(data, "datasets", "DatasetDict"):
        raise InputError(f"{where} has the splits {list(data)}; give one of them.")
    else:
        remedy = "give a path, a name, a list of samples or a `datasets.Dataset`"
        if is_a(data, "datasets", "IterableDataset"):
            remedy = "give the rows to use, as in list(data.take(1000))"
        raise InputError(f"{where} is of the type {type(data).__name__}; {remedy}.")
    if not len(items):
        raise InputError(f"{where} is empty; give at least one sample.")
    return InMemory(Held(items, classes, Path.cwd()))


def read_copy(path: Path) -> Held:
    try:
        with path.open("rb") as file:
            header = json.loads(file.readline())
            check_version(header["version"], _VERSION, str(path))
            items = [from_line(line) for line in file]
        if len(items) != header["count"]:
            raise ValueError(f"it has {len(items)} of its {header['count']} samples")
        return Held(items, dict(header["classes"]), Path(header["root"]))
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError, EOFError) as error:
        raise InputError(
            f"{path} is damaged ({first_line(error)}); give the samples again, in Python."
        ) from error


def class_names(features: Mapping[str, Any] | None) -> dict[str, list[str]]:
    return {name: own.names for name, own in (features or {}).items() if hasattr(own, "int2str")}


def undecoded(features: Mapping[str, Any]) -> dict[str, Any]:
    """Return a type for each audio or image column that passes on its paths and bytes."""
    import datasets

    class Audio(datasets.Audio):
        def encode_example(self, value: Any) -> Any:
            """The base class imports torchcodec here, even for a cell that is already encoded."""
            if not isinstance(value, Mapping):
                value = {"bytes" if isinstance(value, bytes) else "path": value}
            return {"bytes": value.get("bytes"), "path": value.get("path")}

    return {
        column: (Audio if isinstance(kind, datasets.Audio) else datasets.Image)(decode=False)
        for column, kind in features.items()
        if isinstance(kind, datasets.Audio | datasets.Image)
    }


def _rows_of(dataset: Any) -> Any:
    """Rows of plain values, still on disk if they were. The user's own transform stays."""
    if dataset.format["type"] == "custom":
        return dataset
    shown = None if dataset.format["output_all_columns"] else dataset.format["columns"]
    dataset = dataset.with_format(None).select_columns(shown or dataset.column_names)
    for column, feature in undecoded(dataset.features).items():
        dataset = dataset.cast_column(column, feature)
    return dataset
