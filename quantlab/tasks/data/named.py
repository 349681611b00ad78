"""The sets that are defined in `evals/`."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from ruamel.yaml import YAML

from quantlab.support.errors import InputError
from quantlab.support.files import user_path
from quantlab.support.shipped import shipped
from quantlab.tasks.data.source import DataSource

Content = TypeVar("Content")
Definition = Mapping[str, Any]


def definition_of(name: str) -> Definition:
    return {"holds": "text", **YAML(typ="safe").load(shipped("evals")[name])}


def open_named(source: DataSource, *kinds: str) -> Definition:
    """The definition of a set that must hold one of `kinds`."""
    source.refuse_options("split", "config", "column", "columns", "streaming", "rows")
    definition = definition_of(source.data)
    if definition["holds"] not in kinds:
        others = [name for name in shipped("evals") if definition_of(name)["holds"] in kinds]
        raise InputError(
            f"the data {source.data} holds {definition['holds']}, but this task needs "
            f"{' or '.join(kinds)}; the named sets for it are: {', '.join(others)}."
        )
    return definition


def local_copy(definition: Definition) -> Path | None:
    root = os.environ.get("QUANTLAB_DATA")
    path = user_path(root) / definition["local"] if root else None
    return path if path is not None and path.exists() else None


def from_hub(definition: Definition, read: Callable[[DataSource], Content]) -> Content:
    try:
        return read(DataSource(**definition["hub"]))
    except InputError as error:
        raise InputError(
            f"{error} To do without the hub, set QUANTLAB_DATA to a folder that holds "
            f"{definition['local']}."
        ) from error


def local_or_hub(definition: Definition, read: Callable[[DataSource], Content]) -> Content:
    path = local_copy(definition)
    return read(DataSource(str(path.absolute()))) if path else from_hub(definition, read)
