"""The stages of a run, and their rough times from a forward pass that is timed here."""

import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from quantlab.fitting.chain.steps import Step, candidate_step, is_single_pass
from quantlab.runs.experiment import Experiment
from quantlab.search import sensitivity
from quantlab.tasks.data.samples import Dataset
from quantlab.tasks.runner import Rows
from quantlab.weights.plan import Plan, changes
from quantlab.weights.schemes import parse_scheme
from quantlab.weights.write import rounded

# In forward passes over the samples concerned, as measured on language models.
_GRADIENTS = 2
_STATISTICS = 1
_EACH_SCHEME = 0.5
_SENSITIVITY = 5
_PROBES = 4
_TRIAL = 0.8
_SCORING = 1.1
_METHODS = {"rtn": 0, "gptq": 2, "fisher": _GRADIENTS, "distill": 1.5}
_OTHER_METHOD = 1 / 3
"""With the table above, this makes the 6.5 of `best`."""

_SEARCH_VARIANTS = 3
_TIMED_ELEMENTS = 2**18
_TIMED_ROWS = 128


@dataclass(frozen=True)
class Stage:
    """Stages with equal `work` leave the same thing in the cache, so a sweep does only one."""

    name: str
    seconds: float
    work: Hashable | None = None


def forward_seconds(experiment: Experiment, data: Dataset) -> float:
    """Of the middle sample. The first pass also decodes the weights, so the second is timed."""
    runner, sample = experiment.reference, data.samples[len(data.samples) // 2]
    assert runner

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


def stages(experiment: Experiment, passing: Callable[[Dataset], float]) -> Iterator[Stage]:
    """`passing` gives the seconds of one forward pass over all of a data set."""
    recipe, prepared, space = experiment.recipe, experiment.prepared, experiment.space
    calibration, search_samples = experiment.calibration, experiment.search_samples
    chains, plan = dict(experiment.chains), prepared.uniform(parse_scheme(recipe.quantize.scheme))
    variants = 1 + len(chains) + len(experiment.rounded)
    if recipe.search and space and calibration and search_samples:
        method, steps = next(iter(chains.items()))
        step, count, whole = candidate_step(steps), len(space.schemes), passing(calibration)
        work = prepared.package.digest, calibration.digest, method, recipe.seed, *space.schemes
        passes = _STATISTICS + _EACH_SCHEME * count + _GRADIENTS * ("weighted inputs" in step.needs)
        seconds = passes * whole
        if step.name == "rtn":
            seconds = sum(_rounding_seconds(prepared.uniform(scheme)) for scheme in space.schemes)
        yield Stage(f"fit {count} schemes with {step.name}", seconds, ("candidates", work))
        share = min(1, sensitivity.SAMPLES / len(calibration.samples))
        passes = _SENSITIVITY + _PROBES * recipe.search.probes
        yield Stage("estimate sensitivity", passes * share * whole, ("sensitivity", work))
        trials = recipe.search.trials
        yield Stage(f"run {trials} trial(s)", _TRIAL * trials * passing(search_samples))
        variants += _SEARCH_VARIANTS
        if is_single_pass(steps):
            del chains[method]
    for method, steps in chains.items():
        if calibration and method != "rtn":
            yield Stage(f"quantize with {method}", _passes(steps) * passing(calibration))
        else:
            yield Stage("round the weights", _rounding_seconds(plan))
    for scheme, own in experiment.rounded.items():
        yield Stage(f"round to {scheme.name}", _rounding_seconds(own.uniform(scheme)))
    if experiment.evaluation:
        seconds = _SCORING * variants * passing(experiment.evaluation)
        yield Stage(f"score {variants} variants", seconds)


def _passes(steps: Sequence[Step]) -> float:
    return sum(_METHODS.get(m.name, _OTHER_METHOD) for step in steps for m in step.methods)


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
