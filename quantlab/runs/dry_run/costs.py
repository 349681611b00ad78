"""The stages of a run, and their rough times from a forward pass that is timed here."""

import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import partial

import torch

from quantlab.fitting.chain.steps import candidate_step, is_single_pass
from quantlab.runs.experiment import Experiment
from quantlab.runs.memory import USUAL_SAMPLES, Needs
from quantlab.runs.recipe.schema import Recipe
from quantlab.search import sensitivity
from quantlab.tasks.data.samples import Dataset
from quantlab.tasks.runner import Rows, Runner
from quantlab.tasks.task import Task
from quantlab.weights.plan import Plan, changes
from quantlab.weights.schemes.targets import search_schemes
from quantlab.weights.write import rounded

# In forward passes over the samples concerned, as measured on language models.
_GRADIENTS = 2
_STATISTICS = 1
_EACH_SCHEME = 0.5
_SENSITIVITY = 5
_PROBES = 4
_TRIAL = 0.8
_SCORING = 1.1
_WRITING = 1.4
_ACTIVATIONS = 12

_SEARCH_VARIANTS = 3
_TIMED_ELEMENTS = 2**18
_TIMED_ROWS = 128


@dataclass(frozen=True)
class Stage:
    """Stages with equal `work` leave the same thing in the cache, so a sweep does only one."""

    name: str
    seconds: float
    work: Hashable | None = None


def forward_seconds(runner: Runner, data: Dataset) -> float:
    """Of the middle sample. The first pass also decodes the weights, so the second is timed."""
    sample = data.samples[len(data.samples) // 2]

    def forward() -> None:
        for output in runner.run(sample).values():
            if isinstance(output, Rows):
                for start in range(0, len(output), _TIMED_ROWS):
                    output[start : start + _TIMED_ROWS].cpu()
            else:
                output.cpu()

    with torch.no_grad():
        forward()
        return _seconds(forward)


def stages(experiment: Experiment, passing: Callable[[Runner, Dataset], float]) -> Iterator[Stage]:
    """`passing` gives the seconds of one forward pass over all of a data set."""
    model, data, search = experiment.model, experiment.data, experiment.search
    chains = dict(model.chains)
    variants = 1 + len(chains) + sum(bool(own.scheme) for own in experiment.recipe.baselines)
    if data and data.calibration and (share := _generated_share(experiment.recipe)):
        seconds = sum(passing(data.reference, own) for own in data.fitted_on.values())
        work: Hashable = model.source.digest, experiment.recipe.seed, data.calibration.digest
        yield Stage("write the calibration text", _WRITING * share * seconds, ("text", work))
    if search:
        method, steps = next(iter(chains.items()))
        config, space, samples = search.config, search.goal.space, search.calibration
        step, count = candidate_step(steps), len(space.schemes)
        whole, partition = passing(search.reference, samples), space.partition
        seed = experiment.recipe.seed
        work = partition.package.digest, samples.digest, method, seed, *space.schemes
        passes = _STATISTICS + _EACH_SCHEME * count + _GRADIENTS * ("weighted inputs" in step.needs)
        seconds = passes * whole
        if not step.needs_data:
            seconds = sum(_rounding_seconds(partition.uniform(scheme)) for scheme in space.schemes)
        yield Stage(f"fit {count} schemes with {step.name}", seconds, ("candidates", work))
        share = min(1, sensitivity.SAMPLES / len(samples.samples))
        passes = _SENSITIVITY + _PROBES * config.probes
        yield Stage("estimate sensitivity", passes * share * whole, ("sensitivity", work))
        seconds = _TRIAL * config.trials * passing(search.reference, search.samples)
        yield Stage(f"run {config.trials} trial(s)", seconds)
        variants += _SEARCH_VARIANTS
        if is_single_pass(steps):
            del chains[method]
    for method, steps in chains.items():
        if data and data.calibration and any(step.needs_data for step in steps):
            seconds = sum(step.cost for step in steps) * passing(data.reference, data.calibration)
            yield Stage(f"quantize with {method}", seconds)
            if search and search.config.finals and method == next(iter(model.chains)):
                yield Stage(
                    f"build {search.config.finals} final(s)", search.config.finals * seconds
                )
        else:
            yield Stage("round the weights", _rounding_seconds(experiment.uniform_plan))
    if data and data.calibration and (each := _activation_passes(experiment.recipe)):
        yield Stage("quantize activations", each * passing(data.reference, data.calibration))
    for scheme, own in model.baselines.items():
        yield Stage(f"round to {scheme.name}", _rounding_seconds(own.uniform(scheme)))
    if data and data.evaluation:
        seconds = sum(passing(data.reference, own) for own in data.evaluations.values())
        yield Stage(f"score {variants} variants", _SCORING * variants * seconds)


def passes(recipe: Recipe, needs: Needs) -> float:
    """A whole run's time in forward passes over one sample, before its data has been read."""
    calibration = (recipe.calibration.samples or USUAL_SAMPLES) if recipe.calibration else 0
    sets = recipe.evaluate.each.values() if recipe.evaluate else ()
    evaluation = sum(data.samples or USUAL_SAMPLES for data in sets)
    total = calibration * sum(step.cost for steps in needs.chains for step in steps)
    total += calibration * (_WRITING * _generated_share(recipe) + _activation_passes(recipe))
    variants = 1 + len(needs.chains) + sum(not baseline.method for baseline in recipe.baselines)
    if search := recipe.search:
        count = len(
            search.schemes or search_schemes(recipe.target.os_number, recipe.target.compute)
        )
        total += calibration * (_STATISTICS + _GRADIENTS + _EACH_SCHEME * count)
        total += sensitivity.SAMPLES * (_SENSITIVITY + _PROBES * search.probes)
        total += _TRIAL * search.trials * (search.samples or Task.search_samples)
        total += search.finals * calibration * sum(s.cost for s in next(iter(needs.chains)))
        variants += _SEARCH_VARIANTS
    return total + _SCORING * variants * evaluation


def _activation_passes(recipe: Recipe) -> float:
    if (own := recipe.quantize.activations) is None:
        return 0
    plain = sum(bool(baseline.activations) for baseline in recipe.baselines)
    return plain + len(recipe.methods) * (1 if own.is_plain else _ACTIVATIONS)


def _generated_share(recipe: Recipe) -> float:
    if (data := recipe.calibration) is None:
        return 0
    pairs = zip(data.sources.values(), data.shares, strict=True)
    return sum(share for source, share in pairs if source.is_reserved) / sum(data.shares)


def _rounding_seconds(plan: Plan) -> float:
    """Rounding takes no forward pass, so one weight is timed for each scheme that was asked for."""
    changed, seconds = changes(plan), 0.0
    for scheme in {plan[site] for site in changed}:
        sites = [site for site in changed if plan[site] == scheme]
        timed = min(sites, key=lambda site: abs(site.layout.size - _TIMED_ELEMENTS))
        each = _seconds(partial(rounded, timed, changed[timed])) / timed.layout.size
        seconds += each * sum(site.layout.size for site in sites)
    return seconds


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
