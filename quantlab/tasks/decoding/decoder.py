"""Running a window of tokens through a decoder that takes one token a call."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantlab.mil.program import Op
from quantlab.runtime.batching import BatchedExecutor, batch_positions
from quantlab.runtime.cache_writes import UnbatchableError
from quantlab.runtime.executor import Watchers, Weights
from quantlab.runtime.model import Model
from quantlab.runtime.repeated import Repeated
from quantlab.runtime.tensors import to_tensor
from quantlab.support.errors import InputError, warn
from quantlab.tasks.data.samples import Sample
from quantlab.tasks.runner import Outputs, Recorder, Rows, record_together
from quantlab.tasks.step_interface import StepInterface, slot_axis
from quantlab.tasks.step_masks import input_shape, zero_inputs

_TOLERANCE = 1e-3
"""Of the logits' range. Sums taken in another order differ by a hundredth of this or less."""

TokensOf = Callable[[Sample], np.ndarray]

Given = Mapping[str, Tensor]
"""The values of an interface's `given` inputs."""

Stepper = Callable[[int, int], Tensor]
"""From the next token and its position to the logits that follow it."""


class SteppedDecoder:
    """A call for each token, as a device makes them. Its one output is named `logits`."""

    def __init__(self, model: Model, interface: StepInterface, tokens_of: TokensOf) -> None:
        self.model = model
        self.executors = model.executors
        self._interface = interface
        self._tokens_of = tokens_of
        self._repeated = Repeated(model, interface.given)

    def run(self, sample: Sample, weights: Weights | None = None) -> Outputs:
        tokens = self._tokens_of(sample)
        return {"logits": self.logits(tokens, range(len(tokens)), weights)}

    def logits(
        self,
        tokens: np.ndarray,
        positions: Sequence[int],
        weights: Weights | None = None,
        given: Given | None = None,
    ) -> Rows:
        """[positions, vocabulary]"""
        rows = list(map(self.stepper(weights, given=given), tokens.tolist(), positions))
        return Rows(len(rows), lambda part: torch.stack(rows[part]))

    def record_ops(
        self,
        samples: Sequence[Sample],
        ops: Collection[Op],
        record: Recorder,
        weights: Weights | None = None,
        given: Sequence[Given] = (),
    ) -> Iterator[set[Op]]:
        """Each step needs all layers of the one before, so all ops are yielded at the end."""
        for sample, own in zip_longest(samples, given):
            step = self.stepper(weights, {op: partial(record, op, sample) for op in ops}, given=own)
            with torch.no_grad():
                for position, token in enumerate(self._tokens_of(sample).tolist()):
                    step(token, position)
        self.model.release_constants()
        yield set(ops)

    def stepper(
        self,
        weights: Weights | None = None,
        watchers: Watchers | None = None,
        *,
        given: Given | None = None,
    ) -> Stepper:
        """The real steps of one sequence, from empty caches."""
        values, call = self._first_values(), self._repeated.start(given or {}, weights, watchers)
        caches = [(n, o, slot_axis(self.model, n, o)) for n, o in self._interface.caches.items()]

        def step(token: int, position: int) -> Tensor:
            now = self._by_position(np.array([token]), [position])
            outputs = call(values | {name: value[0] for name, value in now.items()})
            for name, output, axis in caches:
                new = outputs[output]
                if axis is not None:
                    slot = position % values[name].shape[axis]
                    new = values[name].slice_scatter(new, axis, slot, slot + 1)
                values[name] = new
            return outputs[self._interface.logits].flatten()

        return step

    def _first_values(self) -> dict[str, Any]:
        """Empty caches, and the defaults of optional inputs that are not caches."""
        return zero_inputs(self.model) | {
            name: to_tensor(feature.accept(None), self.model.device)
            for name, feature in self.model.input_features.items()
            if feature.default is not None and name not in self._interface.caches
        }

    def _by_position(self, tokens: np.ndarray, positions: Sequence[int]) -> dict[str, Tensor]:
        """The inputs that change, with the positions on a new first axis."""
        interface, device = self._interface, self.model.device
        at = torch.tensor(positions, dtype=torch.int32, device=device)
        values = {name: at + first for name, first in interface.counters.items()}
        values[interface.tokens] = to_tensor(tokens, device)
        shaped = {n: v.reshape(-1, *input_shape(self.model, n)) for n, v in values.items()}
        return shaped | {name: mask.at(at) for name, mask in interface.masks.items()}


class BatchedDecoder(SteppedDecoder):
    """All positions at once. Making one raises `UnbatchableError` for an unknown pattern."""

    def __init__(self, model: Model, interface: StepInterface, tokens_of: TokensOf) -> None:
        super().__init__(model, interface, tokens_of)
        if len(model.executors) > 1:
            raise UnbatchableError("it is a pipeline")
        plain = model.executors[0]
        batching = batch_positions(
            plain.function,
            tokens=interface.tokens,
            by_position=[*interface.counters, *interface.masks],
            caches=[*interface.caches, *model.states],
            logits=interface.logits,
            window=interface.length,
            fuse=model.precision == "fp32",
        )
        self._varying = batching.varying
        self._body = BatchedExecutor(batching.body, batching, plain)
        self._tail = BatchedExecutor(batching.tail, batching, plain)

    def logits(
        self,
        tokens: np.ndarray,
        positions: Sequence[int],
        weights: Weights | None = None,
        given: Given | None = None,
    ) -> Rows:
        inputs = {**self._first_values(), **self._by_position(tokens, positions), **(given or {})}
        hidden = self._body.start(inputs, weights).finish()

        def compute(rows: slice) -> Tensor:
            part = {n: v[rows] if n in self._varying else v for n, v in hidden.items()}
            logits = self._tail.start(part, weights).finish()[self._interface.logits]
            return logits.reshape(len(logits), -1)

        return Rows(len(tokens), compute)

    def record_ops(
        self,
        samples: Sequence[Sample],
        ops: Collection[Op],
        record: Recorder,
        weights: Weights | None = None,
        given: Sequence[Given] = (),
    ) -> Iterator[set[Op]]:
        texts = map(self._tokens_of, samples)
        values = [self._first_values() | self._by_position(t, range(len(t))) for t in texts]
        for inputs, own in zip(values, given, strict=False):
            inputs |= own
        return record_together([self._body, self._tail], values, samples, ops, record, weights)


def decoder(model: Model, interface: StepInterface, tokens_of: TokensOf) -> SteppedDecoder:
    """Batched if that gives what real steps give; else stepped, with a warning."""
    if model.runs_whole:
        return SteppedDecoder(model, interface, tokens_of)
    try:
        batched = BatchedDecoder(model, interface, tokens_of)
        if model.precision == "fp32":
            _check(batched, interface, tokens_of)
        else:
            # Rounding would amplify the last bits, in which the two may differ.
            exact = Model(model.package, model.function, "fp32", model.device.type)
            _check(BatchedDecoder(exact, interface, tokens_of), interface, tokens_of)
    except UnbatchableError as error:
        warn(
            f"the positions of this model cannot be batched, as {error}. It is run one token at "
            "a time, which is right but slow; a shorter `context` helps."
        )
        return SteppedDecoder(model, interface, tokens_of)
    finally:
        model.release_constants()
    return batched


def _check(batched: BatchedDecoder, interface: StepInterface, tokens_of: TokensOf) -> None:
    """A few steps from all over the window. The slots between them stay empty in both runs."""
    last = interface.length - 1
    positions = sorted({0, 1, min(2, last), last // 2, last})
    model, generator = batched.model, np.random.default_rng(0)
    tokens = generator.integers(interface.vocabulary, size=len(positions))
    given = {
        name: to_tensor(generator.standard_normal(input_shape(model, name), "f"), model.device)
        for name in interface.given
    }
    with torch.no_grad():
        try:
            actual = batched.logits(tokens, positions, given=given)[:]
        except UnbatchableError:
            raise
        except InputError as error:
            raise UnbatchableError(str(error).rstrip(".")) from error
        expected = SteppedDecoder(model, interface, tokens_of).logits(
            tokens, positions, given=given
        )[:]
    # A model may rule a token out with a huge negative logit, which must not set the scale.
    scale = (expected.amax(1) - expected.median(1).values).max().item()
    if not torch.allclose(actual, expected, rtol=1e-5, atol=_TOLERANCE * scale):
        raise UnbatchableError("batching gives other logits than real steps do")
