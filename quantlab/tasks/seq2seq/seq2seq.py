"""Encoder-decoder text models: the perplexity of targets given their sources, and KL."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from quantlab.runtime.model import Model
from quantlab.support.errors import InputError, warn
from quantlab.tasks.calls import longest, unfit
from quantlab.tasks.data.examples import SOURCES_AND_TARGETS, Texts, read_examples
from quantlab.tasks.data.samples import Dataset, Padding, Sample
from quantlab.tasks.data.source import DataSource, Purpose
from quantlab.tasks.intervals import per_token, with_interval
from quantlab.tasks.metrics import other_reference
from quantlab.tasks.names import Names
from quantlab.tasks.objectives import KlDivergence
from quantlab.tasks.preprocessors import decoder_start, load_settings
from quantlab.tasks.runner import Outputs, whole
from quantlab.tasks.task import PREVIEW_LENGTH, Measures, Metrics, NonFiniteOutputError
from quantlab.tasks.texts import DECODER_TOKENS, EachRow, Encoder, RowsTask, rows_of, text_samples
from quantlab.tasks.token_inputs import TokenInputs, find_token_inputs, token_limit
from quantlab.tasks.tokenizer import tokenizer_name


class TextToText(RowsTask):
    name = "text-to-text"
    criterion = KlDivergence()

    def __init__(
        self, model: Model, tokenizer: str | None, names: Names | None = None, prompt: str = ""
    ) -> None:
        super().__init__(model, tokenizer, names)
        self._inputs, self._prompt = self._find(model)[0], prompt
        source = tokenizer_name(model.package, tokenizer)
        self._encoder = Encoder(source, self._inputs)
        self._start = _start_token(source)
        self._length = token_limit(longest(model.input_shapes(DECODER_TOKENS)))
        self._own = self.runner(model)

    def runner(self, model: Model) -> EachRow:
        inputs, output = self._find(model)

        def feed(sample: Sample) -> list[Sample]:
            return [self._call(inputs, sample, row) for row in rows_of(sample)]

        def join(sample: Sample, results: Iterator[tuple[Sample, Outputs]]) -> Outputs:
            pairs = zip(results, map(self._target, rows_of(sample)), strict=True)
            return {"logits": torch.cat([whole(o[output])[0, : len(t)] for (_, o), t in pairs])}

        return EachRow(model, feed, join)

    def samples(self, source: DataSource, purpose: Purpose) -> Dataset:
        found = read_examples(source, purpose, SOURCES_AND_TARGETS)
        rows = [row.texts for row in found.rows]
        if len(rows[0]) == 1:
            warn(f"{found.name} has no pairs, so each line's second half is its first's target.")
            rows = [_halves(text) for (text,) in rows if len(text) > 1]
        if not rows:
            raise InputError(f"the data {source.data} holds no line of more than one character.")
        rows = [(self._prompt + first, second) for first, second in rows]
        return Dataset(found.name, text_samples(rows, purpose), found.column)

    def used(self, sample: Sample) -> object:
        return super().used(sample), [self._target(row) for row in rows_of(sample)]

    def check(self, data: Dataset) -> None:
        rows = rows_of(*data.samples)
        self._encoder.check(data.name, [row[:1] for row in rows])
        tokenizer = self._encoder.tokenizer
        own, other = (getattr(tokenizer, name, None) for name in ("src_lang", "tgt_lang"))
        if own and other in (None, own):
            warn(
                f"sources and targets are both marked as the language {own}; to translate, set "
                "`tokenizer` to a copy whose tokenizer_config.json has `src_lang` and `tgt_lang`."
            )
        if empty := [row[1] for row in rows if not self._target(row)]:
            raise InputError(
                f"the target {empty[0][:40]!r} of {data.name} has no tokens; remove it."
            )
        if cut := sum(len(self._encoder.target(target)) > self._length for _, target in rows):
            warn(
                f"{cut} of the {len(rows)} targets taken from {data.name} are longer than the "
                f"decoder's {self._length} tokens, and only so many are scored."
            )

    def preview(self, sample: Sample) -> str:
        row, half = rows_of(sample)[0], PREVIEW_LENGTH // 2
        target = self._encoder.tokenizer.decode(self._target(row))
        return f"{self._encoder.shown(row[:1])[:half]} -> {target[:half]}"

    def measure(self, sample: Sample, outputs: Outputs, reference: Outputs | None) -> Measures:
        rows = rows_of(sample)
        both = [whole(o["logits"]).detach() for o in (outputs, reference) if o is not None]
        if both[0].shape != both[-1].shape:
            raise other_reference("the reference does not have the model's vocabulary")
        targets = both[0].new_tensor(
            [t for row in rows for t in self._target(row)], dtype=torch.long
        )
        measures: dict[str, Any] = {"text": " -> ".join(rows[0]), "tokens": len(targets)}
        for key, logits in zip(("nll", "float_nll"), both, strict=False):
            measures[key] = F.cross_entropy(logits, targets).item()
            if not np.isfinite(measures[key]):
                raise NonFiniteOutputError(f"the model's logits hold NaN or inf on {sample.name}.")
        if reference is not None:
            measures |= super().measure(sample, outputs, reference)
            measures["top1"] = (both[0].argmax(1) == both[1].argmax(1)).double().mean().item()
        return measures

    def summarize(self, measures: Sequence[Measures]) -> Metrics:
        """Targets differ in length, so each figure is a mean over tokens, and not over pairs."""
        counts = [m["tokens"] for m in measures]
        metrics = per_token("perplexity", [m["nll"] for m in measures], counts)
        if "kl" in measures[0]:
            metrics |= per_token(
                "perplexity_ratio", [m["nll"] - m["float_nll"] for m in measures], counts
            )
            for key in ("kl", "top1"):
                sums = [[max(m[key], 0.0) * m["tokens"], m["tokens"]] for m in measures]
                metrics |= with_interval(key, sums, lambda mean: mean[..., 0] / mean[..., 1])
        protocol = {"unit": "token", "context": self._encoder.length, "tokens": sum(counts)}
        return metrics | protocol | ({"prompt": self._prompt} if self._prompt else {})

    def _find(self, model: Model) -> tuple[TokenInputs, str]:
        names = self._names_for(model)
        inputs = find_token_inputs(model, names, without=[DECODER_TOKENS])
        output = (names and names.logits) or "logits"
        if not inputs or DECODER_TOKENS not in model.inputs or output not in model.outputs:
            raise unfit(model, self.name, f"tokens, a mask and {DECODER_TOKENS} to logits")
        return inputs, output

    def _target(self, row: Texts) -> list[int]:
        return self._encoder.target(row[1])[: self._length]

    def _call(self, inputs: TokenInputs, sample: Sample, row: Texts) -> Sample:
        call, target = self._encoder.call(inputs, sample, row[:1]), self._target(row)
        start = self._encoder.target(row[1])[-1] if self._start is None else self._start
        tokens = self._encoder.padded_target(inputs.model, [start, *target[:-1]])
        padding = None
        # Statistics know one length of padding, so the longer text decides it for both.
        if call.padding and call.padding.length == tokens.shape[-1]:
            padding = Padding(max(call.padding.real, len(target)), call.padding.length)
        arrays = {**call.load(), DECODER_TOKENS: tokens}
        return Sample(sample.name, sample.digest, arrays.copy, padding)


def _start_token(source: str) -> int | None:
    """None for mBART, which moves the target's last token, its language, to the front."""
    if load_settings(source).get("model_type") in ("mbart", "plbart"):
        return None
    if (start := decoder_start(source)) is None:
        raise InputError(
            f"{source} does not say with which token its decoder starts; set "
            "`decoder_start_token_id` in its config.json."
        )
    return start


def _halves(text: str) -> Texts:
    """Cut between words, if there are several."""
    if len(words := text.split()) > 1:
        return " ".join(words[: len(words) // 2]), " ".join(words[len(words) // 2 :])
    return text[: len(text) // 2], text[len(text) // 2 :]
