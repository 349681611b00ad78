"""A package loaded for running: NumPy in and out, like coremltools' `MLModel`."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch

from quantlab.mil.package import Package, Stage, pipeline_of
from quantlab.mil.program import Function
from quantlab.mil.read import read_package
from quantlab.mil.values import ValueType
from quantlab.runtime.executor import Executor, Watchers, Weights
from quantlab.runtime.features import Feature, Shapes, read_feature
from quantlab.runtime.intermediates import also_returning, check_names, named_values
from quantlab.runtime.state import State
from quantlab.runtime.tensors import keep_freed_memory, pick_device, to_tensor
from quantlab.support.errors import InputError, nearest, unknown, warn


class Model:
    """One function of a package. A pipeline has an executor per stage, run in order.

    For a pipeline, `function` may name one stage to run alone. With `leading_programs`, a pipeline
    that has a stage of another kind is run up to that stage, and returns what its programs do.

    `inputs` (which leaves out `states`) and `outputs` give the types that the program declares.

    A model of several packages has none of its own: a task runs its `parts`, by name.
    """

    runs_whole = False
    """True where only `forward` may compute, so that no op is run apart from the rest."""

    def __init__(
        self,
        package: Package,
        function: str | None = None,
        precision: str = "fp32",
        device: str = "auto",
        *,
        leading_programs: bool = False,
    ) -> None:
        self.package, self.function, self.precision = package, function, precision
        self.device = pick_device(device)
        keep_freed_memory()
        parts = package.parts if len(package.parts) > 1 else {}
        if parts and function is not None:
            raise InputError(
                "a model of several packages runs each one's default function; remove `function` "
                "or --function, or give one package."
            )
        self.parts = {name: Model(part, None, precision, device) for name, part in parts.items()}
        chosen = [] if self.parts else _choose(package, function, leading_programs)
        self.executors: list[Executor] = [
            *(Executor(program, self.device, precision) for _, program in chosen),
            *(executor for part in self.parts.values() for executor in part.executors),
        ]
        self.states: dict[str, ValueType] = {}
        self.input_features: dict[str, Feature] = {}
        self.output_features: dict[str, Feature] = {}
        for stage, program in chosen:
            self._add_features(stage, program)
        if len(chosen) == len(package.stages) and pipeline_of(package.spec) is not None:
            self._keep_pipeline_outputs()
        self.inputs = {name: feature.type for name, feature in self.input_features.items()}
        self.outputs = {name: feature.type for name, feature in self.output_features.items()}
        self._origin = package.path.resolve()
        self._returning: dict[tuple[str, ...], list[Executor]] = {}

    @property
    def backend(self) -> str:
        return f"quantlab-torch-{self.device.type}"

    @cached_property
    def values(self) -> dict[str, ValueType]:
        """The type of each value that `predict` can return, in the order that they are made."""
        return named_values([executor.function for executor in self.executors]) | self.outputs

    def with_function(self, function: str) -> "Model":
        return Model(self.package, function, self.precision, self.device.type)

    def input_shapes(self, name: str) -> Shapes:
        """An input's default shape, and the enumerated shapes or ranges that it allows."""
        if name not in self.input_features:
            raise self._unknown_input(name)
        return self.input_features[name].shapes

    def make_state(self) -> State:
        """A state of zeros, to pass to each `predict` of one sequence."""
        return State(self.states, self.device, self._origin)

    def prepare(self, inputs: Mapping[str, Any], state: State | None = None) -> dict[str, Any]:
        """Check a caller's inputs, and turn them into what `forward` takes.

        The state's own cells are among the values, so `forward` updates the state.
        """
        self._check_names(inputs)
        self._check_state(state)
        values = {
            name: to_tensor(feature.accept(inputs.get(name)), self.device)
            for name, feature in self.input_features.items()
        }
        return values | {name: state.cells[name] for name in self.states if state}

    def forward(
        self,
        values: Mapping[str, Any],
        weights: Weights | None = None,
        watchers: Watchers | None = None,
    ) -> dict[str, Any]:
        """Run on prepared inputs. The outputs are tensors, differentiable in `weights`."""
        known = dict(values)
        for executor in self.executors:
            known |= executor.start(known, weights, watchers).finish()
        return {name: known[name] for name in self.outputs}

    def predict(
        self,
        inputs: Mapping[str, Any],
        state: State | None = None,
        *,
        outputs: str | Iterable[str] | None = None,
    ) -> dict[str, Any]:
        """Run on arrays or PIL images. If it fails, the state is left as it was.

        `outputs` names any of `values` to return, in place of the model's own outputs.
        """
        values = self.prepare(inputs, state)
        # A tensor made in inference mode would linger in the state, and bar gradients later.
        mode = torch.no_grad() if self.states else torch.inference_mode()
        with mode, (state or self.make_state()).restored_on_failure():
            if outputs is not None:
                return self._named(values, outputs)
            return {
                name: self.output_features[name].present(value, copy=not self._is_unshared(name))
                for name, value in self.forward(values).items()
            }

    def release_constants(self) -> None:
        """Free the decoded constants. Any that is needed again is decoded again."""
        for executor in self.executors:
            executor.release_constants()

    def _named(self, values: Mapping[str, Any], asked: str | Iterable[str]) -> dict[str, Any]:
        """The whole model runs, so a state moves on as it does in any other call."""
        if self.runs_whole:
            raise InputError("Core ML returns only a model's outputs; remove `outputs`.")
        is_one = isinstance(asked, str) or not isinstance(asked, Iterable)
        names = tuple(dict.fromkeys(map(str, [asked] if is_one else asked)))
        check_names(names, self.values, [executor.function for executor in self.executors])
        if names not in self._returning:
            inner = [name for name in names if name not in self.outputs]
            self._returning = {names: [also_returning(each, inner) for each in self.executors]}
        known = dict(values)
        for executor in self._returning[names]:
            known |= executor.start(known).finish()
        features = {name: read_feature(name, self.values[name], []) for name in names}
        return {n: self.output_features.get(n, features[n]).present(known[n]) for n in names}

    def _is_unshared(self, output: str) -> bool:
        """Whether an output is a new tensor that nothing else reads, as logits are."""
        function = self.executors[-1].function
        producer = function.producers.get(output) if output in function.block.outputs else None
        return producer is not None and producer.type == "linear" and not function.consumers(output)

    def _add_features(self, stage: Stage, function: Function) -> None:
        described = stage.description(function.name)
        # What a pipeline says of its own inputs goes before what its stages say.
        inputs = [*self.package.spec.description.input, *described.input]
        for name, declared in function.inputs.items():
            if declared.kind == "state":
                self.states[name] = declared
            elif name not in self.output_features and name not in self.input_features:
                self.input_features[name] = read_feature(name, declared, inputs)
        for name in function.block.outputs:
            self.output_features[name] = read_feature(name, function.types[name], described.output)

    def _keep_pipeline_outputs(self) -> None:
        available = self.input_features | self.output_features
        self.output_features = {}
        for feature in self.package.spec.description.output:
            if feature.name not in available:
                raise InputError(f"no stage of the pipeline makes its output '{feature.name}'.")
            self.output_features[feature.name] = available[feature.name]

    def _check_names(self, inputs: Mapping[str, Any]) -> None:
        if not isinstance(inputs, Mapping):
            raise InputError(f"pass the inputs as a dictionary by name. {self._expected()}")
        # A pipeline may have inputs that only a stage which is left out reads.
        described = {feature.name for feature in self.package.spec.description.input}
        for name in inputs:
            if name in self.states:
                raise InputError(f"'{name}' is a state; set it with state.write_state().")
            if name not in self.input_features and name not in described:
                raise self._unknown_input(name)
        for name, feature in self.input_features.items():
            if inputs.get(name) is None and feature.default is None:
                raise InputError(f"the input '{name}' is missing. {self._expected()}")

    def _check_state(self, state: State | None) -> None:
        if state is None:
            if self.states:
                raise InputError(
                    f"the model keeps state ({', '.join(self.states)}); make one with "
                    "`state = model.make_state()` and pass `state=state`."
                )
        elif not (
            isinstance(state, State)
            and (state.origin, state.device) == (self._origin, self.device)
            and self.states.items() <= state.types.items()
        ):
            raise InputError(
                "the state was not made for this model; use this model's `make_state()`."
            )

    def _unknown_input(self, name: object) -> InputError:
        guess = f"; did you mean '{nearest(str(name), self.inputs)}'?" if self.inputs else "."
        return InputError(f"unknown input '{name}'{guess} {self._expected()}")

    def _expected(self) -> str:
        listed = ", ".join(map(str, self.input_features.values()))
        return f"The model expects: {listed or 'no inputs'}."


def load(
    path: str | Path, function: str | None = None, precision: str = "fp32", device: str = "auto"
) -> Model:
    """Load a Core ML model, a package or a compiled one, to run it on this machine."""
    return Model(read_package(path), function, precision, device)


def _choose(
    package: Package, function: str | None, leading_programs: bool
) -> list[tuple[Stage, Function]]:
    """The stages to run, in order, each with its function."""
    if pipeline_of(package.spec) is None:
        return [(package.stages[0], _function_of(package.stages[0], function))]
    programs = {stage.name: stage for stage in package.stages if stage.functions}
    if function not in (None, "main", *programs):
        raise unknown("program stage", function, programs)
    stages = [programs[function]] if function in programs else _runnable(package, leading_programs)
    return [(stage, _function_of(stage, None)) for stage in stages]


def _function_of(stage: Stage, name: str | None) -> Function:
    name = stage.default_function if name is None else name
    if name not in stage.functions:
        raise unknown("function", name, stage.functions)
    return stage.functions[name]


def _runnable(package: Package, leading_programs: bool) -> list[Stage]:
    leading = list(takewhile(lambda stage: stage.functions, package.stages))
    rest = package.stages[len(leading) :]
    if rest and not (leading_programs and leading):
        choices = " or ".join(f'function="{s.name}"' for s in package.stages if s.functions)
        raise InputError(
            f"the stage '{rest[0].name}' of {package.path} is a {rest[0].kind} model, not an ML "
            f"Program, so quantlab cannot run the whole pipeline; {choices} runs one program stage."
        )
    if rest:
        left_out = ", ".join(f"'{stage.name}' ({stage.kind})" for stage in rest)
        warn(
            f"only the leading program stages of {package.path.name} are run; their outputs "
            f"stand for the pipeline's. Left out: {left_out}."
        )
    return leading
