"""Record the first calls that a task makes of each function, or else make synthetic calls."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from quantlab.mil.package import Package, pipeline_of
from quantlab.mil.program import Function
from quantlab.runs.verify import synthetic
from quantlab.runs.verify.cases import (
    Call,
    Case,
    file_digests,
    small_inputs,
    small_outputs,
    write_cases,
)
from quantlab.runtime.executor import Watchers, Weights
from quantlab.runtime.model import Model
from quantlab.support import progress
from quantlab.support.errors import InputError, first_line, warn
from quantlab.tasks.data.samples import Sample
from quantlab.tasks.task import Task

_SAMPLES = 2
_CALLS = 3

_SYNTHETIC_COST = 1.5e11
"""The multiplications that a run may spend on synthetic cases: a few seconds of one core."""

Calls = dict[tuple[Package, str], list[Call]]
"""By package and function."""


class _EnoughError(Exception):
    """Ends a sample that takes many calls, such as a window fed a token at a time."""


class _Recorder(Model):
    """Keeps its calls in `calls`. It runs on the inputs as they will be stored, and on a state of
    its own, so that replaying the calls in order gives the same outputs."""

    runs_whole = True

    def __init__(
        self, package: Package, function: str | None, device: str, seed: int, calls: Calls
    ) -> None:
        super().__init__(package, function, "fp32", device)
        self.parts = {
            n: _Recorder(m.package, None, device, seed, calls) for n, m in self.parts.items()
        }
        self._seed, self._calls = seed, calls
        self._own_state = self.make_state()

    def with_function(self, function: str) -> Model:
        return _Recorder(self.package, function, self.device.type, self._seed, self._calls)

    def forward(
        self,
        values: Mapping[str, Any],
        weights: Weights | None = None,
        watchers: Watchers | None = None,
    ) -> dict[str, Any]:
        function = self.function or self.package.stages[0].default_function
        calls = self._calls.setdefault((self.package, function), [])
        if len(calls) == _CALLS:
            raise _EnoughError
        inputs = small_inputs({n: f.accept(values[n]) for n, f in self.input_features.items()})
        arrays = {name: stored.array() for name, stored in inputs.items()}
        outputs = super().forward(self.prepare(arrays, self._own_state), None, watchers)
        shown = {n: self.output_features[n].present(v, copy=False) for n, v in outputs.items()}
        generator = np.random.default_rng([self._seed, len(calls)])
        calls.append(Call(inputs, small_outputs(shown, generator)))
        return outputs


def store_cases(
    path: Path,
    package: Package,
    *,
    task: Task | None = None,
    samples: Sequence[Sample] = (),
    function: str | None = None,
    device: str = "auto",
    seed: int = 0,
) -> None:
    """Write the cases of a package that is on disk, and warn of each function that has none."""
    recorded: Calls = {}
    with progress.stage("Storing cases for verify"):
        if task:
            # A function that the samples do not reach gets synthetic inputs below.
            with suppress(_EnoughError, InputError), torch.no_grad():
                runner = task.runner(_Recorder(package, function, device, seed, recorded))
                for sample in samples[:_SAMPLES]:
                    dict(runner.run(sample))  # Some runners wait until an output is asked for.
        cases = list(make_cases(package, recorded, device, seed, _SYNTHETIC_COST))
    for case in cases:
        if not case.calls:
            later = "; `quantlab verify` makes them" if case.origin == "deferred" else ""
            warn(f"no cases were stored for {title(case, cases)}, as {case.reason}{later}.")
    digests = {part.path.name: file_digests(part.path) for part in package.parts.values()}
    write_cases(path, digests, cases)


def make_cases(
    package: Package,
    recorded: Calls,
    device: str,
    seed: int,
    budget: float = math.inf,
    skipped: Collection[tuple[str, str]] = (),
) -> Iterator[Case]:
    """A case for each function that Core ML can call, except the `skipped` (package, function)."""
    for part in package.parts.values():
        # Core ML calls a pipeline as one function.
        own = {name: [program] for name, program in part.stages[0].functions.items()}
        functions = own if pipeline_of(part.spec) is None else {"main": part.functions}
        for function, programs in functions.items():
            if (part.path.name, function) in skipped:
                continue
            case = Case(part.path.name, function, "none")
            if reason := _why_not_comparable(part, programs):
                yield replace(case, reason=reason)
            elif calls := recorded.get((part, function)):
                yield replace(case, origin="data", calls=calls)
            else:
                case, spent = _synthetic(part, case, device, seed, budget)
                budget -= spent
                yield case


def title(case: Case, cases: Sequence[Case]) -> str:
    """The package, with the function if it has several."""
    is_alone = sum(other.package == case.package for other in cases) == 1
    return case.package if is_alone else f"function '{case.function}' of {case.package}"


def _why_not_comparable(part: Package, programs: Sequence[Function]) -> str | None:
    if others := [stage for stage in part.stages if not stage.functions]:
        return f"the executor cannot run its stage '{others[0].name}', a {others[0].kind} model"
    if any(op.type.startswith("random_") for program in programs for op in program.ops):
        return "it draws random numbers, which Core ML would draw differently"
    return None


def _synthetic(
    part: Package, case: Case, device: str, seed: int, budget: float
) -> tuple[Case, int]:
    """The case with its calls or its reason, and what that cost."""
    try:
        model = Model(part, case.function, device=device)
        if (cost := synthetic.cost(model)) > budget:
            return replace(case, origin="deferred", reason="it would take too long to run"), 0
        attempts = list(synthetic.attempts(model, seed))
    except InputError as error:
        return replace(case, reason=_first_sentence(error)), 0
    fault = ""
    for attempt in attempts:
        recorded: Calls = {}
        try:
            recorder = _Recorder(part, case.function, device, seed, recorded)
            with torch.no_grad():
                for inputs in attempt:
                    recorder.forward(inputs)
        except (InputError, MemoryError, torch.OutOfMemoryError) as error:
            fault = _first_sentence(error)
            continue
        calls = recorded[part, case.function]
        values = [output.values for call in calls for output in call.outputs.values()]
        if not any(v.dtype.kind == "f" and np.isnan(v).any() for v in values):
            return replace(case, origin="synthetic", calls=calls), cost
        fault = "an output is NaN"
    return replace(case, reason=f"it takes no synthetic input ({fault})"), cost


def _first_sentence(error: BaseException) -> str:
    return first_line(error).partition(". ")[0]
