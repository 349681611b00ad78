"""The commands as Python functions. Each imports what it needs when it runs, as a command does."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from numbers import Integral, Real
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quantlab.support import cache
from quantlab.support.errors import InputError, writing
from quantlab.support.progress import shown

if TYPE_CHECKING:
    from quantlab.fitting.chain.steps import OwnMethods
    from quantlab.runs.pipeline import Result


def run(
    recipe: str | Path | Mapping[str, Any],
    out: str | Path | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    methods: "OwnMethods | None" = None,
    force: bool = False,
    progress: bool = False,
) -> "Result":
    """Run a recipe into the folder `out`, by default `runs/<its name>`.

    `recipe` is a file, the name of a shipped recipe, or a dictionary of a recipe's keys.
    `overrides` maps dotted keys, such as `search.trials`, to values. In both, `data` may be a list
    of samples or a `datasets.Dataset`. `methods` gives functions of a `Layer` names that
    `quantize.method` may list. Running into the same folder again resumes; `force` replaces a run
    that another recipe made.

    For a sweep, the result's `rows` are by `<cell's folder>/<variant>`, and its `package` is the
    sweep's folder. `force` then replaces only the cells that are unfinished or have changed.
    """
    from quantlab.runs.recipe.python_data import with_samples
    from quantlab.runs.recipe.sweeps import load_sweep
    from quantlab.runs.sweep import run_sweep

    if not isinstance(recipe, str | PathLike | Mapping):
        raise InputError(
            f"the recipe is of the type {type(recipe).__name__}; give a path, a name or a "
            "dictionary."
        )
    overrides = overrides or {}
    if not (isinstance(overrides, Mapping) and all(isinstance(key, str) for key in overrides)):
        raise InputError('give `overrides` as a dictionary, as in {"search.trials": 30}.')
    if not isinstance(out, str | PathLike | None):
        raise InputError(f"`out` is of the type {type(out).__name__}; give a folder's path.")
    with _job(progress):
        keys = with_samples(recipe) if isinstance(recipe, Mapping) else recipe
        return run_sweep(load_sweep(keys, with_samples(overrides, True), methods), out, force)


def quantize(
    model: str | Path,
    out: str | Path,
    *,
    scheme: str | None = None,
    bits: float | None = None,
    size: str | None = None,
    compute: str | None = None,
    data: Any = None,
    pipeline: str | Callable[..., Any] | None = None,
    tokenizer: str | Path | None = None,
    layout: str | None = None,
    effort: str | None = None,
    experimental: bool = False,
    memory: str | None = None,
    os: str | None = None,
    repair: bool = False,
    protect: bool = True,
    unsigned_codes: bool = False,
    force: bool = False,
    trust_remote_code: bool = False,
    progress: bool = False,
) -> Path:
    """Write a package in one `scheme`, or the best of so many `bits` or of a `size`, to `out`.

    The keywords are the flags of `quantlab quantize`, and `data` may also be a list of samples or
    a `datasets.Dataset`. Returns the path that was written.
    """
    from quantlab.runs import quantizing

    if bits is not None and (isinstance(bits, bool) or not isinstance(bits, Real)):
        raise InputError(f"`bits` is {bits!r}; give the bits per weight, such as 4.5.")
    with _job(progress):
        return quantizing.quantize(
            _place(model, "model"),
            Path(_place(out, "out")),
            bits=None if bits is None else float(bits),
            data=_data(data, pipeline),
            pipeline=pipeline,
            tokenizer=None if tokenizer is None else _place(tokenizer, "tokenizer"),
            **_flags(repair=repair, protect=protect, unsigned_codes=unsigned_codes),
            **_flags(force=force, trust_remote_code=trust_remote_code),
            experimental=_flags(experimental=experimental)["experimental"] or None,
            **_texts(scheme=scheme, size=size, memory=memory, os=os),
            **_names(compute=compute, layout=layout, effort=effort),
        ).out


def evaluate(
    model: str | Path,
    data: Any = None,
    *,
    reference: str | Path | None = None,
    tokenizer: str | Path | None = None,
    samples: int | None = None,
    context: int | None = None,
    no_bos: bool = False,
    harness: str | Path | Sequence[str | Path] | None = None,
    fewshot: int | None = None,
    task: str | None = None,
    pipeline: str | Callable[..., Any] | None = None,
    function: str | None = None,
    language: str | None = None,
    prompt: str | None = None,
    split: str | None = None,
    config: str | None = None,
    column: str | int | None = None,
    columns: Mapping[str, str | int] | None = None,
    rows: int | None = None,
    streaming: bool = False,
    precision: str = "fp32",
    device: str = "auto",
    backend: str = "torch",
    compute: str | None = None,
    memory: str | None = None,
    trust_remote_code: bool = False,
    progress: bool = False,
) -> dict[str, Any]:
    """Score a model, and return the dictionary that `quantlab eval --json` prints.

    The keywords are that command's flags, and `data` may also be a list of samples or a
    `datasets.Dataset`.
    """
    from quantlab.runs.evaluation import evaluation
    from quantlab.runs.language import Opening

    if not isinstance(columns, Mapping | None):
        raise InputError('give `columns` as a dictionary, as in {"text": "sentence"}.')
    if not (isinstance(pipeline, str | None) or callable(pipeline)):
        raise InputError(
            f"`pipeline` is of the type {type(pipeline).__name__}; give a function or "
            "FILE.py:FUNCTION. Only a recipe takes its other keys, such as `better`."
        )
    opening = Opening(
        _place(model, "model"),
        None if reference is None else _place(reference, "reference"),
        None if tokenizer is None else _place(tokenizer, "tokenizer"),
        context=_count(context, "context", 2),
        **_texts(function=function),
        **_names(precision=precision, device=device, backend=backend, compute=compute),
    )
    reading = _texts(split=split, config=config) | _flags(streaming=streaming)
    reading |= {"column": column, "columns": columns, "rows": _count(rows, "rows", 1)}
    tasks = harness if isinstance(harness, Sequence | None) else [harness]
    with _job(progress):
        found = evaluation(
            opening,
            _data(data, pipeline),
            reading,
            _texts(language=language, prompt=prompt) | {"pipeline": pipeline},
            harness=tasks if isinstance(tasks, str | None) else list(map(str, tasks)),
            fewshot=_count(fewshot, "fewshot", 0),
            samples=_count(samples, "samples", 1),
            memory=memory,
            **_flags(no_bos=no_bos, trust_remote_code=trust_remote_code),
            **_names(task=task),
        )
    return json.loads(found.to_json())


def inspect(model: str | Path) -> dict[str, Any]:
    """Describe a package or a dump, as the dictionary that `quantlab inspect --json` prints."""
    from quantlab.models.inspect import inspect_model

    with _job(progress=False):
        report = inspect_model(_place(model, "model"))
    return json.loads(json.dumps(report.to_json(), allow_nan=False))


def _place(value: object, keyword: str) -> str:
    """An empty path would mean the working folder."""
    if not isinstance(value, str | PathLike):
        hint = " `quantlab.convert_module` converts a torch module." * hasattr(value, "forward")
        raise InputError(
            f"`{keyword}` is of the type {type(value).__name__}; give a path or a name.{hint}"
        )
    if not fspath(value).strip():
        raise InputError(f"`{keyword}` is empty; give a path or a name.")
    return fspath(value)


def _data(data: Any, pipeline: object) -> str | None:
    if isinstance(data, str | None):
        return None if data is None else _place(data, "data")
    from quantlab.runs.recipe.python_data import as_data

    return as_data(data, pipeline is not None)


def _count(value: int | None, keyword: str, least: int) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
        raise InputError(f"`{keyword}` is {value!r}; give a whole number, from {least} up.")
    return int(value)


def _flags(**values: object) -> dict[str, Any]:
    """The text "false" would count as true, and could then allow code or replace a file."""
    for keyword, value in values.items():
        if isinstance(value, str):
            raise InputError(f"`{keyword}` is {value!r}; give True or False.")
    return {keyword: bool(value) for keyword, value in values.items()}


def _texts(**values: object) -> dict[str, Any]:
    """As a command gets them, so that a wrong one has the same error."""
    return {key: None if value is None else str(value) for key, value in values.items()}


def _names(**values: object) -> dict[str, Any]:
    return {key: text and text.strip().lower() for key, text in _texts(**values).items()}


@contextmanager
def _job(progress: bool) -> Iterator[None]:
    with shown() if progress else nullcontext(), cache.session(), writing("quantlab's files"):
        yield
