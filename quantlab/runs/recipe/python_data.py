"""Find the samples in a recipe or overrides from Python, and tell them from sweeps."""

import re
from collections.abc import Mapping
from difflib import get_close_matches
from os import PathLike
from os.path import exists
from typing import Any

from quantlab.runs.recipe.document import Key, parse_key, show
from quantlab.support.errors import InputError
from quantlab.support.files import user_path
from quantlab.support.hub import HUB_ID, split_revision
from quantlab.support.shipped import shipped
from quantlab.tasks.data.folders import AUDIO_SUFFIXES, IMAGE_SUFFIXES
from quantlab.tasks.data.in_memory import in_memory, is_table_object
from quantlab.tasks.data.source import FILE_SUFFIXES, GENERATED, HELD_OUT

_MIX, _SETS = ("calibration", "mix"), ("evaluate", "sets")
_ONE_SAMPLE = (*AUDIO_SUFFIXES, *IMAGE_SUFFIXES, ".npz")
_JUDGED = 100
"""So many items decide whether a list holds samples or sources."""


def with_samples(keys: Mapping[str, Any], are_overrides: bool = False) -> dict[str, Any]:
    """A copy in which `InMemory` stands for each list or table of samples.

    As in `--set`, any list of files or of single words in overrides is a sweep.
    """

    def walk(value: Any, key: Key, is_swept: bool = False) -> Any:
        is_entry = key[:-1] in (_MIX, _SETS)
        if key == ("sweep",) and isinstance(value, Mapping):
            return {name: walk(own, parse_key(str(name)), True) for name, own in value.items()}
        if key[:1] == ("sweep",) and key[1:]:
            return walk(value, key[1:], True)
        if is_swept and isinstance(value, list | tuple):
            return [walk(item, key) for item in value]
        is_section = is_entry and isinstance(value, Mapping) and "data" in value
        if _takes_data(key) and not is_section:
            if isinstance(value, list | tuple) and _lists_sources(value, are_overrides):
                return [walk(item, key) for item in value]
            return value if value is None else _source(value, f"`{show(key)}`")
        if isinstance(value, Mapping) and key[:1] in (_MIX[:1], _SETS[:1]):
            is_dotted = is_swept and key != _SETS
            return {
                name: walk(own, key + (parse_key(str(name)) if is_dotted else (name,)), is_swept)
                for name, own in value.items()
            }
        if isinstance(value, list | tuple):
            is_mix = key == _MIX
            return [walk(item, (*key, i) if is_mix else key) for i, item in enumerate(value)]
        return value

    return {name: walk(value, parse_key(str(name))) for name, value in keys.items()}


def as_data(data: Any) -> str:
    """The `data` argument of a function that makes no sweep."""
    if isinstance(data, list | tuple) and _lists_sources(data, False):
        raise InputError(
            "`data` lists several sources; give one of them. If these are texts, give each as "
            '{"text": ...}.'
        )
    return _source(data, "`data`")


def _source(data: Any, where: str) -> str:
    if isinstance(data, str):
        return data
    return str(data) if isinstance(data, PathLike) else in_memory(data, where)


def _takes_data(key: Key) -> bool:
    """An entry of a mix or of sets may be its `data` alone."""
    section = key[:-1] if key[-1] == "data" and key[:-1] != _SETS else key
    is_plain = section != key and section in (_MIX[:1], _SETS[:1])
    return is_plain or section[:-1] in (_MIX, _SETS)


def _lists_sources(items: list[Any] | tuple[Any, ...], is_override: bool) -> bool:
    """Half is enough, so that a misspelt name is refused, and is not taken for a text."""
    judged, names = items[:_JUDGED], [*shipped("evals"), GENERATED, HELD_OUT]

    def is_source(item: Any) -> bool:
        if isinstance(item, Mapping):
            return isinstance(item.get("data"), str | PathLike) and is_source(item["data"])
        if not isinstance(item, str | PathLike):
            return is_table_object(item)
        text = str(item)
        if not is_override and text.lower().endswith(_ONE_SAMPLE):
            return False
        if isinstance(item, PathLike) or (re.search(r"\w", text) and exists(user_path(text))):  # noqa: PTH110
            return True
        is_hub = "/" in text and HUB_ID.fullmatch(split_revision(text)[0])
        is_path = text.startswith(("/", "./", "../", "~/")) or text.lower().endswith(FILE_SUFFIXES)
        is_word = is_override and re.fullmatch(r"[!-~]+", text)
        is_named = is_word or get_close_matches(text[:100], names, cutoff=0.8)
        return not re.search(r"\s", text) and bool(is_hub or is_path or is_named)

    return bool(judged) and 2 * sum(map(is_source, judged)) >= len(judged)
