"""A decoder with no cache, which takes a window of tokens beside an encoder's outputs."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from quantlab.mil.program import Op
from quantlab.runtime.executor import Weights
from quantlab.runtime.graph import downstream
from quantlab.runtime.model import Model
from quantlab.runtime.repeated import Repeated
from quantlab.runtime.tensors import to_tensor
from quantlab.support.errors import InputError
from quantlab.tasks.data.samples import Padding, Sample
from quantlab.tasks.decoding.decoder import Given, Stepper, TokensOf
from quantlab.tasks.runner import Recorder, record_together
from quantlab.tasks.step_interface import table_rows
from quantlab.tasks.step_masks import input_shape

_WHISPER_LENGTH = 448
"""The limit of a window whose range has none."""


class UncachedDecoder:
    """Has `SteppedDecoder`'s methods. Its one input that is not `given` takes the tokens."""

    def __init__(self, model: Model, given: Collection[str], tokens_of: TokensOf) -> None:
        self._model = model
        self._tokens_of = tokens_of
        (self._tokens,) = (name for name in model.inputs if name not in given)
        shape, shapes = input_shape(model, self._tokens), model.input_shapes(self._tokens)
        self._lengths: Sequence[int] = sorted(s[-1] for s in shapes.enumerated) or [shape[-1]]
        if shapes.ranges:
            low, high = shapes.ranges[-1]
            self._lengths = range(max(low, 1), (high or _WHISPER_LENGTH) + 1)
        self.length = self._lengths[-1]
        rows = table_rows(model.executors[0].function, self._tokens)
        widths = {name: (kind.shape or (None,))[-1] for name, kind in model.outputs.items()}
        found = [(name, width) for name, width in widths.items() if width and width in rows]
        if len(found) != 1 or math.prod(shape[:-1]) != 1 or self.length < 2:
            raise InputError(
                f"{model.package.path.name} has no cache, so it must take a window of tokens as "
                "[1, length] and return logits as [1, length, vocabulary]; convert it so, or give "
                "quantlab the Hugging Face model."
            )
        self._logits, self.vocabulary = found[0]
        self._repeated = Repeated(model, given)

    def logits(
        self, tokens: np.ndarray, positions: Sequence[int], weights: Weights | None, given: Given
    ) -> Tensor:
        outputs = self._model.forward({**given, **self._window(tokens)}, weights)
        return outputs[self._logits].reshape(-1, self.vocabulary)[list(positions)]

    def stepper(self, weights: Weights | None, *, given: Given) -> Stepper:
        call, tokens = self._repeated.start(given, weights), list[int]()

        def step(token: int, position: int) -> Tensor:
            tokens.append(token)
            logits = call(self._window(np.array(tokens)))[self._logits]
            return logits.reshape(-1, self.vocabulary)[position].clone()

        return step

    def record_ops(
        self,
        samples: Sequence[Sample],
        ops: Collection[Op],
        record: Recorder,
        weights: Weights | None,
        given: Sequence[Given],
    ) -> Iterator[set[Op]]:
        texts = [self._tokens_of(sample) for sample in samples]
        values = [{**own, **self._window(text)} for own, text in zip(given, texts, strict=True)]
        padded = [
            replace(sample, padding=Padding(len(text), self._fitting(len(text))))
            for sample, text in zip(samples, texts, strict=True)
        ]
        by_token = downstream(self._model.executors[0].function, [self._tokens])
        seen = partial(_record_unpadded_frames, record, by_token)
        return record_together(self._model.executors, values, padded, ops, seen, weights)

    def _fitting(self, count: int) -> int:
        return next(length for length in self._lengths if length >= count)

    def _window(self, tokens: np.ndarray) -> dict[str, Tensor]:
        """The decoder is causal, so padding at the end changes nothing before it."""
        padded = np.pad(tokens, (0, self._fitting(len(tokens)) - len(tokens)), mode="edge")
        shape = (*input_shape(self._model, self._tokens)[:-1], -1)
        return {self._tokens: to_tensor(padded.reshape(shape), self._model.device)}


def _record_unpadded_frames(
    record: Recorder, by_token: Collection[str], op: Op, sample: Sample, values: Mapping[str, Any]
) -> None:
    """The window's padding does not apply to what is computed from the encoder alone."""
    record(op, sample if op.output in by_token else replace(sample, padding=None), values)
