"""Score one package, alone or against a reference."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from quantlab.models.convert import is_hugging_face, open_model
from quantlab.models.convert.source import find_source
from quantlab.runs.advice import warn_if_poor
from quantlab.runs.data import first_sample
from quantlab.runs.memory import checked_needs, sizes_of
from quantlab.runs.recipe.data import Evaluate
from quantlab.runs.recipe.schema import Recipe
from quantlab.runs.reports.tables import Row, size_columns
from quantlab.runtime.coreml import BACKENDS, UNITS, CoreMLModel, require_coreml
from quantlab.runtime.model import Model
from quantlab.runtime.tensors import describe_device
from quantlab.support import progress
from quantlab.support.errors import InputError, unknown
from quantlab.tasks import TASKS, implied_task, infer_task
from quantlab.tasks.data.source import DataSource
from quantlab.tasks.pipeline.settings import Settings
from quantlab.tasks.score import Report, is_rebuilt, score
from quantlab.tasks.tokenizer import own_folder, pinned_source
from quantlab.weights.sites.parts import survey_parts


def evaluate(
    model: str,
    source: DataSource,
    *,
    reference: str | None = None,
    samples: int | None = None,
    context: int | None = None,
    task: str | None = None,
    tokenizer: str | None = None,
    function: str | None = None,
    precision: str = "fp32",
    device: str = "auto",
    backend: str = "torch",
    compute: str | None = None,
    report: Report | None = None,
    pipeline: str | Callable[..., Any] | None = None,
    **options: str | None,
) -> Row:
    """A row of results for a package, a folder of them, a model folder or a hub id.

    The backend runs only the model: the reference is always run by the executor, in fp32.
    `options` are the task's own, `language` and `prompt`.
    """
    check_backend(backend, compute, precision)
    if task is not None and task not in TASKS:
        raise unknown("task", task, TASKS)
    settings = None if pipeline is None else Settings(pipeline)
    task = task or ("pipeline" if settings else None)
    is_converted = any(map(is_hugging_face, filter(None, (model, reference))))
    is_implied = task is None
    purpose = task or (implied_task(source) if is_converted else None)

    def opened(name: str, precision: str, like: Model | None = None, by: str = "torch") -> Model:
        """A model that has yet to be converted takes the length of `like`, if its task has one."""
        length, wanted = None, purpose
        if like and is_hugging_face(name):
            if is_implied and like.package.metadata.get("quantlab.task") == "general":
                wanted = "general"  # Images alone would choose one tower of two.
            kind = find_source(name, wanted, is_implied).kind
            entry = next(entry for entry in TASKS.values() if kind in entry.converters)
            length = entry.load().input_length(like)
        package = open_model(name, length=length, task=wanted, is_task_implied=is_implied)
        # A reference with one function is compared with whichever function is chosen.
        is_plain = name == reference != model and len(package.functions) == 1
        if by == "coreml":
            return CoreMLModel(package, function, compute or "all", device)
        chosen = None if is_plain else function
        return Model(package, chosen, precision, device, leading_programs=True)

    against = None if reference is None or is_hugging_face(reference) else opened(reference, "fp32")
    scored = opened(model, precision, against, backend)
    task = task or infer_task(source, scored.package)
    if reference is not None:
        against = against or opened(reference, "fp32", scored)
        if TASKS[task].load().uses_tokenizer:
            tokenizer = tokenizer or own_folder(scored.package) or pinned_source(against.package)

    chosen = TASKS[task](scored, tokenizer, None, pipeline=settings, **options)
    if against is not None:
        chosen.check_reference(against)
    elif chosen.needs_reference:
        raise InputError(f"the {task} task compares two models; give the float one as --reference.")
    data = chosen.read(replace(source, needed=samples), "evaluation", context).take(samples)
    chosen.check(data)
    progress.say(f"Computing on {describe_device(scored.device)}.")
    progress.say(first_sample(chosen, data))
    survey, alike = (
        survey_parts(scored.package),
        Recipe(model=model, device=device, evaluate=Evaluate(data="any")),
    )
    sizes = size_columns(scored.package, survey.weight_count)
    with checked_needs(alike, sizes_of(survey), []).applied():
        float_runner = None if against is None else chosen.runner(against)
        scores = score(chosen, {"model": chosen.runner(scored)}, float_runner, data, report)
    if not is_rebuilt(scored.package):
        warn_if_poor(scores["model"])
    return sizes | scores["model"] | {"rebuilt": is_rebuilt(scored.package)}


def check_backend(backend: str, compute: str | None, precision: str) -> None:
    if backend not in BACKENDS:
        raise unknown("backend", backend, BACKENDS)
    if backend == "coreml":
        require_coreml()
        if compute is not None and compute not in UNITS:
            raise unknown("compute unit", compute, UNITS)
        if precision != "fp32":
            raise InputError("Core ML computes in the package's own types; remove --precision.")
    elif compute is not None:
        raise InputError("--compute is for --backend coreml; remove it, or give that too.")
