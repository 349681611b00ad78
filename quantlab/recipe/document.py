"""A recipe's YAML as plain values, with overrides applied and the origin of every key known."""

import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from quantlab.errors import InputError, first_line
from quantlab.files import read_text_file

Key = tuple[str | int, ...]

MAX_VALUES = 10_000
"""Aliases can make a few lines of YAML stand for billions of values."""


class Document:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lines: dict[Key, int] = {}
        self._overridden: list[Key] = []
        text = read_text_file(path)
        try:
            if (root := YAML(typ="safe", pure=True).compose(text)) is not None:
                self._locate(root, ())
            data = YAML(typ="safe", pure=True).load(text)
        except InputError:
            raise
        except MarkedYAMLError as error:
            mark = error.problem_mark or error.context_mark
            raise InputError(f"{path}, line {mark.line + 1}: {_explain(error)}") from error
        except (YAMLError, RecursionError, ValueError, TypeError) as error:
            raise InputError(f"{path} is not valid YAML: {first_line(error)}.") from error
        if not isinstance(data, dict):
            raise InputError(f"{path} is not a recipe: it must hold keys, such as `model: ...`.")
        self.data: dict[Any, Any] = _unshared(data)

    def override(self, dotted: str, value: Any) -> None:
        """Set a key such as `search.trials` or `quantize.rules.0.scheme`."""
        parts = re.sub(r"\[(\d+)\]", r".\1", dotted).split(".")
        key: Key = tuple(int(part) if part.isdecimal() else part for part in parts)
        parent: Any = self.data
        for depth, part in enumerate(key):
            if isinstance(parent, list) and part == len(parent):
                parent.append(None)
            is_index = isinstance(parent, list) and isinstance(part, int) and part < len(parent)
            if not is_index and not (isinstance(parent, dict) and isinstance(part, str)):
                raise InputError(f"--set {dotted}: `{show(key[:depth])}` has no part '{part}'.")
            if depth == len(key) - 1:
                parent[part] = _unshared(value)
            else:
                if (parent[part] if is_index else parent.get(part)) is None:
                    parent[part] = [] if isinstance(key[depth + 1], int) else {}
                parent = parent[part]
        self._overridden.append(key)

    def is_overridden(self, key: Key) -> bool:
        return any(key[: len(overridden)] == overridden for overridden in self._overridden)

    def origin(self, key: Key) -> str:
        """Where a key was written or, if it was not, where its section was."""
        is_new = key not in self._lines and any(o[: len(key)] == key for o in self._overridden)
        if key and (self.is_overridden(key) or is_new):
            return f"--set {show(key)}"
        written = (key[:length] for length in range(len(key), 0, -1))
        line = next((self._lines[prefix] for prefix in written if prefix in self._lines), None)
        place = str(self.path) if line is None else f"{self.path}, line {line}"
        return f"{place} ({show(key)})" if key else place

    def _locate(self, node: Node, key: Key) -> None:
        children: list[tuple[str | int, Node, Node]] = []
        if isinstance(node, MappingNode):
            children = [(str(name.value), name, value) for name, value in node.value]
        elif isinstance(node, SequenceNode):
            children = [(index, item, item) for index, item in enumerate(node.value)]
        for part, marked, value in children:
            if (*key, part) in self._lines:
                raise InputError(
                    f"{self.path}, line {marked.start_mark.line + 1}: the key '{part}' is "
                    "repeated; keep one."
                )
            self._lines[(*key, part)] = marked.start_mark.line + 1
            if len(self._lines) > MAX_VALUES:
                raise InputError(f"{self.path} expands to more than {MAX_VALUES:,} values.")
            self._locate(value, (*key, part))


def show(key: Key) -> str:
    return ".".join(map(str, key))


def parse_setting(setting: str) -> tuple[str, Any]:
    """The key and value of `KEY=VALUE`, where the value is YAML."""
    key, equals, text = setting.partition("=")
    if not equals or not key.strip():
        raise InputError(f"--set {setting}: write KEY=VALUE, as in --set search.trials=30.")
    try:
        return key.strip(), YAML(typ="safe", pure=True).load(text)
    except (YAMLError, RecursionError, ValueError, TypeError) as error:
        if text.lstrip().startswith(("{", "[")):
            raise InputError(
                f"--set {key}: the value is not valid YAML; check its brackets."
            ) from error
        return key.strip(), text  # Text that YAML would want in quotes, such as *layers_0_*.


def _explain(error: MarkedYAMLError) -> str:
    problem = str(error.problem or error.context)
    if "alias" in f"{error.context} {error.problem}":
        return f'{problem}; put quotes around a pattern that starts with *, as in "*mlp*".'
    if "\\t" in problem:
        return "YAML does not allow tabs; indent with spaces."
    return f"this is not valid YAML: {problem}."


def _unshared(value: Any) -> Any:
    """A copy in which no two keys hold one object, so that setting one leaves the other."""
    if isinstance(value, dict):
        return {key: _unshared(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_unshared(item) for item in value]
    return str(value) if isinstance(value, Path) else value
