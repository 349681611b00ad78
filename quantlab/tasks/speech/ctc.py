"""Run and decode a speech model that labels each frame of a waveform."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from quantlab.mil.constexpr import constant_value
from quantlab.mil.program import Op
from quantlab.runtime.executor import Weights
from quantlab.runtime.model import Model
from quantlab.support.errors import InputError, warn
from quantlab.tasks.calls import fitting_shape, is_flexible, longest, needed_inputs, unfit
from quantlab.tasks.data.audio import Utterance
from quantlab.tasks.data.samples import Padding, Sample
from quantlab.tasks.preprocessors import load_feature_extractor
from quantlab.tasks.runner import OneCall, Outputs, Recorder, whole
from quantlab.tasks.task import NonFiniteOutputError
from quantlab.tasks.tokenizer import load_tokenizer, tokenizer_name

_UNLIMITED_SECONDS = 40
"""The chunk for a package that takes any length. Attention's memory grows with its square."""

_MARGIN = 1 / 6
"""The share of a chunk, at each end that has a neighbour, which serves only as context."""

_FEWEST_FRAMES = 4


class _Chunks(OneCall):
    """`hop` is the number of samples from one frame to the next."""

    def __init__(self, model: Model, extractor: Any, hop: int, classes: int) -> None:
        super().__init__(model)
        self._audio, self._mask, self._logits = _find_interface(model, classes)
        self._extractor = extractor
        self._hop = hop
        self._shapes = model.input_shapes(self._audio)
        self._length = longest(self._shapes) or _UNLIMITED_SECONDS * extractor.sampling_rate
        if self._length < _FEWEST_FRAMES * hop:
            raise unfit(model, "speech", f"{_FEWEST_FRAMES * hop} or more samples of audio")

    def calls(self, sample: Sample) -> list[Sample]:
        return list(self._chunks(sample).values())

    def run(self, sample: Sample, weights: Weights | None = None) -> Outputs:
        chunks, pieces = self._chunks(sample), []
        for chunk in chunks.values():
            logits = whole(super().run(chunk, weights)[self._logits])
            logits = logits.reshape(-1, *logits.shape[-2:])[0]
            padded = chunk.padding.length - chunk.padding.real if chunk.padding else 0
            pieces.append(logits[: max(1, len(logits) - round(padded / self._hop))])
        # Each frame comes from the chunk in which it lies further from an end.
        starts = list(chunks)
        seams = [(a + len(p) + b) // 2 for (a, b), p in zip(pairwise(starts), pieces, strict=False)]
        spans = zip(
            pieces, starts, [0, *seams], [*seams, starts[-1] + len(pieces[-1])], strict=True
        )
        return {"logits": torch.cat([p[a - start : b - start] for p, start, a, b in spans])}

    def record_ops(
        self,
        samples: Sequence[Sample],
        ops: Collection[Op],
        record: Recorder,
        weights: Weights | None = None,
    ) -> Iterator[set[Op]]:
        def record_real(op: Op, chunk: Sample, arguments: Mapping[str, Any]) -> None:
            """Each layer has its own rate, so padding is cut off by its share of the time."""
            if chunk.padding and op.type in ("conv", "linear") and arguments["x"].ndim > 1:
                x, axis = arguments["x"], -1 if op.type == "conv" else -2
                real = -(-x.shape[axis] * chunk.padding.real // chunk.padding.length)
                kernel = arguments["weight"].shape[-1] if op.type == "conv" else 1
                real = min(max(real, kernel), x.shape[axis])
                arguments = {**arguments, "x": x.narrow(axis, 0, real)}
            record(op, replace(chunk, padding=None), arguments)

        return super().record_ops(samples, ops, record_real, weights)

    def _chunks(self, sample: Sample) -> dict[int, Sample]:
        """The chunks, keyed by the index of their first frame."""
        audio, hop = sample.load()["audio"], self._hop
        step = max(1, int(self._length * (1 - 2 * _MARGIN)) // hop)
        # The last chunk ends with the audio, so that it needs less than a frame of padding.
        last = max(0, -((self._length - len(audio)) // hop))
        return {
            start: self._call(sample, audio[start * hop : start * hop + self._length])
            for start in (*range(0, last, step), last)
        }

    def _call(self, sample: Sample, audio: np.ndarray) -> Sample:
        real = len(audio)
        shape = fitting_shape(self._shapes, max(real, _FEWEST_FRAMES * self._hop))
        values = np.full(shape, self._extractor.padding_value, np.float32)
        if real:
            rate = self._extractor.sampling_rate
            values[..., :real] = self._extractor(audio, sampling_rate=rate)["input_values"][0]
        inputs = {self._audio: values}
        if self._mask:
            inputs[self._mask] = np.broadcast_to(np.arange(shape[-1]) < real, shape)
        padding = Padding(real, shape[-1]) if real < shape[-1] else None
        return Sample(sample.name, sample.digest, inputs.copy, padding)


class Ctc:
    decoding = "greedy CTC"

    def __init__(self, model: Model, tokenizer: str | None) -> None:
        name = tokenizer_name(model.package, tokenizer)
        self.tokenizer = load_tokenizer(name)
        self._extractor = load_feature_extractor(name)
        if "input_values" not in self._extractor.model_input_names:
            raise InputError(
                f"{name} prepares spectrograms, but a CTC model must take a waveform; set "
                "`tokenizer` to the model's own, or use the tensors task."
            )
        self._hop = _hop(model)
        audio, mask, _ = _find_interface(model, len(self.tokenizer))
        self._own = self.runner(model)
        if mask is None and not is_flexible(model.input_shapes(audio)):
            warn(
                "the model has a fixed length and no mask, so it reads the padding after short "
                "audio, which can raise the WER; a flexible length avoids that."
            )

    def sample(self, utterance: Utterance) -> Sample:
        rate = self._extractor.sampling_rate
        return Sample(utterance.name, utterance.digest, lambda: {"audio": utterance.load(rate)})

    def fed(self, sample: Sample) -> object:
        return self._own.fed(sample)

    def runner(self, model: Model) -> OneCall:
        """Its output is `logits`, as [frames, classes], with no frames of padding."""
        return _Chunks(model, self._extractor, self._hop, len(self.tokenizer))

    def decode(self, outputs: Outputs) -> str:
        logits = whole(outputs["logits"])
        if not logits.amax(-1).isfinite().all():
            raise NonFiniteOutputError("the model's logits hold NaN or inf.")
        return self.text([logits.argmax(-1).tolist()])

    def text(self, transcript: list[list[int]]) -> str:
        return self.tokenizer.decode(transcript[0])


def _find_interface(model: Model, classes: int) -> tuple[str, str | None, str]:
    """The names of the waveform, of its mask if there is one, and of the logits."""
    masks = [name for name in model.inputs if "mask" in name.lower()]
    audio = [name for name in needed_inputs(model) if name not in masks]
    framed = {n: t.shape for n, t in model.outputs.items() if t.shape and len(t.shape) > 1}
    # A tokenizer may add a few special tokens for which the model has no class.
    logits = [n for n, shape in framed.items() if n == "logits" or _is_near(shape[-1], classes)]
    logits = ["logits"] if "logits" in logits else logits
    is_waveform = len(audio) == 1 and model.inputs[audio[0]].dtype.is_float
    if is_waveform:
        is_waveform = all(size in (None, 1) for size in (model.inputs[audio[0]].shape or ())[1:-1])
    if not is_waveform or len(masks) > 1 or len(logits) != 1 or model.states:
        raise unfit(model, "speech", f"a waveform [1, samples] to logits [1, frames, {classes}]")
    if not _is_near(found := framed[logits[0]][-1] or classes, classes):
        raise InputError(
            f"the model has {found} classes, but the tokenizer has {classes}; set `tokenizer` or "
            "--tokenizer to the model's own."
        )
    return audio[0], masks[0] if masks else None, logits[0]


def _is_near(size: int | None, classes: int) -> bool:
    return size is not None and abs(size - classes) <= 4


def _hop(model: Model) -> int:
    """The product of the convolutions' strides."""
    ops = ((e.function, op) for e in model.executors for op in e.function.ops)
    found = (constant_value(f, op.argument("strides")) for f, op in ops if op.type == "conv")
    return math.prod(int(strides.prod()) for strides in found if strides is not None)
