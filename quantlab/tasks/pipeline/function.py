"""The user's function: loading it, calling it on one sample, and telling when its code changed."""

import inspect
import random
import sys
import sysconfig
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module, invalidate_caches
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import numpy as np
import torch

from quantlab.runtime.executor import observed, steered
from quantlab.runtime.half import HalfPrecisionError
from quantlab.support.cache import file_digest, fingerprint
from quantlab.support.errors import DiskFullError, InputError, first_line, unknown
from quantlab.support.files import user_path
from quantlab.support.trust import is_trusted
from quantlab.tasks.metrics import NonFiniteOutputError
from quantlab.tasks.pipeline.settings import name_of, split_place

_PLAN_FAULTS = (HalfPrecisionError, NonFiniteOutputError)
"""These keep their class, by which a search tells a bad plan from a bad function."""

_LIBRARIES = ("<frozen", *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))

_beside: dict[str, tuple[str, Path, str]] = {}
"""The modules that pipelines imported from their folders, each with that, its file and its hash."""


class UserFunction:
    """`given` is a callable, `FILE.py:NAME` or `MODULE:NAME`. Only the first needs no trust."""

    def __init__(self, given: str | Callable[..., Any]) -> None:
        self._folder: str | None = None
        self._function = given if callable(given) else self._loaded(str(given))
        self.name = name_of(given) if callable(given) else Path(given).name
        self.digest = fingerprint(_described(self._function, set()))

    def __call__(self, models: Mapping[str, Any], sample: Any, seed: int, where: str) -> Any:
        """It runs as it would in a script, whichever stage of a run has asked for it."""
        with (
            _reporting(f"the pipeline {self.name} failed on {where}"),
            _importing_from(self._folder),
            _seeded(seed),
            observed(None),
            steered(None),
            torch.inference_mode(False),
        ):
            return self._function(models, sample)

    def _loaded(self, given: str) -> Callable[..., Any]:
        place, name = split_place(given)
        if not is_trusted():
            raise InputError(
                f"the pipeline {given} is code that would be run. If you trust it, set "
                "`trust_remote_code: true` in the recipe, or pass --trust-remote-code."
            )
        path = user_path(place).absolute() if place.endswith(".py") else None
        if path and not path.is_file():
            raise InputError(f"the pipeline's file {place} does not exist; check the path.")
        self._folder = str(path.parent) if path else None
        _forget_stale_modules(self._folder)
        with _reporting(f"loading the pipeline {place} failed"), _importing_from(self._folder):
            module = _executed(path) if path else import_module(place)
        if not callable(found := getattr(module, name, None)):
            own = [n for n, value in vars(module).items() if inspect.isfunction(value)]
            if not own:
                raise InputError(f"{place} has no function; define {name}(models, sample) there.")
            raise unknown(f"function of {place}", name, own)
        return found


def _executed(path: Path) -> ModuleType:
    """From its source each time, as Python's caches can miss an edit."""
    module = ModuleType(f"quantlab_pipeline_{path.stem}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


@contextmanager
def _reporting(what: str) -> Iterator[None]:
    try:
        yield
    except DiskFullError:
        raise
    except (Exception, SystemExit) as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename != __file__]
        frames = [f for f in frames if not f.filename.startswith(_LIBRARIES)]
        own = [f for f in frames if f.filename == frames[0].filename]
        line = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
        if isinstance(error, InputError):
            kind = type(error) if isinstance(error, _PLAN_FAULTS) else InputError
            raise kind(f"{what}{line}: {error}") from error
        cause = ": ".join(dict.fromkeys((type(error).__name__, first_line(error))))
        raise InputError(f"{what}{line}: {cause}. Correct it, and run again.") from error


@contextmanager
def _importing_from(folder: str | None) -> Iterator[None]:
    """A file may import those beside it, as a script may."""
    added = [folder] if folder and folder not in sys.path else []
    sys.path[:0] = added
    known = set(sys.modules) if folder else set()
    try:
        yield
    finally:
        sys.path[:] = [entry for entry in sys.path if entry not in added]
        if folder:
            _note_modules(folder, sys.modules.keys() - known, known)


def _note_modules(folder: str, names: Collection[str], known: Collection[str]) -> None:
    """A library may lie in the folder too, but it was imported before or is not at the top."""
    for name in names:
        top = name.partition(".")[0]
        file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
        path, place = Path(file or ""), Path(folder, top)
        is_own = path == place.with_suffix(".py") or path.is_relative_to(place)
        if is_own and (top not in known or any(own.partition(".")[0] == top for own in _beside)):
            _beside[name] = folder, path, _content(path)


def _forget_stale_modules(folder: str | None) -> None:
    """Python would keep a module that has been edited, or another folder's of the same name."""
    if any(own != folder or _content(file) != then for own, file, then in _beside.values()):
        for name in _beside:
            sys.modules.pop(name, None)
            sys.modules.pop(name.partition(".")[0], None)
        _beside.clear()
        invalidate_caches()


def _content(file: Path) -> str:
    return file_digest(file) if file.is_file() else ""


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([]):
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _described(value: Any, seen: set[int]) -> Any:
    """A function's code, with the user's functions and constants that it names, as JSON values.

    Comments and line numbers are left out, and so are the objects that running it could change.
    """
    if value is None or isinstance(value, bool | int | float | complex | str | bytes):
        return repr(value)
    if isinstance(value, tuple | frozenset):
        items = [_described(item, seen) for item in value]
        return items if isinstance(value, tuple) else sorted(items, key=repr)
    if isinstance(value, CodeType):
        return value.co_code.hex(), value.co_names, _described(value.co_consts, seen)
    if not callable(value) or id(value) in seen:
        return None
    seen.add(id(value))
    return _described(tuple(_parts_of(value)), seen)


def _parts_of(function: Any) -> Iterator[Any]:
    if isinstance(function, partial):
        yield from (function.func, function.args, *function.keywords.items())
    elif inspect.ismethod(function):
        yield function.__func__
    elif not inspect.isfunction(function):
        kind = function if inspect.isclass(function) else type(function)
        yield from filter(inspect.isfunction, vars(kind).values())
    elif not function.__code__.co_filename.startswith(_LIBRARIES):
        yield from (function.__code__, function.__defaults__)
        yield from (function.__kwdefaults__ or {}).items()
        names = _names(function.__code__)
        for value in map(function.__globals__.get, names):
            file = vars(value).get("__file__") if inspect.ismodule(value) else None
            is_users = file and not file.startswith(_LIBRARIES)
            yield from map(vars(value).get, names) if is_users else [value]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The variable has no value yet.
                yield cell.cell_contents
    yield inspect.getattr_static(function, "__wrapped__", None)


def _names(code: CodeType) -> list[str]:
    inner = (const for const in code.co_consts if isinstance(const, CodeType))
    return [*code.co_names, *(name for own in inner for name in _names(own))]
