"""What a recipe would do, how large its package would be, and roughly how long it would take."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from quantlab.runs.advice import warn_of_target
from quantlab.runs.dry_run.costs import forward_seconds, stages
from quantlab.runs.dry_run.unconverted import forecast, resources
from quantlab.runs.experiment import Experiment, checked_experiment
from quantlab.runs.recipe import RecipeFile
from quantlab.runs.recipe.sweeps import Sweep, load_sweep
from quantlab.runs.reports.tables import size_columns
from quantlab.runs.sweep import placed, records
from quantlab.runs.sweep.cells import failed_cells, identity_of, runs_own_code, with_own_study
from quantlab.support.amounts import counted, duration, size_text
from quantlab.support.errors import InputError, recorded_warnings
from quantlab.support.memory import limited_to
from quantlab.support.trust import trusting
from quantlab.tasks.data.samples import Dataset
from quantlab.tasks.runner import Runner
from quantlab.weights.plan import Plan, site_bytes, warn_of_surprises, would_grow

Lines = list[tuple[str, str]]
"""A heading, and the text beside it."""

_CAVEAT = (
    "Times are rough, as they are scaled from one forward pass on this machine. They leave out "
    "writing packages and decoding speech, and work that the cache already holds will be skipped."
)


@dataclass
class _Clock:
    """Adds up the cells' times, with shared work counted once."""

    total: float = 0
    forward: dict[Hashable, float] = field(default_factory=dict)
    done: set[Hashable] = field(default_factory=set)

    def lines(self, experiment: Experiment) -> Lines:
        def passing(runner: Runner, data: Dataset) -> float:
            key = experiment.model.source.digest, experiment.recipe.device, data.digest
            if key not in self.forward:
                self.forward[key] = forward_seconds(runner, data)
            return self.forward[key] * len(data.samples)

        texts = []
        for stage in stages(experiment, passing):
            is_shared = stage.work is not None and stage.work in self.done
            self.done.add(stage.work)
            self.total += 0 if is_shared else stage.seconds
            cost = "shared with an earlier cell" if is_shared else duration(stage.seconds)
            texts.append(f"{stage.name}: {cost}")
        return _under("stages", texts)


def preview(
    recipe: str | Path, out: str | Path | None, overrides: Mapping[str, Any], force: bool
) -> Iterator[str]:
    """Paragraphs to print. Nothing is written, but for a small model's conversion to the cache."""
    sweep, out = placed(load_sweep(recipe, overrides), out, force)
    clock = _Clock()
    # While they are recorded, a warning that every cell has is given once.
    with recorded_warnings():
        if sweep.values:
            yield from _cells(sweep, out, force, clock)
        else:
            yield _paragraph(str(out), _lines(sweep.cells[0].file, out, force, clock))
    yield f"In all, {duration(clock.total)}. {_CAVEAT}\nNothing was written to {out}."


def _cells(sweep: Sweep, out: Path, force: bool, clock: _Clock) -> Iterator[str]:
    errors = {}
    for name, cell in zip(records.cell_names(out, sweep), sweep.cells, strict=True):
        try:
            lines = _lines(with_own_study(cell.file, name), out / name, force, clock)
            yield _paragraph(str(out / name), lines)
        except InputError as error:
            errors[name] = str(error)
    if errors:
        raise failed_cells(errors, len(sweep.cells))


def _lines(file: RecipeFile, out: Path, force: bool, clock: _Clock) -> Lines:
    with trusting(file.recipe.trust_remote_code), limited_to(file.recipe.memory):
        if found := forecast(file):
            clock.total += found[1]
            return found[0]
    with checked_experiment(file, out, force, writes=False) as ready:
        is_finished = not runs_own_code(ready) and records.finished_rows(out, identity_of(ready))
        work = [("stages", "already finished")] if is_finished else clock.lines(ready)
        return [*_plan(ready), *resources(ready.needs), *work]


def _plan(experiment: Experiment) -> Lines:
    recipe, partition = experiment.recipe, experiment.partition
    count = partition.survey.weight_count

    def size(stored: int) -> str:
        return f"{size_text(stored)} ({8 * stored / count:.2f} bits per weight)"

    given = size_columns(experiment.model.source, count)["weight_bytes"]
    lines = [
        ("model", f"{' + '.join(recipe.model_paths)}, {count:,} weights in {size(given)}"),
        ("target", ", ".join(filter(None, (recipe.target.os, recipe.target.compute)))),
    ]
    warn_of_target(experiment)
    if experiment.model.repairs:
        lines.append(("repair", counted(len(experiment.model.repairs), "fp16 overflow")))
    if experiment.search:
        goal, space = experiment.search.goal, experiment.search.goal.space
        choices = ", ".join(scheme.name for scheme in space.schemes)
        searched = f"{counted(len(space.sites), 'site')} to search among {choices}"
        lines += _under("plan", [searched, *_schemes(partition.fixed)])
        lines.append(("size", f"from {size(space.smallest_bytes)} to {size(space.largest_bytes)}"))
        lines.append(("goal", goal.describe()))
    else:
        plan = experiment.uniform_plan
        warn_of_surprises(plan, recipe.target.compute)
        planned = sum(site_bytes(site, scheme) for site, scheme in plan.items())
        lines += _under("plan", _schemes(plan))
        lines.append(("size", f"at most {size(planned + partition.unplanned_bytes)}"))
    verbs = {"calibration": "calibrate", "search": "search"}
    data = [
        f"{counted(len(data.samples), 'sample')} of {data.name} to {verbs.get(use, 'score')} on"
        for use, data in experiment.sets.items()
    ]
    return lines + _under(
        "data", [*data, *experiment.data.describe()] if experiment.data else ["none"]
    )


def _schemes(plan: Plan) -> list[str]:
    sizes: dict[str, list[int]] = {}
    for site, scheme in plan.items():
        name = site.scheme if would_grow(site, scheme) else scheme.fitted(site.layout).name
        sizes.setdefault(name, []).append(site_bytes(site, scheme))
    return [
        f"{counted(len(each), 'site')} in {name}, {size_text(sum(each))}"
        for name, each in sizes.items()
    ]


def _under(heading: str, texts: list[str]) -> Lines:
    return [("" if index else heading, text) for index, text in enumerate(texts)]


def _paragraph(title: str, lines: Lines) -> str:
    return "\n".join([title, *(f"  {heading:7} {text}" for heading, text in lines), ""])
