"""Read a recipe's YAML as plain values, apply overrides, and track where each key was written."""

import copy
import re
from collections.abc import Mapping
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Self

import numpy as np
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from quantlab.support.errors import InputError, first_line
from quantlab.support.text_file import read_text_file

Key = tuple[str | int, ...]

MAX_VALUES = 10_000
"""Aliases can make a few lines of YAML stand for billions of values."""

MAX_DEPTH = 32

# A tag that does not fit its value, as in `!!bool maybe`, raises whatever its constructor does.
_NOT_YAML = (YAMLError, RecursionError, ValueError, TypeError, LookupError, AssertionError)


class Document:
    """A dictionary has no `text`, and counts as a file named `recipe` in the working folder."""

    def __init__(self, source: Path | Mapping[str, Any]) -> None:
        self._overridden: list[Key] = []
        self._lines: dict[Key, int] = {}
        self.path = source if isinstance(source, Path) else Path("recipe")
        self.text = read_text_file(source) if isinstance(source, Path) else ""
        given = self._parsed() if isinstance(source, Path) else source
        self.data: dict[Any, Any] = _unshared(given)

    def copy(self) -> Self:
        """One to change. It shares the user's own objects, such as functions."""
        other = copy.copy(self)
        other.data, other._overridden = _unshared(self.data), list(self._overridden)
        return other

    def _parsed(self) -> dict[Any, Any]:
        path, text = self.path, self.text
        # The library's own errors quote the line, which may hold a password.
        try:
            data, self._lines = _parse(text, str(path))
        except InputError:
            raise
        except MarkedYAMLError as error:
            mark = error.problem_mark or error.context_mark
            raise fault(f"{path}, line {mark.line + 1}", _explain(error, text)) from None
        except _NOT_YAML as error:
            raise fault(str(path), f"this is not valid YAML: {first_line(error)}.") from None
        if not isinstance(data, dict):
            raise InputError(f"{path} is not a recipe: it must hold keys, such as `model: ...`.")
        return data

    def override(self, key: Key, value: Any) -> None:
        self._set(key, value, f"--set {show(key)}")
        self._overridden.append(key)

    def place(self, key: Key, value: Any, written: Key) -> None:
        """Set `key` to a value from the key `written`. Its errors cite the lines of `written`."""
        if self.is_overridden(written):
            self.override(key, value)
            return
        self._set(key, value, self.origin(written))
        moved = {
            key + at[len(written) :]: line
            for at, line in self._lines.items()
            if is_within(at, written)
        }
        sections = {key[:length]: moved[key] for length in range(1, len(key)) if key in moved}
        kept = {at: line for at, line in self._lines.items() if not is_within(at, key)}
        self._lines = sections | kept | moved

    def _set(self, key: Key, value: Any, origin: str) -> None:
        parent: Any = self.data
        for depth, part in enumerate(key):
            if isinstance(parent, list) and part == len(parent):
                parent.append(None)
            is_index = isinstance(parent, list) and isinstance(part, int) and part < len(parent)
            if not is_index and not (isinstance(parent, dict) and isinstance(part, str)):
                raise fault(origin, f"`{show(key[:depth])}` has no part '{part}'.")
            if depth == len(key) - 1:
                parent[part] = _unshared(value)
            else:
                if (parent[part] if is_index else parent.get(part)) is None:
                    parent[part] = [] if isinstance(key[depth + 1], int) else {}
                parent = parent[part]

    def is_overridden(self, key: Key) -> bool:
        return any(is_within(key, overridden) for overridden in self._overridden)

    def origin(self, key: Key) -> str:
        """Where a key was written or, if it was not, where its section was."""
        is_new = key not in self._lines and any(is_within(o, key) for o in self._overridden)
        if key and (self.is_overridden(key) or is_new):
            return f"--set {show(key)}"
        written = (key[:length] for length in range(len(key), 0, -1))
        line = next((self._lines[prefix] for prefix in written if prefix in self._lines), None)
        place = str(self.path) if line is None else f"{self.path}, line {line}"
        return f"{place} ({show(key)})" if key else place


def show(key: Key) -> str:
    return ".".join(map(str, key))


def parse_key(dotted: str) -> Key:
    """A key such as `search.trials`, `quantize.rules.0.scheme` or `quantize.rules[0].scheme`."""
    parts = re.sub(r"\[(\d+)\]", r".\1", dotted).split(".")
    return tuple(int(part) if part.isdecimal() and len(part) < 10 else part for part in parts)


def value_at(data: Any, key: Key) -> Any:
    for part in key:
        if isinstance(data, list) and isinstance(part, int) and part < len(data):
            data = data[part]
        else:
            data = data.get(part) if isinstance(data, dict) else None
    return data


def is_within(key: Key, section: Key) -> bool:
    return key[: len(section)] == section


def fault(origin: str, message: str) -> InputError:
    """Make an error that hides passwords, since it may quote a storage URL."""
    return InputError(f"{without_passwords(origin)}: {without_passwords(message)}")


def without_passwords(text: str) -> str:
    text = re.sub(r"(:/{1,3}[^:/\s]*):.*@", r"\1:***@", text)
    return re.sub(r"(?i)((?:password|passwd|pwd)=)[^&\s]+", r"\1***", text)


def parse_setting(setting: str) -> tuple[str, Any]:
    """The key and value of `KEY=VALUE`, where the value is YAML."""
    key, equals, text = setting.partition("=")
    key = key.strip()
    if not equals or not key or ":" in key:
        raise fault(f"--set {setting}", "write KEY=VALUE, as in --set search.trials=30.")
    try:
        return key, _parse(text, f"--set {key}")[0]
    except InputError:
        raise
    except _NOT_YAML:
        if text.lstrip().startswith(("{", "[", "!!")):
            raise fault(
                f"--set {key}", "the value is not valid YAML; check its brackets, and use no tags."
            ) from None
        return key, text  # Text that YAML would want in quotes, such as *layers_0_*.


def _parse(text: str, name: str) -> tuple[Any, dict[Key, int]]:
    """The value, and the line of each key. Nothing is built until its size is known."""
    lines: dict[Key, int] = {}

    def locate(node: Node, key: Key) -> None:
        children: list[tuple[str | int, Node, Node]] = []
        if isinstance(node, MappingNode):
            if odd := [mark for mark, _ in node.value if not isinstance(mark, ScalarNode)]:
                line = odd[0].start_mark.line + 1
                raise fault(f"{name}, line {line}", "a key must be a name; check the brackets.")
            children = [(str(mark.value), mark, value) for mark, value in node.value]
        elif isinstance(node, SequenceNode):
            children = [(index, item, item) for index, item in enumerate(node.value)]
        for part, marked, value in children:
            line = marked.start_mark.line + 1
            if (*key, part) in lines:
                raise fault(f"{name}, line {line}", f"the key '{part}' is repeated; keep one.")
            lines[(*key, part)] = line
            if len(lines) > MAX_VALUES or len(key) > MAX_DEPTH:
                raise InputError(
                    f"{name} expands to more than {MAX_VALUES:,} values or {MAX_DEPTH} levels; "
                    "use fewer aliases."
                )
            locate(value, (*key, part))

    if (root := YAML(typ="safe", pure=True).compose(text)) is not None:
        locate(root, ())
    return YAML(typ="safe", pure=True).load(text), lines


def _explain(error: MarkedYAMLError, text: str) -> str:
    problem = str(error.problem or error.context)
    if "alias" in f"{error.context} {error.problem}":
        return f'{problem}; put quotes around a pattern that starts with *, as in "*mlp*".'
    if "\\t" in problem:
        return "YAML does not allow tabs; indent with spaces."
    if "'`'" in problem and "```" in text:
        return "this is Markdown; remove the lines that start with ```."
    if (at := text.find("\N{NO-BREAK SPACE}")) >= 0:
        line = text.count("\n", 0, at) + 1
        problem += f"; line {line} has a no-break space, so type a plain one there"
    return f"this is not valid YAML: {problem}."


def _unshared(value: Any) -> Any:
    """A copy in which no two keys hold one object, so that setting one leaves the other."""
    if isinstance(value, Mapping):
        return {key: _unshared(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, list | tuple | range):
        return [_unshared(item) for item in value]
    return fspath(value) if isinstance(value, PathLike) else value
