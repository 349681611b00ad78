"""Runs whole samples. Calibration, the search and scoring see a model only as a `Runner`, so
they need not know how many calls a sample takes, or of which functions."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from torch import Tensor

from quantlab.mil.program import Op
from quantlab.runtime.executor import Executor, Weights
from quantlab.runtime.model import Model
from quantlab.support.errors import InputError
from quantlab.tasks.data.samples import Sample, array_digest


@dataclass(frozen=True)
class Rows:
    """An output too large to hold, whose rows are computed when they are asked for."""

    count: int
    compute: Callable[[slice], Tensor]

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, rows: slice) -> Tensor:
        return self.compute(rows)


Outputs = Mapping[str, Tensor | Rows]

Recorder = Callable[[Op, Sample, Mapping[str, Any]], None]
"""Is called with an op's arguments each time that a sample reaches the op."""


class Runner(Protocol):
    """`model` gives the package, device and precision."""

    @property
    def model(self) -> Model: ...

    @property
    def executors(self) -> Sequence[Executor]:
        """The executors that hold the model's decoded constants."""

    def run(self, sample: Sample, weights: Weights | None = None) -> Outputs:
        """The outputs, differentiable in `weights`."""

    def record_ops(
        self,
        samples: Sequence[Sample],
        ops: Collection[Op],
        record: Recorder,
        weights: Weights | None = None,
    ) -> Iterator[set[Op]]:
        """Record `ops` on all samples, and yield each as soon as all samples have passed it.

        Ops that the samples cannot reach may be left out. `weights` is read as the samples
        advance, so a caller may add the weight of an op that has just been yielded.
        """


class OneCall:
    """A sample is the inputs of one call. A subclass may make other `calls` of it, run each
    through this class's `run`, and join their outputs."""

    def __init__(self, model: Model) -> None:
        self.model = model

    @property
    def executors(self) -> Sequence[Executor]:
        return self.model.executors

    def calls(self, sample: Sample) -> list[Sample]:
        """The model's inputs for each call."""
        return [sample]

    def fed(self, sample: Sample) -> list[str]:
        """A digest of the tensors that each call gives the model."""
        features = self.model.input_features.items()
        return [
            array_digest({name: feature.accept(inputs.get(name)) for name, feature in features})
            for inputs in (call.load() for call in self.calls(sample))
        ]

    def run(self, sample: Sample, weights: Weights | None = None) -> Outputs:
        return tensor_outputs(self.model, prepare_sample(self.model, sample), weights)

    def record_ops(
        self,
        samples: Sequence[Sample],
        ops: Collection[Op],
        record: Recorder,
        weights: Weights | None = None,
    ) -> Iterator[set[Op]]:
        calls = [call for sample in samples for call in self.calls(sample)]
        values = [prepare_sample(self.model, call) for call in calls]
        return record_together(self.executors, values, calls, ops, record, weights)


def tensor_outputs(
    model: Model, values: Mapping[str, Any], weights: Weights | None
) -> dict[str, Tensor]:
    """The outputs that are tensors. A classifier's dictionary is given as its probabilities."""
    scores: dict[str, Tensor] = {}

    def keep(op: Op, arguments: Mapping[str, Any]) -> None:
        scores[list(op.outputs)[1]] = arguments["probabilities"]

    last_ops = (op for executor in model.executors for op in executor.function.block.ops)
    watchers = {op: partial(keep, op) for op in last_ops if op.type == "classify"}
    outputs = model.forward(values, weights, watchers) | scores
    return {name: value for name, value in outputs.items() if isinstance(value, Tensor)}


def release_constants(runner: Runner) -> None:
    for executor in runner.executors:
        executor.release_constants()


def whole(output: Tensor | Rows) -> Tensor:
    return output[:] if isinstance(output, Rows) else output


def prepare_sample(model: Model, sample: Sample) -> dict[str, Any]:
    """A sample's inputs as the model takes them. State starts at zero unless the sample sets it."""
    try:
        inputs, state = dict(sample.load()), model.make_state()
        for name in inputs.keys() & model.states.keys():
            state.write_state(name, inputs.pop(name))
        return model.prepare(inputs, state)
    except InputError as error:
        raise InputError(f"{sample.name}: {error}") from error


def record_together(
    stages: Sequence[Executor],
    values: list[dict[str, Any]],
    samples: Sequence[Sample],
    ops: Collection[Op],
    record: Recorder,
    weights: Weights | None = None,
    *,
    finish: bool = False,
) -> Iterator[set[Op]]:
    """Advance all samples from one of `ops` to the next, keeping only their live values.

    With `finish`, the last stage runs to its end too, and leaves its outputs in `values`.
    """
    wanted = set(ops)
    for index, executor in enumerate(stages):
        top = executor.function.block.ops
        # An op inside a branch or loop may run any number of times, so it is watched instead.
        nested = wanted.intersection(executor.function.ops).difference(top)
        executions = [
            executor.start(inputs, weights, {op: partial(record, op, sample) for op in nested})
            for inputs, sample in zip(values, samples, strict=True)
        ]
        # Holding a state here would keep a whole cache for each sample until the end.
        read_later = {name for stage in stages[index + 1 :] for name in stage.function.inputs}
        for inputs in values:
            for name in inputs.keys() - read_later:
                del inputs[name]
        for op in top:
            if passed := wanted.intersection(op.walk()):
                for execution, sample in zip(executions, samples, strict=True):
                    if op in wanted:
                        execution.run_to(op)
                        execution.set_aside()
                        record(op, sample, execution.run_to(op))
                    else:
                        execution.run_through(op)
                        execution.set_aside()
                executor.release_constants()
                yield passed
        if finish or executor is not stages[-1]:
            for inputs, execution in zip(values, executions, strict=True):
                inputs |= execution.finish()
