"""Any transformers model: its processor prepares text, audio or images, and each output is
compared with the float model's."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantlab.runtime.model import Model
from quantlab.support.cache import fingerprint
from quantlab.support.errors import InputError, warn
from quantlab.tasks.calls import longest, needed_inputs, unfit
from quantlab.tasks.data.audio import Utterance, read_utterances
from quantlab.tasks.data.examples import LABELLED, Texts, read_examples
from quantlab.tasks.data.images import Picture, read_images
from quantlab.tasks.data.kinds import holds
from quantlab.tasks.data.samples import Dataset, Sample
from quantlab.tasks.data.source import DataSource, Purpose
from quantlab.tasks.general.media import Features, Pixels
from quantlab.tasks.metrics import other_reference
from quantlab.tasks.names import Names
from quantlab.tasks.objectives import SquaredError
from quantlab.tasks.preprocessors import SOUND_INPUTS, decoder_start
from quantlab.tasks.runner import Outputs, whole
from quantlab.tasks.texts import DECODER_TOKENS, EachRow, Encoder, RowsTask, rows_of, text_samples
from quantlab.tasks.token_inputs import TokenInputs, find_token_inputs
from quantlab.tasks.tokenizer import tokenizer_name

_PIXELS = "pixel_values"
_POOLED = ("pooler_output", "_embeds")
_WANTED = "inputs that have transformers' names, such as input_ids, pixel_values or input_values,"

_STOCK_WORDS = (
    ("a photo of", "a drawing of", "there is", "we saw", "this shows", "they talked about"),
    ("a small", "an old", "a red", "a large", "the first", "a quiet", "a bright", "another"),
    ("dog", "house", "woman", "car", "tree", "child", "bird", "table", "city", "boat", "meal"),
    ("in the street", "at night", "by the sea", "on a hill", "in a room", "last winter"),
)


@dataclass(frozen=True)
class _Captioned(Sample):
    """An image or a sound, with the text that a model of two modalities is given beside it."""

    text: str = ""


@dataclass(frozen=True)
class _Inputs:
    """`medium` names the input that takes an image or a sound."""

    model: Model
    medium: str | None
    tokens: TokenInputs | None


class General(RowsTask):
    name = "general"
    criterion = SquaredError()
    needs_reference = True

    def __init__(self, model: Model, tokenizer: str | None, names: Names | None = None) -> None:
        super().__init__(model, tokenizer, names)
        inputs = self._inputs = self._find(model)
        source, decodes = tokenizer_name(model.package, tokenizer), DECODER_TOKENS in model.inputs
        self._encoder = Encoder(source, inputs.tokens) if inputs.tokens or decodes else None
        self.takes_text = self._encoder is not None
        self._start = decoder_start(source) if decodes else None
        self._prepare: Pixels | Features | None = None
        if inputs.medium:
            is_image = inputs.medium == _PIXELS
            self._prepare = Pixels(source) if is_image else Features(source, inputs.medium)
        self._own = self.runner(model)

    @staticmethod
    def input_length(model: Model) -> int | None:
        takes_media = model.inputs.keys() & {_PIXELS, *SOUND_INPUTS}
        return None if takes_media else RowsTask.input_length(model)

    def runner(self, model: Model) -> EachRow:
        inputs = self._find(model)
        return EachRow(model, partial(self._calls, inputs), self._joined)

    def samples(self, source: DataSource, purpose: Purpose) -> Dataset:
        kind, medium = holds(source), self._inputs.medium
        wanted = "text" if medium is None else "images" if medium == _PIXELS else "audio"
        if (kind if kind in ("images", "audio", "tensors") else "text") != wanted:
            raise InputError(f"the model takes {wanted}, but the data {source.data} holds {kind}.")
        if medium is None:
            table = read_examples(source, purpose, LABELLED)
            if purpose == "evaluation" and any(row.label is not None for row in table.rows):
                warn(
                    f"the general task does not score the labels of {table.name}. For the "
                    "similarity of sentences set `task` to embedding, or else write a `pipeline`."
                )
            samples = text_samples([row.texts for row in table.rows], purpose)
            return Dataset(table.name, samples, table.column)
        if isinstance(self._prepare, Features):
            corpus = read_utterances(source, purpose, needs_transcripts=False)
            sounds = [_sound(one, self._prepare.rate) for one in corpus.utterances]
            found = Dataset(corpus.name, sounds, corpus.column)
            texts = [one.transcript for one in corpus.utterances]
        else:
            found = read_images(source, purpose)
            texts = [s.label if isinstance(s, Picture) else None for s in found.samples]
        if self._encoder and not all(texts):
            warn(
                f"the model also takes text, and {sum(not text for text in texts)} samples of "
                f"{found.name} have no label or transcript, so stock phrases stand in for those."
            )
        return replace(found, samples=list(map(self._captioned, found.samples, texts)))

    def check(self, data: Dataset) -> None:
        self._own.calls(data.samples[0])
        if self._encoder and self._inputs.tokens:
            self._encoder.check(data.name, [row for s in data.samples for row in self._rows(s)])

    def check_reference(self, reference: Model) -> None:
        for kind in ("inputs", "outputs"):
            ours, theirs = (sorted(getattr(model, kind)) for model in (self._model, reference))
            if ours != theirs:
                raise other_reference(
                    f"the reference has the {kind} {theirs}, and the model {ours}"
                )

    def preview(self, sample: Sample) -> str:
        shown = super().preview(self._own.calls(sample)[0])
        return f"{shown}: {self._encoder.shown(self._rows(sample)[0])}" if self._encoder else shown

    def _find(self, model: Model) -> _Inputs:
        media = [name for name in (_PIXELS, *SOUND_INPUTS) if name in model.inputs]
        own, tokens = [*media, DECODER_TOKENS], None
        if has_others := any(name not in own for name in needed_inputs(model)):
            tokens = find_token_inputs(model, self._names_for(model), without=own)
        if len(media) > 1 or model.states or not (tokens if has_others else media):
            raise unfit(model, self.name, _WANTED)
        return _Inputs(model, media[0] if media else None, tokens)

    def _captioned(self, sample: Sample, text: str | None) -> Sample:
        if self._encoder is None:
            return Sample(sample.name, sample.digest, sample.load)
        text = text or " ".join(map(random.Random(sample.digest).choice, _STOCK_WORDS))
        return _Captioned(sample.name, fingerprint(sample.digest, text), sample.load, text=text)

    def _rows(self, sample: Sample) -> Sequence[Texts]:
        return [(sample.text,)] if isinstance(sample, _Captioned) else rows_of(sample) or [()]

    def _calls(self, inputs: _Inputs, sample: Sample) -> list[Sample]:
        calls, model, encoder = [], inputs.model, self._encoder
        for row in self._rows(sample):
            arrays, padding = dict[str, np.ndarray](), None
            if inputs.medium and self._prepare:
                (medium,) = sample.load().values()
                # A reference that could take a longer sound must still hear the same.
                shapes = self._model.input_shapes(inputs.medium)
                arrays[inputs.medium] = self._prepare(medium, shapes)
            if encoder and inputs.tokens:
                text = encoder.call(inputs.tokens, sample, row)
                arrays |= text.load()
                # Statistics could not tell the positions of an image from those of its text.
                padding = None if inputs.medium else text.padding
            if encoder and DECODER_TOKENS in model.inputs:
                arrays[DECODER_TOKENS] = encoder.padded_target(model, self._target(row))
            calls.append(Sample(sample.name, sample.digest, arrays.copy, padding))
        return calls

    def _target(self, row: Texts) -> list[int]:
        assert self._encoder
        tokens = self._encoder.target(row[-1])
        starts: list[Any] = [] if self._start in (None, *tokens[:1]) else [self._start]
        return [*starts, *tokens][: longest(self._model.input_shapes(DECODER_TOKENS))]

    def _joined(self, sample: Sample, results: Iterator[tuple[Sample, Outputs]]) -> Outputs:
        """Each output of all calls, flat, and without the positions that are padding."""
        pieces: dict[str, list[Tensor]] = {}
        for row, (call, outputs) in zip(self._rows(sample), results, strict=True):
            real = length = None
            if (tokens := call.load().get(DECODER_TOKENS)) is not None:
                real, length = len(self._target(row)), tokens.shape[-1]
            elif call.padding:
                real, length = call.padding.real, call.padding.length
            for name, output in outputs.items():
                # CLIP's one similarity may be near zero, and the two embeddings decide it.
                if not name.startswith("logits_per_"):
                    value = whole(output)
                    # A vector may be as wide as the input is long.
                    if value.shape[1:2] == (length,) and not name.endswith(_POOLED):
                        value = value[:, :real]
                    pieces.setdefault(name, []).append(value.flatten())
        return {name: torch.cat(values) for name, values in pieces.items()}


def _sound(utterance: Utterance, rate: int) -> Sample:
    return Sample(utterance.name, utterance.digest, lambda: {"sound": utterance.load(rate)})
