"""Whisper's networks, recognised by their inputs and outputs whatever they are called."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import permutations
from typing import Any

import numpy as np
from torch import Tensor

from quantlab.mil.program import Op
from quantlab.runtime.executor import Weights
from quantlab.runtime.model import Model
from quantlab.support.errors import InputError, warn
from quantlab.tasks.calls import input_shape, signature
from quantlab.tasks.data.samples import Sample
from quantlab.tasks.decoding.checks import batch_if_alike, checked_interface
from quantlab.tasks.decoding.decoder import Decoder, Feeder, Given
from quantlab.tasks.decoding.sizes import LONGEST
from quantlab.tasks.names import Names
from quantlab.tasks.runner import Recorder, record_together

_WHISPER_LENGTH = 448
"""The limit of a window whose range has none."""


class EncoderDecoder:
    """`shape` is that of the encoder's spectrogram, and `length` the most tokens that the decoder
    holds. `names` holds a recipe's names for a cached decoder's inputs and outputs.

    If a third package makes the spectrogram, `audio` is the length that it takes, and the model
    hears audio in place of spectrograms.
    """

    def __init__(self, model: Model, names: Names | None = None) -> None:
        self._hearing, self._decoder_model, self._links = find_parts(model)
        self._stages = [executor for part in self._hearing for executor in part.executors]
        self.executors = [*self._stages, *self._decoder_model.executors]
        shapes = [input_shape(part, *part.inputs) for part in self._hearing]
        self.shape, self.audio = shapes[-1], math.prod(shapes[0]) if shapes[1:] else None
        part = self._decoder_model
        self._decoder = Decoder(part, checked_interface(part, names, self._links))
        batch_if_alike(self._decoder)
        self.length = _WHISPER_LENGTH if self._decoder.length == LONGEST else self._decoder.length
        self.vocabulary = self._decoder.vocabulary

    def encode(self, heard: np.ndarray, weights: Weights | None = None) -> Given:
        """The encoder's outputs for one chunk, shaped as the decoder's inputs."""
        values = self._prepared(heard)
        for part in self._hearing:
            values = part.forward(values, weights)
        return self._linked(values)

    def logits(self, tokens: np.ndarray, given: Given, weights: Weights | None = None) -> Tensor:
        """[positions, vocabulary], for tokens that are all known."""
        return self._decoder.logits(tokens, weights, given)[:]

    def stepper(self, given: Given, weights: Weights | None = None) -> Feeder:
        return self._decoder.start(weights, given)

    def record_ops(
        self,
        chunks: Sequence[tuple[Sample, np.ndarray, np.ndarray]],
        ops: Collection[Op],
        record: Recorder,
        weights: Weights | None,
    ) -> Iterator[set[Op]]:
        """Like `Runner.record_ops`, for each chunk's sample, what is heard, and its tokens."""
        samples = [sample for sample, _, _ in chunks]
        values = [self._prepared(heard) for _, heard, _ in chunks]
        later = {op for e in self._decoder_model.executors for op in e.function.ops} & set(ops)
        stages, finish = self._stages, bool(later)
        yield from record_together(stages, values, samples, ops, record, weights, finish=finish)
        for part in self._hearing:
            part.release_constants()
        if later:
            given = [self._linked(outputs) for outputs in values]
            texts = [tokens for _, _, tokens in chunks]
            yield from self._decoder.record_ops(samples, texts, later, record, weights, given)

    def _prepared(self, heard: np.ndarray) -> dict[str, Any]:
        first = self._hearing[0]
        return first.prepare({n: heard.reshape(input_shape(first, n)) for n in first.inputs})

    def _linked(self, outputs: Mapping[str, Tensor]) -> Given:
        shape = partial(input_shape, self._decoder_model)
        return {name: outputs[output].reshape(shape(name)) for name, output in self._links.items()}


def find_parts(model: Model) -> tuple[list[Model], Model, dict[str, str]]:
    """The parts that run before the decoder, the decoder, and the encoder's output for each of its
    inputs that takes one."""
    found = [
        (first, second, links)
        for first, second in permutations(model.parts, 2)
        if (links := _links(model.parts[first], model.parts[second]))
    ]
    if len(found) != 1:
        signatures = "; ".join(f"{name} {signature(part)}" for name, part in model.parts.items())
        raise InputError(
            f"the speech task cannot tell an encoder and a decoder among the parts: {signatures}. "
            "It needs one package that takes only a spectrogram, and one that takes tokens and the "
            "first one's outputs, by their names or shapes; name them as `model: {encoder: PATH, "
            "decoder: PATH}`."
        )
    first, second, links = found[0]
    fronts = [name for name, part in model.parts.items() if _feeds(part, model.parts[first])]
    hearing = [*fronts, first] if len(fronts) == 1 else [first]
    if others := [name for name in model.parts if name not in (*hearing, second)]:
        warn(
            f"only {', '.join(hearing)} and {second} are run, so the scores say nothing of "
            f"{', '.join(others)}; to leave those out, name the two as `model: {{encoder: PATH, "
            "decoder: PATH}`."
        )
    return [model.parts[name] for name in hearing], model.parts[second], links


def _feeds(front: Model, encoder: Model) -> bool:
    """Whether a part makes the encoder's input, under that name and shape, from a waveform."""
    (name,), shapes = encoder.inputs, [input_shape(front, own) for own in front.inputs]
    takes_audio = len(shapes) == 1 and math.prod(shapes[0]) == max(shapes[0], default=0)
    made = front.outputs.get(name)
    return takes_audio and made is not None and made.shape == input_shape(encoder, name)


def _links(encoder: Model, reader: Model) -> dict[str, str]:
    floats = {n: input_shape(reader, n) for n, kind in reader.inputs.items() if kind.dtype.is_float}
    takes_tokens = len(floats) < len(reader.inputs)
    if not takes_tokens or [kind.dtype.is_float for kind in encoder.inputs.values()] != [True]:
        return {}
    links = {}
    for output, kind in encoder.outputs.items():
        alike = [name for name, shape in floats.items() if shape == kind.shape]
        if output in floats and math.prod(floats[output]) == math.prod(kind.fixed_shape):
            links[output] = output
        elif len(alike) == 1 and alike[0] not in encoder.outputs:
            links[alike[0]] = output
    return links
