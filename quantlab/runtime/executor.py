"""Runs one function of an ML Program in torch.

Ops are pure and differentiable, and a caller can put its own tensors in place of any constants.
An `Execution` can stop before any op and go on later. It holds only the values that an op still
to run will read, so that many can be kept at once.
"""

from collections import ChainMap, Counter
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from quantlab.mil.constexpr import DECODERS, constant_value
from quantlab.mil.program import Argument, Block, Function, Op
from quantlab.mil.values import ValueType
from quantlab.runtime.fused_attention import fused_attentions
from quantlab.runtime.graph import reads
from quantlab.runtime.half import round_to_half
from quantlab.runtime.names import PRECISIONS
from quantlab.runtime.ops import OPS
from quantlab.runtime.ops.quantization import straight_through
from quantlab.runtime.quantizers import activation_codes, is_quantizer
from quantlab.runtime.recompute import advance_in_blocks, step_bytes
from quantlab.runtime.signatures import Adapter, as_is, as_sequence, signature_of
from quantlab.runtime.state import StateCell
from quantlab.runtime.store import Store, kept
from quantlab.runtime.tensors import carrier, to_value
from quantlab.support.errors import InputError, first_line, unknown

# What torch and NumPy raise for operands of the wrong shape, kind or range.
_REFUSALS = (RuntimeError, ValueError, IndexError, TypeError, AttributeError, OverflowError)

_LARGEST_TRANSPOSED = 2**21
"""A CPU multiplies a few percent faster by a matrix that is held column by column. A larger one
is slow to transpose, and may be decoded again for each sample."""

Weights = Mapping[Op, Tensor]
"""Tensors that stand in for the results of constant ops."""

Watchers = Mapping[Op, Callable[[Mapping[str, Any]], None]]
"""Functions that are shown an op's arguments each time that it is about to run."""

Observer = Callable[[Mapping[str, Any], Tensor], object]
"""Is shown an op's arguments and then its result, on which it may ask for a gradient."""

_observers: ContextVar[Mapping[Op, Observer] | None] = ContextVar("observers", default=None)
_steering: ContextVar["Callable[[Execution], None] | None"] = ContextVar("steering", default=None)


@contextmanager
def _set(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


observed = partial(_set, _observers)
"""Observe ops in every execution that starts inside, however a runner makes its calls. Work that
it does with gradients off, such as decoding a transcript to follow, is not observed."""

steered = partial(_set, _steering)
"""Hand each unwatched execution to a function before it finishes, however a runner calls it."""


@dataclass(frozen=True)
class Instruction:
    """An op made ready: `fixed` arguments are the same on every run, `bound` ones looked up."""

    op: Op
    function: Callable[..., Any]
    fixed: Mapping[str, Any]
    bound: Sequence[tuple[str, Adapter, tuple[Argument, ...]]]
    last_reads: Sequence[str]


class Executor:
    """A function prepared to run. Making one names any op that is lacking, before any work.

    Executors of parts of one function decode each constant once if they are `beside` its own.
    If it `fuses`, spelt-out attention runs as one op in fp32.
    """

    def __init__(
        self,
        function: Function,
        device: torch.device,
        precision: str = "fp32",
        beside: "Executor | None" = None,
        fuses: bool = True,
    ) -> None:
        if precision not in PRECISIONS:
            raise unknown("precision", precision, PRECISIONS)
        _check_ops(function)
        self.function, self.device, self.precision = function, device, precision
        self._fuses = fuses and precision == "fp32"
        self.codes = activation_codes(function)
        self.steps: dict[Block, list[Instruction]] = {}
        self._constants: Store = Store() if beside is None else beside._constants
        self._whole: Function = function if beside is None else beside._whole
        self._prepare(function.block)

    def start(
        self,
        inputs: Mapping[str, Any],
        weights: Weights | None = None,
        watchers: Watchers | None = None,
    ) -> "Execution":
        """An execution that stands before the first op."""
        return Execution(self, inputs, {} if weights is None else weights, watchers or {})

    def unfused(self) -> "Executor":
        """An executor of the same function, with a step for each op."""
        return Executor(self.function, self.device, "fp32", self, False) if self._fuses else self

    def constant(self, argument: Argument) -> Any:
        """A constant's value, decoded on first use and kept while the store has room."""
        return self._constants.get(argument, partial(self._decoded, argument))

    @cached_property
    def step_bytes(self) -> tuple[list[int], list[int]]:
        return step_bytes(self)

    def release_constants(self) -> None:
        """Free the decoded constants. Any that is needed again is decoded again."""
        self._constants.clear()

    def _decoded(self, argument: Argument) -> Any:
        array = constant_value(self.function, argument)
        if array is None:
            raise KeyError(f"'{argument}' is not live at this point of the execution")
        value = to_value(array, self.device)
        is_small = self.device.type == "cpu" and array.size < _LARGEST_TRANSPOSED
        return value.T.contiguous().T if is_small and self._is_linear_weight(argument) else value

    def _is_linear_weight(self, argument: Argument) -> bool:
        uses = self._whole.consumers(argument) if isinstance(argument, str) else []
        return {(op.type, parameter) for op, parameter in uses} == {("linear", "weight")}

    def _prepare(self, block: Block) -> None:
        is_fused = self._fuses and block is self.function.block
        fused = fused_attentions(self.function) if is_fused else {}
        replaced = {op for attention in fused.values() for op in attention.inner}
        ops = [op for op in block.ops if not op.is_constant and op not in replaced]
        local = {name for op in ops for name in op.outputs} | set(block.inputs)
        if block is self.function.block:
            local |= set(self.function.inputs)
        needed = set(block.outputs)
        steps = []
        for op in reversed(ops):
            runs = fused[op].op if op in fused else op
            touched = {*reads(runs), *op.outputs} & local
            step = self._step(runs, sorted(touched - needed))
            steps.append(replace(step, function=fused[op]) if op in fused else step)
            needed |= touched
            for inner in op.blocks:
                self._prepare(inner)
        self.steps[block] = steps[::-1]

    def _step(self, op: Op, last_reads: list[str]) -> Instruction:
        signature = signature_of(OPS[op.type])
        if extra := op.inputs.keys() - signature.adapters.keys():
            raise InputError(f"the {op} has the unknown parameter '{min(extra)}'.")
        if missing := signature.required - {name for name, a in op.inputs.items() if a}:
            raise InputError(f"the {op} lacks its parameter '{min(missing)}'.")
        context = {"os": self.function.os, "device": self.device, "name": op.output}
        fixed = {name: value for name, value in context.items() if name in signature.supplied}
        bound = []
        for name, arguments in op.inputs.items():
            adapter = signature.adapters[name]
            if not arguments:
                continue
            takes_tensors = adapter in (as_is, as_sequence)
            value = None if takes_tensors else constant_value(self.function, arguments[0])
            if value is None:
                bound.append((name, adapter, arguments))
                continue
            try:
                fixed[name] = adapter([value])
            except ValueError as error:
                raise InputError(f"the {op} needs one value for '{name}'.") from error
        kernel = OPS[op.type]
        if is_quantizer(self.function, op):
            kernel = partial(straight_through, kernel)
        return Instruction(op, kernel, fixed, bound, last_reads)


class Execution:
    """One run of a function on one sample. `values` are the live variables.

    `note_constant` is shown each constant that an op reads, and a function that reads it again.
    """

    def __init__(
        self, executor: Executor, inputs: Mapping[str, Any], weights: Weights, watchers: Watchers
    ) -> None:
        self.executor, self._function = executor, executor.function
        self._weights, self.watchers = weights, watchers
        self.observers = _observers.get() or {}
        self._steps = executor.steps[executor.function.block]
        self._emptied: dict[str, str] = {}
        self.position = 0
        self.note_constant: Callable[[Any, Callable[[], Any]], None] | None = None
        # In a pipeline, one stage's integer output may be the next one's float input.
        self.values: dict[str, Any] = {
            name: _carried(inputs[name], declared)
            for name, declared in self._function.inputs.items()
        }

    def run_to(self, op: Op) -> dict[str, Any]:
        """Run up to an op of the top block, and return the arguments that it will be given."""
        stop = next(i for i in range(self.position, len(self._steps)) if self._steps[i].op is op)
        self.advance(stop)
        return self._arguments(self._steps[stop], self.values)

    def run_through(self, op: Op) -> None:
        """Run up to and including an op of the top block."""
        self.run_to(op)
        self.advance(self.position + 1)

    def finish(self) -> dict[str, Any]:
        """Run the remaining ops, and return the function's outputs."""
        if (steer := _steering.get()) is not None and not self.watchers:
            steer(self)
        if torch.is_grad_enabled():
            advance_in_blocks(self)
        self.advance(len(self._steps))
        return {name: self._value(name, self.values) for name in self._function.block.outputs}

    def set_aside(self) -> None:
        """Hold the live values within the store's room, while other executions take their turns."""
        for name, value in self.values.items():
            if isinstance(value, StateCell):
                value.value = kept(value.value)
            self.values[name] = kept(value)

    def advance(self, stop: int) -> None:
        while self.position < stop:
            self._run(self._steps[self.position], self.values)
            self.position += 1

    def _value(self, argument: Argument, scope: Mapping[str, Any]) -> Any:
        if isinstance(argument, str) and argument in scope:
            return scope[argument]
        read = partial(_constant, self.executor, self._weights, argument)
        value = read()
        if self.note_constant is not None:
            self.note_constant(value, read)
        return value

    def _arguments(self, step: Instruction, scope: MutableMapping[str, Any]) -> dict[str, Any]:
        arguments = dict(step.fixed)
        for name, adapter, bound in step.bound:
            arguments[name] = adapter([self._value(argument, scope) for argument in bound])
        if step.op.blocks:
            arguments["blocks"] = [partial(self._call, block, scope) for block in step.op.blocks]
        return arguments

    def _call(self, block: Block, outer: MutableMapping[str, Any], *inputs: Any) -> tuple[Any, ...]:
        scope = ChainMap(dict(zip(block.inputs, inputs, strict=True)), outer)
        for step in self.executor.steps[block]:
            self._run(step, scope)
        return tuple(self._value(name, scope) for name in block.outputs)

    def _run(self, step: Instruction, scope: MutableMapping[str, Any]) -> None:
        op = step.op
        try:
            arguments = self._arguments(step, scope)
            if op in self.watchers:
                self.watchers[op](arguments)
            result = step.function(**arguments)
            results = () if result is None else result if isinstance(result, tuple) else (result,)
            outputs = list(zip(op.outputs.items(), results, strict=True))
        except (InputError, torch.OutOfMemoryError):
            raise
        except _REFUSALS as error:
            blame = f"the {op} cannot run on this input"
            if cause := self._cause_of_empty(op):
                blame = f"{cause} on this input, and the {op} then cannot run"
            raise InputError(f"{blame}: {first_line(error)}.") from error
        for (name, declared), value in outputs:
            # Integers cannot carry a gradient, so activation codes that need one stay floats.
            if name not in self.executor.codes or not value.requires_grad:
                value = _carried(value, declared)
            if isinstance(value, Tensor) and not value.numel():
                own = f"the {op} makes an empty tensor of shape {list(value.shape)}"
                self._emptied[name] = self._cause_of_empty(op) or own
            elif self._emptied:
                self._emptied.pop(name, None)
            is_half = self.executor.precision == "fp16" and declared.dtype.name == "fp16"
            if is_half and isinstance(value, Tensor):
                value = round_to_half(value, op, self._function, arguments.values())
            if op in self.observers and torch.is_grad_enabled():
                self.observers[op](arguments, value)
            scope[name] = value
        for name in step.last_reads:
            del scope[name]

    def _cause_of_empty(self, op: Op) -> str | None:
        """Say which op first made an empty operand of this one. An empty tensor may be valid."""
        return next((self._emptied[name] for name in op.reads() if name in self._emptied), None)


def _constant(executor: Executor, weights: Weights, argument: Argument) -> Any:
    producer = executor.function.producers.get(argument) if isinstance(argument, str) else None
    is_replaced = producer is not None and producer in weights
    return weights[producer] if producer and is_replaced else executor.constant(argument)


def _carried(value: Any, declared: ValueType) -> Any:
    return value.to(carrier(declared.dtype)) if isinstance(value, Tensor) else value


def _check_ops(function: Function) -> None:
    known = OPS.keys() | DECODERS.keys()
    lacking = Counter(op.type for op in function.ops if op.type not in known)
    if lacking:
        listed = ", ".join(f"{name} ({count}x)" for name, count in sorted(lacking.items()))
        raise InputError(
            f"function '{function.name}' uses ops that quantlab cannot run: {listed}. It can "
            "still be quantized without data, by `quantlab quantize`."
        )
