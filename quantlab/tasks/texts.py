"""What the tasks share that give a model each text, or pair of texts, in a call of its own."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from quantlab.runtime.executor import Weights
from quantlab.runtime.model import Model
from quantlab.support.cache import fingerprint
from quantlab.support.errors import InputError, warn
from quantlab.tasks.calls import fitting_shape
from quantlab.tasks.data.examples import Texts
from quantlab.tasks.data.samples import Dataset, Sample
from quantlab.tasks.data.source import DataSource, Purpose
from quantlab.tasks.runner import OneCall, Outputs
from quantlab.tasks.task import PREVIEW_LENGTH, Task
from quantlab.tasks.token_inputs import TokenInputs, find_token_inputs, token_limit
from quantlab.tasks.tokenizer import load_tokenizer

_T = TypeVar("_T")

DECODER_TOKENS = "decoder_input_ids"

_GROUP = 16
"""The most texts in a calibration sample. One sentence gives too few rows to fit a weight."""

_FEWEST_GROUPS = 80


def grouped(items: Sequence[_T]) -> dict[str, list[_T]]:
    """Files are often sorted by topic, so each group takes texts from the whole file."""
    size = int(np.clip(len(items) // _FEWEST_GROUPS, 1, _GROUP))
    count = -(-len(items) // size)
    return {f"group {i}": list(items[i::count]) for i in range(count)}


@dataclass(frozen=True)
class TextSample(Sample):
    """`rows` are its texts. One that is scored has a single row, and perhaps a `label`."""

    rows: Sequence[Texts] = ()
    label: float | None = None

    @property
    def content(self) -> str:
        return self.digest if self.label is None else fingerprint(self.digest, self.label)


def text_sample(name: str, rows: Sequence[Texts], label: float | None = None) -> TextSample:
    return TextSample(name, fingerprint(rows), dict, rows=tuple(rows), label=label)


def text_samples(rows: Sequence[Texts], purpose: Purpose) -> list[TextSample]:
    """Samples with no labels."""
    if purpose == "evaluation":
        return [text_sample(f"row {i + 1}", [row]) for i, row in enumerate(rows)]
    return [text_sample(name, group) for name, group in grouped([*dict.fromkeys(rows)]).items()]


def rows_of(*samples: Sample) -> list[Texts]:
    return [row for sample in samples if isinstance(sample, TextSample) for row in sample.rows]


class Encoder:
    """Turns texts into the inputs of a model, and of any other that is compared with it."""

    def __init__(self, name: str, inputs: TokenInputs | None = None) -> None:
        self.name, self.tokenizer, self._inputs = name, load_tokenizer(name), inputs
        is_converted = inputs and "quantlab.task" in inputs.model.package.metadata
        stated = None if is_converted else self.tokenizer.model_max_length
        self.length = token_limit(inputs.length if inputs else None, stated)
        self.padding_token = self.tokenizer.pad_token_id or 0

    def encoded(self, texts: Texts) -> Mapping[str, list[int]]:
        """The longer of two texts is cut first."""
        return self.tokenizer(*texts, truncation=True, max_length=self.length)

    def call(self, inputs: TokenInputs, sample: Sample, texts: Texts) -> Sample:
        encoded = self.encoded(texts)
        tokens = encoded["input_ids"] or [self.tokenizer.unk_token_id or 0]
        segments = encoded.get("token_type_ids", ())
        arrays, padding = inputs.filled(sample.name, tokens, self.padding_token, segments)
        return Sample(sample.name, sample.digest, arrays.copy, padding)

    def target(self, text: str) -> list[int]:
        try:
            return self.tokenizer(text_target=text, verbose=False)["input_ids"]
        except KeyError as error:  # M2M100's has no language for targets until it is given one.
            raise InputError(
                f"the tokenizer {self.name} does not know the targets' language; set `tokenizer` "
                "to a copy whose tokenizer_config.json has `src_lang` and `tgt_lang`."
            ) from error

    def padded_target(self, model: Model, tokens: Sequence[int]) -> np.ndarray:
        """A decoder does not look ahead, so padding at the end changes nothing before it."""
        length = fitting_shape(model.input_shapes(DECODER_TOKENS), len(tokens))[-1]
        return np.array([[*tokens, *[self.padding_token] * (length - len(tokens))]])

    def is_cut(self, texts: Texts) -> bool:
        return len(self.tokenizer(*texts, verbose=False)["input_ids"]) > self.length

    def check(self, data: str, rows: Sequence[Texts]) -> None:
        if self._inputs:
            largest = max(max(self.encoded(row)["input_ids"], default=0) for row in rows)
            self._inputs.check_vocabulary(largest, self.name)
            takes_segments = len(rows[0]) > 1 and "segments" in self._inputs.others.values()
            if takes_segments and "token_type_ids" not in self.encoded(rows[0]):
                warn(
                    f"the tokenizer {self.name} gives no token_type_ids, so both texts of a pair "
                    "have the type 0, as in transformers. If the model was trained with two "
                    "types, add that name to `model_input_names` in tokenizer_config.json."
                )
        if cut := sum(map(self.is_cut, rows)):
            warn(
                f"{cut} of the {len(rows)} texts taken from {data} are longer than the model's "
                f"{self.length} tokens, and are cut to that."
            )

    def shown(self, texts: Texts) -> str:
        return self.tokenizer.decode(self.encoded(texts)["input_ids"])[:PREVIEW_LENGTH]


@dataclass(eq=False)
class EachRow(OneCall):
    """`feed` makes a sample's calls, and `join` makes its outputs from each call and its result."""

    model: Model
    feed: Callable[[Sample], list[Sample]]
    join: Callable[[Sample, Iterator[tuple[Sample, Outputs]]], Outputs]

    def calls(self, sample: Sample) -> list[Sample]:
        return self.feed(sample)

    def run(self, sample: Sample, weights: Weights | None = None) -> Outputs:
        run = super().run
        return self.join(sample, ((call, run(call, weights)) for call in self.calls(sample)))


class RowsTask(Task):
    """A task whose samples may be `TextSample`s. A subclass sets `_own` to the model's runner."""

    _own: Any

    @staticmethod
    def input_length(model: Model) -> int | None:
        inputs = find_token_inputs(model, without=[DECODER_TOKENS])
        return inputs.length if inputs and not inputs.is_flexible else None

    def read(self, source: DataSource, purpose: Purpose, context: int | None = None) -> Dataset:
        if context is not None:
            raise InputError("`context` is for the causal-lm task; set `convert.length` instead.")
        return super().read(source, purpose)

    def used(self, sample: Sample) -> object:
        return self._own.fed(sample)

    def _digests(self, sample: Sample) -> list[str]:
        return [fingerprint(row) for row in rows_of(sample)] or [sample.digest]
