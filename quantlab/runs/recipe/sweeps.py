"""Expand a sweep into one checked recipe for each combination of its values."""

import copy
import itertools
import math
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel

from quantlab.fitting.chain.steps import OwnMethods
from quantlab.runs.recipe import RecipeFile, check, open_recipe, to_yaml
from quantlab.runs.recipe.document import Document, Key, fault, is_within, parse_key, show, value_at
from quantlab.runs.recipe.schema import Recipe
from quantlab.support.errors import InputError

MAX_CELLS = 1000

_STORAGE: Key = ("search", "storage")
_HARNESS: Key = ("evaluate", "harness")
"""A list there is short for its `tasks`."""

_ONE_STORAGE = "a sweep's studies share one `search.storage`, so it cannot be swept."


@dataclass(frozen=True)
class Cell:
    """`values` are those of the swept keys, by dotted key, spelt as a resolved recipe has them."""

    file: RecipeFile
    values: Mapping[str, Any]


@dataclass(frozen=True)
class Sweep:
    """A recipe with no `values` is a plain one, and has one cell."""

    cells: Sequence[Cell]
    values: Mapping[str, Sequence[Any]]

    @property
    def source(self) -> Path:
        return self.cells[0].file.document.path

    def dump(self) -> str:
        """A recipe for the same sweep, with overrides applied and paths made absolute."""
        data = _given(self.cells[0].file.recipe)
        for key in map(parse_key, self.values):
            if isinstance(section := value_at(data, key[:-1]), dict):
                section.pop(key[-1], None)
        kept = {key: value for key, value in data.items() if value != {}}
        return to_yaml(kept | {"sweep": copy.deepcopy(self.values)})


@dataclass(frozen=True)
class _Axis:
    """`written` is where the list stands in the document, or None if an override gave it."""

    values: Sequence[Any]
    written: Key | None
    is_pinned: bool = False


def load_sweep(
    name: str | Path | Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
    methods: OwnMethods | None = None,
) -> Sweep:
    """Read a recipe that may be a sweep. An override of a swept key pins it."""
    document, settings = open_recipe(name), {}
    for dotted, value in (overrides or {}).items():
        if dotted.partition(".")[0] == "sweep":
            document.override(tuple(dotted.split(".", 1)), value)
        else:
            settings[parse_key(dotted)] = value
    axes = _find_axes(document, settings)
    count = math.prod(len(axis.values) for axis in axes.values())
    if count > MAX_CELLS:
        raise InputError(
            f"{document.path} sweeps {count:,} combinations, and the limit is {MAX_CELLS:,}; list "
            "fewer values, or split the sweep."
        )
    swept = [] if all(axis.is_pinned for axis in axes.values()) else list(axes)
    cells = []
    values: dict[Key, dict[int, Any]] = {key: {} for key in swept}
    for indices in itertools.product(*(range(len(axis.values)) for axis in axes.values())):
        chosen = dict(zip(axes, indices, strict=True))
        file = check(_document_of(document, axes, chosen, settings), methods)
        given = _given(file.recipe)
        cells.append(Cell(file, {show(key): value_at(given, key) for key in swept}))
        for key in swept:
            values[key].setdefault(chosen[key], value_at(given, key))
    for key, by_index in values.items():
        listed = list(by_index.values())
        if again := [index for index, value in by_index.items() if value in listed[:index]]:
            raise fault(
                _origin(document, key, axes[key]),
                f"value {again[0] + 1} gives the same recipe as an earlier one; keep one of them.",
            )
    if len({value_at(cell.file.document.data, _STORAGE) for cell in cells} - {None}) > 1:
        raise fault(cells[-1].file.document.origin(_STORAGE), _ONE_STORAGE)
    return Sweep(cells, {show(key): list(by_index.values()) for key, by_index in values.items()})


def _find_axes(document: Document, settings: Mapping[Key, Any]) -> dict[Key, _Axis]:
    """Find the swept keys, and remove `sweep` from the document."""
    section = document.data.pop("sweep", None)
    axes = {key: _Axis(values, key) for key, values in _in_place(document.data, ())}
    for key, axis in _listed(document, section, ("sweep",), ()):
        if (earlier := axes.get(key)) and not document.is_overridden(axis.written or ()):
            if earlier.written and document.is_overridden(earlier.written):
                continue
            raise fault(_origin(document, key, axis), f"`{show(key)}` is swept twice; keep one.")
        axes[key] = axis
    for key, value in settings.items():
        own = {at: _Axis(values, None) for at, values in _in_place(value, key)}
        if key in axes:
            own.setdefault(key, _Axis([value], None, is_pinned=True))
        axes = {at: axis for at, axis in axes.items() if at in own or not is_within(at, key)} | own
    for key, axis in axes.items():
        if key == _STORAGE:
            raise fault(_origin(document, key, axis), _ONE_STORAGE)
        if not axis.values:
            raise fault(_origin(document, key, axis), "the list is empty; give at least one value.")
    return axes


def _listed(
    document: Document, section: Any, written: Key, key: Key
) -> Iterator[tuple[Key, _Axis]]:
    """The entries of `sweep`, whose keys may be dotted or nested."""
    if isinstance(section, dict):
        for name, inner in section.items():
            yield from _listed(document, inner, (*written, str(name)), key + parse_key(str(name)))
    elif key and isinstance(section, list | tuple):
        yield key, _Axis(section, written)
    elif section is not None:
        raise fault(
            document.origin(written),
            "give a list of values for each key, as in sweep: {quantize.method: [rtn, gptq]}.",
        )


def _in_place(value: Any, key: Key) -> Iterator[tuple[Key, Sequence[Any]]]:
    """The lists that stand where a key takes one value."""
    if not (kinds := _kinds_at(key)):
        return
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _in_place(inner, (*key, name))
    elif isinstance(value, list | tuple):
        if key == _HARNESS or any(typing.get_origin(kind) in (list, tuple) for kind in kinds):
            for index, item in enumerate(value):
                if isinstance(item, dict):
                    yield from _in_place(item, (*key, index))
        else:
            yield key, value


def _kinds_at(key: Key) -> list[Any]:
    """The types that a key may have: none, if recipes have no such key."""
    kinds: list[Any] = [Recipe]
    for part in key:
        inner = []
        for kind in kinds:
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                inner += [f.annotation for name, f in kind.model_fields.items() if name == part]
            elif typing.get_origin(kind) is (list if isinstance(part, int) else dict):
                inner.append(typing.get_args(kind)[-1])
        kinds = [member for kind in inner for member in _members(kind)]
    return kinds


def _members(kind: Any) -> list[Any]:
    if typing.get_origin(kind) is Annotated:
        return _members(typing.get_args(kind)[0])
    if typing.get_origin(kind) in (typing.Union, types.UnionType):
        return [member for option in typing.get_args(kind) for member in _members(option)]
    return [kind]


def _document_of(
    whole: Document, axes: Mapping[Key, _Axis], chosen: Mapping[Key, int], settings: Mapping
) -> Document:
    """Sections go in before the keys within them, and overrides after what the file says."""
    document, ordered = whole.copy(), sorted(axes, key=len)
    for key in ordered:
        if (written := axes[key].written) is not None:
            document.place(key, axes[key].values[chosen[key]], (*written, chosen[key]))
    given = {key: axes[key].values[chosen[key]] for key in ordered if axes[key].written is None}
    for key, value in (dict(settings) | given).items():
        document.override(key, value)
    return document


def _origin(document: Document, key: Key, axis: _Axis) -> str:
    return f"--set {show(key)}" if axis.written is None else document.origin(axis.written)


def _given(recipe: Recipe) -> dict[str, Any]:
    return recipe.model_dump(mode="json", exclude_unset=True, exclude_none=True)
