"""Choose the pairs of a package whose weights are final: their ranges, and where to have none."""

import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from statistics import median

from pydantic import TypeAdapter

from quantlab.fitting.activations import ranges
from quantlab.fitting.activations.eligible import Eligible
from quantlab.fitting.activations.observing import observe
from quantlab.fitting.activations.placement import place, quantized, sharing_ranges
from quantlab.fitting.activations.plan import ActivationPlan, Choice
from quantlab.fitting.activations.ranges import Histogram
from quantlab.fitting.chain.layers import Calibration
from quantlab.fitting.chain.scorer import WeightScorer
from quantlab.mil.insert import Variable
from quantlab.mil.package import Package
from quantlab.mil.pairs import Pair, with_pairs, with_probes
from quantlab.support import progress
from quantlab.support.cache import cached, fingerprint, reading
from quantlab.support.errors import InputError
from quantlab.support.files import scratch_folder
from quantlab.tasks.runner import Runner, release_constants
from quantlab.tasks.task import NonFiniteOutputError

_VERSION = 1
"""Part of the cache key: raise it when the same input would give other pairs."""

MEASURED_SAMPLES = 32

_OUTSIZED = 3
"""A variable is left in float only if it costs this many times what the median one does."""

_NEARLY = 1.2
"""More variables are not left in float for a loss that is lower by less than this factor."""

_CLEARLY = 2
"""Costs are estimates, so plain ranges take over if their loss is so many times lower. A smaller
gap proves nothing, as they never clip the samples that they came from."""

UNREACHED = "calibration never reaches it"

_STORED = TypeAdapter(tuple[list[tuple[Variable, Choice]], float | None])


@dataclass(frozen=True)
class Options:
    """`is_plain` takes the minimum and maximum, and measures nothing. Otherwise variables are left
    in float until the pairs add no more loss than `tolerance`, but for at most the share
    `max_float` of the convolutions and linear layers."""

    scheme: str
    is_plain: bool = False
    tolerance: float = 0.0
    max_float: float = 0.0


def fit_pairs(
    package: Package,
    ops: Sequence[Eligible],
    options: Options,
    calibration: Calibration,
    runner_of: Callable[[Package], Runner],
) -> ActivationPlan:
    """`package` has the graph of the calibration's model, and the weights that will be written."""

    def write(out: Path) -> None:
        choices, loss = _Fit(package, ops, options, calibration, runner_of).choose()
        out.write_bytes(_STORED.dump_json((list(choices.items()), loss)))

    ruled = [(op.key, bool(op.reason), op.is_forced) for op in ops]
    inputs = package.digest, calibration.key, calibration.task.name, calibration.seed
    key = fingerprint(_VERSION, inputs, ruled, vars(options))
    with reading(cached(f"activations/{key}.json", write)) as entry:
        choices, loss = _STORED.validate_json(entry.read_bytes())
    return ActivationPlan(ops, dict(choices), loss)


@dataclass(frozen=True)
class _Fit:
    package: Package
    ops: Sequence[Eligible]
    options: Options
    calibration: Calibration
    runner_of: Callable[[Package], Runner]

    def choose(self) -> tuple[dict[Variable, Choice], float | None]:
        """What each variable gets, and the loss that the pairs add, if that was measured."""
        seen, variables = self._histograms(), place(self.package, self.ops)
        unusable = {v: Choice(None, reason=why) for v in variables if (why := _fault(seen.get(v)))}
        usable = {v: own for v, own in seen.items() if v not in unusable}
        plain = self._ranged(usable, ranges.plain_pair) | unusable
        if self.options.is_plain or not usable:
            return plain, None
        with scratch_folder() as scratch:
            reference = self.runner_of(self.package)
            measure = partial(self._loss, reference, scratch)
            with progress.stage("Measuring quantized activations"):
                best = self._ranged(usable, ranges.best_pair) | unusable
                left, loss = self._left_in_float(best, measure)
                if (plain_loss := measure(plain, left, loss / _CLEARLY)) < loss / _CLEARLY:
                    progress.say("Minimum and maximum ranges measure far better, so they are used.")
                    best, loss = plain, plain_loss
        if not math.isfinite(loss):
            raise InputError(
                "with quantized activations the model gives NaN or inf on the calibration samples; "
                "keep the ops before any division or logarithm in float, with a rule that has "
                "`activations: float`."
            )
        why = "rounding its input measurably raises the loss"
        best |= {variable: replace(best[variable], pair=None, reason=why) for variable in left}
        return best, loss

    def _histograms(self) -> dict[Variable, Histogram]:
        own, found = self.calibration, dict[Variable, Histogram]()
        probed, probes = with_probes(self.package, place(self.package, self.ops))
        see = Histogram.see_extremes if self.options.is_plain else Histogram.see

        def observer(variable: Variable, *shown: object) -> None:
            see(found.setdefault(variable, Histogram()), *shown)  # type: ignore[arg-type]

        observers = {op: partial(observer, variable) for op, variable in probes.items()}
        runner = self.runner_of(probed)
        observe(runner, own.task, own.data.samples, observers, {}, own.seed, "Finding ranges")
        return found

    def _ranged(
        self, seen: Mapping[Variable, Histogram], choose: Callable[..., Pair]
    ) -> dict[Variable, Choice]:
        choices, count = {}, len(self.calibration.data.samples)
        functions = self.package.functions
        for group in sharing_ranges(self.package, seen):
            index, name = group[0]
            joined = Histogram.joined([seen[variable] for variable in group])
            pair = choose(joined, self.options.scheme, functions[index].types[name].dtype)
            for variable in group:
                own = seen[variable]
                choices[variable] = Choice(
                    pair, ranges.cost(own, pair) / count if own.has_costs else None
                )
        return choices

    def _left_in_float(
        self, choices: Mapping[Variable, Choice], measure: Callable[..., float]
    ) -> tuple[list[Variable], float]:
        """The fewest of the costliest variables that do about as well as all of them, or well
        enough. Returns them with the measured loss."""
        ranked, tolerance = self._costliest(choices), self.options.tolerance
        loss = cache(lambda count, most: measure(choices, ranked[:count], most))
        if ranked and loss(0, tolerance) <= tolerance:
            return [], loss(0, tolerance)
        enough = max(tolerance, _NEARLY * (least := loss(len(ranked), math.inf)))
        if ranked and loss(0, enough) <= enough:
            return [], loss(0, enough)
        count = bisect_left(range(len(ranked)), True, 1, key=lambda n: loss(n, enough) <= enough)
        return (ranked[:count], loss(count, enough)) if count < len(ranked) else (ranked, least)

    def _costliest(self, choices: Mapping[Variable, Choice]) -> list[Variable]:
        """Those that may be left in float, the worst first."""
        costs = {variable: own.cost for variable, own in choices.items() if own.cost}
        forced = {variable for op in self.ops if op.is_forced for variable in op.inputs}
        unusable = {variable for variable, own in choices.items() if own.pair is None}
        products = [op for op in quantized(self.ops, unusable) if op.is_product]
        allowed, ranked = math.floor(self.options.max_float * len(products) + 1e-9), []
        for variable in sorted(costs, key=costs.__getitem__, reverse=True):
            if costs[variable] < _OUTSIZED * median(costs.values()):
                break
            readers = sum(variable in op.inputs for op in products)
            if variable not in forced and readers <= allowed:
                ranked.append(variable)
                allowed -= readers
        return ranked

    def _loss(
        self,
        reference: Runner,
        scratch: Path,
        choices: Mapping[Variable, Choice],
        left: Collection[Variable],
        most: float,
    ) -> float:
        """Of the graph that would be written, against the same weights with float activations.
        Infinite as soon as it is sure to pass `most`."""
        pairs = {v: own.pair for v, own in choices.items() if own.pair and v not in left}
        readers = place(self.package, self.ops, choices.keys() - pairs.keys())
        runner = self.runner_of(with_pairs(self.package, readers, pairs))
        data = self.calibration.data
        samples = data.take(min(MEASURED_SAMPLES, len(data.samples))).samples
        scorer, mean = WeightScorer(runner, reference, self.calibration.task, samples, scratch), 0.0
        try:
            for loss in scorer.losses({}):
                if (mean := mean + loss / len(samples)) > most:
                    return math.inf
            return mean
        except NonFiniteOutputError:
            return math.inf
        finally:
            release_constants(runner)


def _fault(histogram: Histogram | None) -> str | None:
    if histogram is None:
        return UNREACHED
    if not math.isfinite(histogram.high - histogram.low):
        return "its input holds inf or NaN"
    return None if histogram.high > histogram.low else "its input is always zero in calibration"
