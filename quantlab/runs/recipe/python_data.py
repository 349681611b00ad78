"""Find the samples in a recipe or overrides from Python, and tell them from sweeps."""

import re
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from os import PathLike, fspath
from os.path import exists, isfile
from typing import Any

from quantlab.runs.recipe.document import Key, parse_key, show
from quantlab.support.amounts import counted
from quantlab.support.errors import InputError, warn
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

_BY_CHANCE = 0.1
"""Up to this share of samples may look like sources, as the text `and/or` does like a hub id."""

_AS_SAMPLES = 'give the list as {"items": [...]}'


def with_samples(keys: Mapping[str, Any], are_overrides: bool = False) -> dict[str, Any]:
    """A copy in which `InMemory` stands for each list or table of samples."""
    has_pipeline = any(str(name).partition(".")[0] == "pipeline" and keys[name] for name in keys)

    def walk(value: Any, key: Key, is_swept: bool = False) -> Any:
        is_entry = key[:-1] in (_MIX, _SETS)
        if key == ("sweep",) and isinstance(value, Mapping):
            return {name: walk(own, parse_key(str(name)), True) for name, own in value.items()}
        if key[:1] == ("sweep",) and key[1:]:
            return walk(value, key[1:], True)
        if key in (_MIX[:1], _SETS[:1]) and not _holds_sections(value):
            raise InputError(f'`{key[0]}` takes a section; give samples as {{"data": [...]}}.')
        if is_swept and isinstance(value, list | tuple):
            return [walk(item, key) for item in value]
        is_section = is_entry and isinstance(value, Mapping) and not _is_marked(value)
        if _takes_data(key) and not is_section:
            where = f"`{show(key)}`"
            if isinstance(value, list | tuple):
                named = [v.get("data", v) if is_entry and isinstance(v, dict) else v for v in value]
                if _lists_sources(named, where, has_pipeline, are_overrides):
                    return [walk(item, key) for item in value]
            return value if value is None else _source(value, where)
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


def as_data(data: Any, has_pipeline: bool = False) -> str:
    """The `data` argument of a function that makes no sweep."""
    if isinstance(data, list | tuple) and _lists_sources(data, "`data`", has_pipeline, False):
        raise InputError(
            f"`data` lists several sources; give one of them. If these are samples, {_AS_SAMPLES}."
        )
    return _source(data, "`data`")


def _source(data: Any, where: str) -> str:
    if isinstance(data, str | PathLike):
        return fspath(data)
    return in_memory(data["items"] if _is_marked(data) else data, where)


def _holds_sections(value: Any) -> bool:
    """Samples in place of their section would be taken for a sweep, and quoted in its error."""
    if isinstance(value, list | tuple):
        return all(isinstance(item, Mapping | None) for item in value)
    return not is_table_object(value)


def _is_marked(data: Any) -> bool:
    return isinstance(data, Mapping) and list(data) == ["items"]


def _takes_data(key: Key) -> bool:
    """An entry of a mix or of sets may be its `data` alone."""
    section = key[:-1] if key[-1] == "data" and key[:-1] != _SETS else key
    is_plain = section != key and section in (_MIX[:1], _SETS[:1])
    return is_plain or section[:-1] in (_MIX, _SETS)


def _lists_sources(items: Sequence[Any], where: str, has_pipeline: bool, is_override: bool) -> bool:
    """Raises or warns of a list that could be meant either way.

    Overrides took sweeps before they took samples, so there a file of one sample is a source.
    """
    judged = [fspath(item) if isinstance(item, PathLike) else item for item in items[:_JUDGED]]
    if not (judged := [item for item in judged if item is not None]):
        return False
    is_single = [_is_one_sample(item, has_pipeline) for item in judged]
    pairs = zip(judged, is_single, strict=True)
    odd = [item for item, single in pairs if not (is_override if single else _is_source(item))]
    if not odd:
        if judged[1:] and all(is_single):
            warn(
                f"{where} is a sweep, with a run on each of {len(items)} files; for one run on "
                f"them all, {_AS_SAMPLES}."
            )
        return True
    are_words = all(isinstance(item, str) and re.fullmatch("[!-~]+", item) for item in judged)
    if len(judged) - len(odd) > _BY_CHANCE * len(judged) or (are_words and is_override):
        raise InputError(
            f"cannot tell if {where} lists sources or samples, as {odd[0]!r:.80} is not a source "
            f"of samples; correct it or, if these are samples, {_AS_SAMPLES}."
        )
    if are_words and not (has_pipeline or any(is_single)):
        warn(
            f"{where} is read as {counted(len(items), 'text')} of one word, as {odd[0]!r:.80} is "
            f"no path, named set or hub id; if that is meant, {_AS_SAMPLES}."
        )
    return False


def _is_one_sample(item: Any, has_pipeline: bool) -> bool:
    """A pipeline takes a file of any other kind whole, where a task would read it as text."""
    if not isinstance(item, str):
        return False
    is_other = has_pipeline and not item.lower().endswith(FILE_SUFFIXES)
    return item.lower().endswith(_ONE_SAMPLE) or (is_other and isfile(user_path(item)))  # noqa: PTH113


def _is_source(item: Any) -> bool:
    """Or is meant for one, so that a misspelt name is refused, and is not taken for a text."""
    if not isinstance(item, str):
        return is_table_object(item)
    if re.search(r"\w", item) and exists(user_path(item)):  # noqa: PTH110
        return True
    if re.search(r"\s", item):
        return "\n" not in item and item.lower().endswith(FILE_SUFFIXES)
    is_hub = "/" in item and HUB_ID.fullmatch(split_revision(item)[0])
    is_path = item.startswith(("/", "./", "../", "~/")) or item.lower().endswith(FILE_SUFFIXES)
    names = [*shipped("evals"), GENERATED, HELD_OUT]
    return bool(is_hub or is_path or get_close_matches(item[:100], names, cutoff=0.8))
