"""Divide a recipe's `calibration` data into samples to fit on, to search on and to score on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from quantlab.runs.generated.passages import CannotWriteError
from quantlab.runs.recipe.data import Calibration
from quantlab.runs.recipe.search import SearchConfig
from quantlab.support.amounts import counted
from quantlab.support.errors import InputError, warn
from quantlab.tasks.data.mix import mixed, turns
from quantlab.tasks.data.samples import Dataset, Sample
from quantlab.tasks.data.source import HELD_OUT, DataSource
from quantlab.tasks.task import Task


@dataclass(frozen=True)
class Division:
    """`parts` are the samples of `calibration` again, by their source. `spare` gives up to so many
    that are in no other set."""

    calibration: Dataset
    parts: Sequence[Dataset]
    search: Dataset | None = None
    held_out: Dataset | None = None
    spare: Callable[[int], Sequence[Sample]] = lambda _: ()


def divide(
    task: Task,
    data: Calibration,
    search: SearchConfig | None,
    generated: Callable[[], Dataset],
    held: int = 0,
) -> Division:
    """The calibration samples of a mix lie source after source, so that any evenly spaced subset
    follows the shares. Its search samples take turns, as a trial may stop after the first few.
    `held` samples are held out for the evaluation."""
    needed = data.samples or task.calibration_samples
    needed += (search.samples or task.search_samples) if search else 0
    sources = list(data.sources.values())
    wholes = [
        generated()
        if s.is_reserved
        else task.read(replace(s, needed=needed), "calibration", data.context)
        for s in sources
    ]
    name, order = _name(wholes, data.shares), _calibration_order(task, data, search, wholes)
    parts = [whole.take(order.count(i)) for i, whole in enumerate(wholes)]
    calibration = mixed(name, parts, sorted(order)) if data.mix else parts[0]
    if search is None and not held:
        return Division(calibration, parts)
    rests = [whole.without(calibration) for whole in wholes]
    if search and search.limit and search.limit.needs_transcripts:
        rests = [
            task.for_scoring(rest) or _transcribed(task, source, data.context, calibration)
            for rest, source in zip(rests, sources, strict=True)
        ]

    def set_aside(count: int, asked: int | None, use: str) -> Dataset:
        drawn = _draw(name, rests, data.shares, count)
        if not drawn.samples:
            raise InputError(
                f"{use} on samples that it did not calibrate on, but calibration takes all "
                f"{len(order)} of {name}; lower `calibration.samples`, or give more data."
            )
        _warn_if_short(name, asked, len(drawn.samples))
        rests[:] = [rest.without(drawn) for rest in rests]
        return drawn

    def spare(count: int) -> Sequence[Sample]:
        try:
            found = _draw(name, rests, data.shares, count)
        except CannotWriteError as error:
            warn(str(error))
            return ()
        if found.samples:
            task.check(found)
        return found.samples

    searched = held_out = None
    if search:
        count = search.samples or task.search_samples
        searched = set_aside(count, search.samples, "the search scores")
    if held:
        held_out = set_aside(held, held, f"`{HELD_OUT}` scores a run")
        held_out = replace(task.for_scoring(held_out) or held_out, name=f"{HELD_OUT} {name}")
    return Division(calibration, parts, searched, held_out, spare)


def _calibration_order(
    task: Task, data: Calibration, search: SearchConfig | None, wholes: Sequence[Dataset]
) -> list[int]:
    """The source of each calibration sample."""
    sizes = [len(whole.samples) for whole in wholes]
    count = data.samples or task.calibration_samples
    if search:
        reserved = search.samples or min(task.search_samples, max(1, sum(sizes) // 4))
        count = data.samples or max(1, min(count, sum(sizes) - reserved))
        if data.mix:
            held = turns(data.shares, reserved, [size // 2 for size in sizes])
            sizes = [size - held.count(i) for i, size in enumerate(sizes)]
    order = turns(data.shares, count, sizes)
    _warn_if_short(_name(wholes, data.shares), data.samples, len(order))
    due = turns(data.shares, len(order), [len(order)] * len(sizes))
    for i, whole in enumerate(wholes):
        if order.count(i) < due.count(i):
            warn(
                f"{whole.name} gives only {counted(order.count(i), 'sample')} to calibrate on, "
                f"where its share is {due.count(i)}; the rest of the mix makes up for it."
            )
        elif i not in order:
            warn(
                f"{whole.name} gets none of the {len(order)} samples; raise `calibration.samples`."
            )
    return order


def _draw(name: str, sources: Sequence[Dataset], shares: Sequence[float], count: int) -> Dataset:
    """Up to `count` samples, evenly spaced within each source."""
    order = turns(shares, count, [len(source.samples) for source in sources])
    parts = [source.take(order.count(i)) for i, source in enumerate(sources)]
    return mixed(name, parts, order) if len(parts) > 1 else parts[0]


def _transcribed(task: Task, source: DataSource, context: int | None, used: Dataset) -> Dataset:
    scored = task.read(replace(source, split_for="calibration"), "evaluation", context)
    return replace(
        scored, samples=[s for s in scored.samples if not task.overlap(used.samples, [s])]
    )


def _name(sources: Sequence[Dataset], shares: Sequence[float]) -> str:
    return " + ".join(
        source.name if len(set(shares)) == 1 else f"{source.name} ({share / sum(shares):.0%})"
        for source, share in zip(sources, shares, strict=True)
    )


def _warn_if_short(name: str, asked: int | None, found: int) -> None:
    if asked and asked > found:
        warn(f"{asked} samples of {name} were asked for, but there are only {found}.")
