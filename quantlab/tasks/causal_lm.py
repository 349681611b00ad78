"""Causal language models: disjoint windows of text, with every next token scored."""

import hashlib
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantlab.data.samples import Dataset, Padding, Sample
from quantlab.data.source import DataSource, Purpose
from quantlab.data.text import read_text
from quantlab.errors import InputError, first_line
from quantlab.quiet import silenced
from quantlab.runtime.model import Model
from quantlab.tasks.intervals import with_interval
from quantlab.tasks.lm_interface import find_interface
from quantlab.tasks.task import Measures, Metrics, NonFiniteOutputError, Outputs

_LOGITS_AT_ONCE = 2**20
"""Scoring makes several copies of the logits that it works on, so it takes a few rows at a time."""

_SHARED_RUN = 50
"""Text overlaps where it shares this many tokens in a row, or half a window if that is less."""


class CausalLm:
    name = "causal-lm"
    objective = "kl"
    needs_reference = False

    def __init__(self, model: Model, tokenizer: str | None) -> None:
        self._interface = find_interface(model)
        self._tokenizer_name = tokenizer or model.package.metadata.get("quantlab.source")
        if not self._tokenizer_name:
            raise InputError(
                f"{model.package.path.name} does not say which tokenizer it needs; set "
                "`tokenizer` or --tokenizer to a hub id or a folder."
            )

    def read(self, source: DataSource, purpose: Purpose) -> Dataset:
        text, length = read_text(source, purpose), self._interface.length
        tokens = self._tokenize(text.content)
        if len(tokens) >= length:
            windows = tokens[: len(tokens) // length * length].reshape(-1, length)
            return Dataset(text.name, [self._sample(i, w) for i, w in enumerate(windows)])
        if purpose == "evaluation" or len(tokens) < 2:
            raise InputError(
                f"{text.name} has {len(tokens)} token(s), less than one window of {length}; give "
                "more text, or convert the model with a shorter length."
            )
        # The model is causal, so padding at the end changes nothing before it.
        padded = np.pad(tokens, (0, length - len(tokens)), mode="edge")
        return Dataset(text.name, [self._sample(0, padded, Padding(len(tokens), length))])

    def check(self, data: Dataset) -> None:
        largest = max(self._tokens(sample).max() for sample in data.samples)
        if largest >= self._interface.vocabulary:
            raise InputError(
                f"the tokenizer {self._tokenizer_name} gives the token {largest}, but the model "
                f"has only {self._interface.vocabulary}; set `tokenizer` to the model's own."
            )

    def overlap(self, seen: Sequence[Sample], scored: Sequence[Sample]) -> float:
        run = min(_SHARED_RUN, self._interface.length // 2)

        def runs(samples: Sequence[Sample]) -> list[int]:
            texts = [self._tokens(sample) for sample in samples]
            return [hash(t[i : i + run].tobytes()) for t in texts for i in range(len(t) - run + 1)]

        known = set(runs(seen))
        return float(np.mean([digest in known for digest in runs(scored)]))

    def measure(self, sample: Sample, outputs: Outputs, reference: Outputs | None) -> Measures:
        logits = self._logits(sample, outputs)
        targets = torch.tensor(self._tokens(sample)[1:], dtype=torch.long, device=logits.device)
        float_logits = None if reference is None else self._logits(sample, reference)
        totals: dict[str, float] = {}
        step = max(1, _LOGITS_AT_ONCE // logits.shape[1])
        for start in range(0, len(logits), step):
            rows = slice(start, start + step)
            log_q = logits[rows].log_softmax(-1)
            sums = {"nll": -log_q.gather(1, targets[rows, None]).sum()}
            if float_logits is not None:
                log_p = float_logits[rows].log_softmax(-1)
                sums["float_nll"] = -log_p.gather(1, targets[rows, None]).sum()
                sums["top1"] = (log_p.max(-1).indices == log_q.max(-1).indices).sum()
                # A token that both models rule out with -inf would give 0 * NaN.
                p = log_p.exp()
                sums["kl"] = p.mul_(log_p.sub_(log_q)).nansum()
            for key, value in sums.items():
                totals[key] = totals.get(key, 0.0) + value.item()
        if not np.isfinite(list(totals.values())).all():
            raise NonFiniteOutputError(f"the model's logits hold NaN or inf on {sample.name}.")
        return {key: total / len(logits) for key, total in totals.items()}

    def summarize(self, measures: Sequence[Measures]) -> Metrics:
        metrics: Metrics = {}
        metrics |= with_interval("perplexity", [m["nll"] for m in measures], _exp)
        if "kl" in measures[0]:
            gaps = [m["nll"] - m["float_nll"] for m in measures]
            metrics |= with_interval("perplexity_ratio", gaps, _exp)
            metrics |= with_interval("kl", [max(m["kl"], 0.0) for m in measures])
            metrics |= with_interval("top1", [m["top1"] for m in measures])
        length = self._interface.length
        protocol = {"context": length, "stride": length, "tokens": len(measures) * (length - 1)}
        return metrics | {"unit": "token"} | protocol

    def loss(self, measures: Measures) -> float:
        return measures["kl"]

    def probe(self, sample: Sample, outputs: Outputs, generator: torch.Generator) -> Tensor:
        """KL's gradient is zero at the float model, but its curvature is the Fisher information:
        the squared gradient of the log-likelihood of labels drawn from the model itself."""
        logits = self._logits(sample, outputs)
        with torch.no_grad():
            cumulative = logits.softmax(-1).cumsum_(-1)
            draws = torch.rand(len(logits), 1, generator=generator).to(logits.device)
            labels = torch.searchsorted(cumulative, draws * cumulative[:, -1:])[:, 0]
        total = torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
        return total / (2 * len(logits)) ** 0.5

    def _sample(self, index: int, tokens: np.ndarray, padding: Padding | None = None) -> Sample:
        digest = hashlib.sha256(tokens.tobytes() + repr(padding).encode()).hexdigest()
        return Sample(f"window {index}", digest, partial(self._interface.inputs, tokens), padding)

    def _tokens(self, sample: Sample) -> np.ndarray:
        tokens = sample.load()[self._interface.tokens].reshape(-1)
        return tokens[: sample.padding.real] if sample.padding else tokens

    def _logits(self, sample: Sample, outputs: Outputs) -> Tensor:
        """[positions, vocabulary], for the positions whose next token is known."""
        logits = outputs[self._interface.logits].reshape(self._interface.length, -1)
        return logits[: len(self._tokens(sample)) - 1]

    def _tokenize(self, text: str) -> np.ndarray:
        with silenced():  # It warns that the text is longer than the model's context.
            return np.array(self._tokenizer(text)["input_ids"], np.int32)

    @cached_property
    def _tokenizer(self) -> Any:
        name = self._tokenizer_name
        remedy = "set `tokenizer` or --tokenizer to a hub id, or a folder with a tokenizer.json"
        try:
            from transformers import AutoTokenizer

            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except Exception as error:  # transformers and the hub's client raise many kinds.
            raise InputError(
                f"cannot load a tokenizer from {name} ({first_line(error)}); {remedy}."
            ) from error
        # For a folder with no tokenizer files, transformers makes one that knows no words.
        if len(tokenizer) <= len(tokenizer.all_special_tokens):
            raise InputError(f"{name} has no tokenizer; {remedy}.")
        return tokenizer


def _exp(mean: np.ndarray) -> np.ndarray:
    return np.exp(np.minimum(mean[..., 0], 700.0))
