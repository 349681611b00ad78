"""Causal language models: disjoint windows of text, with every next token scored."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantlab.runtime.accelerators import at_once
from quantlab.runtime.model import Model
from quantlab.support import progress
from quantlab.support.errors import InputError
from quantlab.tasks.calls import is_same_graph
from quantlab.tasks.data.chats import warn_of_plain_form
from quantlab.tasks.data.samples import Dataset, Padding, Sample
from quantlab.tasks.data.source import DataSource, Purpose
from quantlab.tasks.data.text import read_text
from quantlab.tasks.decoding.checks import checked_interface
from quantlab.tasks.decoding.find import find_interface
from quantlab.tasks.intervals import per_token, with_interval
from quantlab.tasks.language.excerpts import excerpts
from quantlab.tasks.language.model import LanguageModel, WindowRunner
from quantlab.tasks.language.templates import render
from quantlab.tasks.language.tokens import Tokens
from quantlab.tasks.language.windows import Beginning, Window, Windowing, all_windows, beginning_of
from quantlab.tasks.names import Names
from quantlab.tasks.objectives import KlDivergence
from quantlab.tasks.runner import Outputs, Rows, Runner
from quantlab.tasks.task import PREVIEW_LENGTH, Measures, Metrics, NonFiniteOutputError, Task
from quantlab.tasks.tokenizer import load_tokenizer, tokenizer_name

_LOGITS_AT_ONCE = 2**20
"""Scoring copies the logits several times, so it takes a few rows at a time."""

_LOGITS_MADE_AT_ONCE = 2**25
"""Logits that are made on demand come in larger blocks, as each block reads the whole head."""

_SHARED_RUN = (8, 50)
"""Text overlaps where it shares half a window of tokens in a row, within these bounds."""


class CausalLm(Task):
    name = "causal-lm"
    criterion = KlDivergence()

    def __init__(self, model: Model, tokenizer: str | None, names: Names | None = None) -> None:
        super().__init__(model, tokenizer, names)
        self._interface = checked_interface(model, names)
        self._tokenizer_name = tokenizer_name(model.package, tokenizer)

    @staticmethod
    def input_length(model: Model) -> int:
        return find_interface(model).window

    def runner(self, model: Model) -> Runner:
        return WindowRunner(self.language_model(model), self._tokens)

    def language_model(self, model: Model) -> LanguageModel:
        """For the task's own model, one made from it, or a reference."""
        is_alike = model.package is self._model.package or is_same_graph(model, self._model)
        found = LanguageModel(model, self._names_for(model), self._interface if is_alike else None)
        if found.vocabulary != self._interface.vocabulary:
            raise InputError(
                f"the reference's vocabulary, of {found.vocabulary}, differs from the "
                f"model's, of {self._interface.vocabulary}; give the float model that the model "
                "was made from."
            )
        return found

    def read(self, source: DataSource, purpose: Purpose, context: int | None = None) -> Dataset:
        length = context or self._interface.window
        if length > self._interface.length:
            raise InputError(
                f"a `context` of {length} is longer than the model's window; use "
                f"{self._interface.length} or less."
            )
        if not context and length < self._interface.length:
            progress.say(
                f"Windows have {length} tokens; `context` allows {self._interface.length}."
            )
        tokenizer = self._tokenizer
        writes = partial(render, tokenizer=tokenizer) if tokenizer.chat_template else None
        text = read_text(source, purpose, writes)
        if text.has_chats and not writes:
            warn_of_plain_form(text.name, "the tokenizer has no chat template")
        # A chat template writes all the special tokens that it wants.
        tokens = Tokens(text, tokenizer, adds_special=not (text.has_chats and writes))
        beginning = beginning_of(tokenizer) if source.bos else ()
        windowing = Windowing(length, beginning, partial(self._sample, beginning), self._tokens)
        identify = self._identify if self._feeding else None
        if few := excerpts(tokens, windowing, source.needed):
            return Dataset(text.name, few, text.column, identify)
        windows = all_windows(tokens.whole(), windowing)
        if windows.width < (length if purpose == "evaluation" else 2):
            raise InputError(
                f"{text.name} has {windows.width} token(s), less than one window of {length}; give "
                "more text, set a shorter `context`, or convert the model with a shorter length."
            )
        return Dataset(text.name, windows, text.column, identify)

    def used(self, sample: Sample) -> object:
        return self._feeding

    def preview(self, sample: Sample) -> str:
        return self._tokenizer.decode(self._tokens(sample).tolist())[:PREVIEW_LENGTH]

    def check(self, data: Dataset) -> None:
        largest = max(self._tokens(sample).max() for sample in data.samples)
        if largest >= self._interface.vocabulary:
            raise InputError(
                f"the tokenizer {self._tokenizer_name} gives the token {largest}, but the model "
                f"has only {self._interface.vocabulary}; set `tokenizer` to the model's own."
            )

    def overlap(self, seen: Sequence[Sample], scored: Sequence[Sample]) -> float:
        shortest = min(len(self._tokens(samples[0])) for samples in (seen, scored))
        run = int(np.clip(shortest // 2, *_SHARED_RUN))

        def runs(samples: Sequence[Sample]) -> Iterator[int]:
            texts = (self._tokens(sample)[len(_beginning(sample)) :] for sample in samples)
            return (hash(t[i : i + run].tobytes()) for t in texts for i in range(len(t) - run + 1))

        known = set(runs(seen))
        counts = Counter(digest in known for digest in runs(scored))
        return counts[True] / max(counts.total(), 1)

    def measure(self, sample: Sample, outputs: Outputs, reference: Outputs | None) -> Measures:
        tokens, beginning = self._tokens(sample), _beginning(sample)
        is_target = ~np.isin(tokens, beginning)
        pieces = self._pieces(sample, outputs)
        float_pieces = None if reference is None else self._pieces(sample, reference)
        totals: dict[str, float] = {}
        start = 1
        for logits in pieces:
            part = slice(start, start := start + len(logits))
            targets = torch.tensor(tokens[part, None]).to(logits.device).long()
            skipped = torch.tensor(~is_target[part, None]).to(logits.device)
            log_q = logits.log_softmax(-1)
            sums = {"nll": -log_q.gather(1, targets).masked_fill(skipped, 0).sum()}
            if float_pieces is not None:
                log_p = (
                    log_q.clone() if reference is outputs else next(float_pieces).log_softmax(-1)
                )
                sums["float_nll"] = -log_p.gather(1, targets).masked_fill(skipped, 0).sum()
                sums["top1"] = (log_p.max(-1).indices == log_q.max(-1).indices).sum()
                # A token that both models rule out with -inf would give 0 * NaN.
                p = log_p.exp()
                sums["kl"] = p.mul_(log_p.sub_(log_q)).nansum()
            for key, value in sums.items():
                totals[key] = totals.get(key, 0.0) + value.item()
        if not np.isfinite(list(totals.values())).all():
            raise NonFiniteOutputError(f"the model's logits hold NaN or inf on {sample.name}.")
        count = int(is_target[1:].sum())
        # KL and top-1 agreement need no target, so they cover every position.
        means = {
            key: total / (max(count, 1) if key.endswith("nll") else len(tokens) - 1)
            for key, total in totals.items()
        }
        own = {"stride": len(tokens) - len(beginning), "tokens": count} if beginning else {}
        return means | {"context": len(tokens)} | own

    def summarize(self, measures: Sequence[Measures]) -> Metrics:
        length = int(measures[0]["context"])
        counts = [m.get("tokens", length - 1) for m in measures]
        metrics = per_token("perplexity", [m["nll"] for m in measures], counts)
        if "kl" in measures[0]:
            metrics |= per_token(
                "perplexity_ratio", [m["nll"] - m["float_nll"] for m in measures], counts
            )
            metrics |= self.criterion.summarize(measures)
            metrics |= with_interval("top1", [m["top1"] for m in measures])
        stride = int(measures[0].get("stride", length))
        protocol = {"context": length, "stride": stride, "tokens": int(sum(counts))}
        # Without the token the cell is blank, so that it agrees with results that have no column.
        return metrics | {"unit": "token"} | protocol | ({"bos": True} if stride < length else {})

    def _compared(self, sample: Sample, outputs: Outputs) -> Tensor:
        return self._logits(outputs)[: len(self._tokens(sample)) - 1]

    def _sample(self, beginning: Beginning, name: str, tokens: np.ndarray) -> Sample:
        """It holds the tokens, padded to a window if the model takes that in one call."""
        interface, padding = self._interface, None
        if len(tokens) < (length := interface.window) <= interface.counts[-1]:
            padding, tokens = Padding(len(tokens), length), _padded(tokens, length)
        feeding = f"{padding!r}{self._names or ''}{beginning or ''}"
        digest = hashlib.sha256(tokens.tobytes() + feeding.encode()).hexdigest()
        return Window(
            name, digest, {interface.tokens: tokens[None]}.copy, padding, beginning=beginning
        )

    def _tokens(self, sample: Sample) -> np.ndarray:
        tokens = sample.load()[self._interface.tokens].reshape(-1)
        return tokens[: sample.padding.real] if sample.padding else tokens

    def _logits(self, outputs: Outputs) -> Tensor | Rows:
        """[positions, vocabulary]"""
        logits = outputs["logits"]
        return (
            logits if isinstance(logits, Rows) else logits.reshape(-1, self._interface.vocabulary)
        )

    def _pieces(self, sample: Sample, outputs: Outputs) -> Iterator[Tensor]:
        """The logits of the positions whose next token is known, a few positions at a time."""
        logits, count = self._logits(outputs), len(self._tokens(sample)) - 1
        values = at_once(_LOGITS_AT_ONCE, self._model.device)
        step = max(1, values // self._interface.vocabulary)
        block = step * (_LOGITS_MADE_AT_ONCE // values)
        for start in range(0, count, block):
            yield from logits[start : min(start + block, count)].split(step)

    @cached_property
    def _feeding(self) -> str | None:
        """How a third-party model's inputs were worked out, if it takes more than the tokens."""
        parts = self._interface.parts
        if "quantlab.task" in self._model.package.metadata or sum(len(p.feeds) for p in parts) == 1:
            return None
        return repr(parts)

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self._tokenizer_name)


def _padded(tokens: np.ndarray, length: int) -> np.ndarray:
    """The model is causal, so padding at the end changes nothing before it."""
    return np.pad(tokens, (0, length - len(tokens)), mode="edge")


def _beginning(sample: Sample) -> Beginning:
    return sample.beginning if isinstance(sample, Window) else ()
