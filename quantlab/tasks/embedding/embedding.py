"""Sentence embedders: correlation with scored pairs, and similarity to the float model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from quantlab.runtime.model import Model
from quantlab.support.cache import fingerprint
from quantlab.support.errors import InputError, warn
from quantlab.tasks import vectors
from quantlab.tasks.data.pairs import read_sentences
from quantlab.tasks.data.samples import Dataset, Sample
from quantlab.tasks.data.source import DataSource, Purpose
from quantlab.tasks.embedding.embedder import Embedder, find_interface
from quantlab.tasks.embedding.pooling import (
    model_folder,
    pools_prompt,
    read_pooling,
    read_settings,
)
from quantlab.tasks.names import Names
from quantlab.tasks.objectives import CosineDistance
from quantlab.tasks.runner import Outputs, whole
from quantlab.tasks.task import PREVIEW_LENGTH, Measures, Metrics, Task
from quantlab.tasks.texts import grouped
from quantlab.tasks.token_inputs import token_limit
from quantlab.tasks.tokenizer import load_tokenizer, tokenizer_name


class Embedding(Task):
    name = "embedding"
    criterion = CosineDistance()
    calibration_samples = 64
    search_samples = 16

    def __init__(
        self,
        model: Model,
        tokenizer: str | None,
        names: Names | None = None,
        prompt: str | None = None,
    ) -> None:
        super().__init__(model, tokenizer, names)
        self._interface = find_interface(model, names)
        self._name = tokenizer_name(model.package, tokenizer)
        self._tokenizer = load_tokenizer(self._name)
        folder = model_folder(self._name, with_stages=False)
        self._settings = read_settings(folder)
        self._prompt = self._settings.chosen_prompt(prompt, self._name)
        limits = [self._interface.inputs.length]
        if model.package.metadata.get("quantlab.task") != self.name:
            limits.append(self._settings.length or self._tokenizer.model_max_length)
        self._length = token_limit(*limits)
        self._skipped = self._unpooled_tokens(folder) if self._prompt else 0
        if self._interface.inputs.shows_padding:
            warn("the model has a fixed length and no mask, so padding may change its embeddings.")
        self._own = self.runner(model)

    def runner(self, model: Model) -> Embedder:
        is_own = model.package is self._model.package
        interface = self._interface if is_own else find_interface(model, self._names_for(model))
        pooling = None
        if not interface.is_pooled:
            pooling = read_pooling(model_folder(self._name, with_stages=True), self._name)
            pooling.to(model.device)
        elif self._skipped:
            warn(
                f"{self._name} leaves a prompt out of its pooling (`include_prompt` is false), but "
                "the package pools by itself and is not told where the prompt ends, so its scores "
                "may be below the published ones; use a package that returns its tokens' states."
            )
        padding_token = self._tokenizer.pad_token_id or 0
        return Embedder(model, interface, self._tokenize, padding_token, pooling, self._skipped)

    def read(self, source: DataSource, purpose: Purpose, context: int | None = None) -> Dataset:
        if context is not None:
            raise InputError("`context` is for the causal-lm task; set `convert.length` instead.")
        return super().read(source, purpose)

    def samples(self, source: DataSource, purpose: Purpose) -> Dataset:
        found = read_sentences(source, purpose)
        if purpose == "calibration":
            distinct = list(dict.fromkeys([*found.first, *(found.second or ())]))
            samples = [self._sample(name, group) for name, group in grouped(distinct).items()]
        elif found.second is None or found.scores is None:
            samples = [self._sample(f"sentence {i}", [text]) for i, text in enumerate(found.first)]
        else:
            pairs = enumerate(zip(found.first, found.second, found.scores, strict=True))
            samples = [self._sample(f"pair {i}", [a, b], score) for i, (a, b, score) in pairs]
        return Dataset(found.name, samples, found.column)

    def used(self, sample: Sample) -> object:
        own = self._own
        pooling = own.pooling and (own.pooling.digest, own.skipped)
        return own.fed(sample), own.interface.output, pooling

    def check(self, data: Dataset) -> None:
        encoded = [self._whole(text) for text in _sentences(data.samples)]
        self._interface.inputs.check_vocabulary(max(max(t, default=0) for t in encoded), self._name)
        if cut := sum(len(tokens) > self._length for tokens in encoded):
            warn(
                f"{cut} of the {len(encoded)} sentences taken from {data.name} are longer than the "
                f"model's {self._length} tokens, and are cut to that."
            )

    def preview(self, sample: Sample) -> str:
        texts = (self._tokenizer.decode(self._tokenize(text)) for text in _sentences([sample]))
        return " | ".join(texts)[:PREVIEW_LENGTH]

    def overlap(self, seen: Sequence[Sample], scored: Sequence[Sample]) -> float:
        """A pair is scored as a whole, so it counts when both of its sentences were seen."""
        known = set(_sentences(seen))
        return float(np.mean([known.issuperset(_sentences([sample])) for sample in scored]))

    def measure(self, sample: Sample, outputs: Outputs, reference: Outputs | None) -> Measures:
        loaded = sample.load()
        ours = vectors.directions(whole(outputs["embedding"]), sample.name)
        measures: dict[str, Any] = {
            "text": " | ".join(loaded["sentences"]),
            "truncated": sum(len(self._whole(s)) > self._length for s in loaded["sentences"]),
        }
        if "score" in loaded:
            measures |= {"score": float(loaded["score"]), "similarity": float(ours[0] @ ours[1])}
        elif reference is None:
            raise InputError(
                "on plain sentences the embedding task compares two models; give the float one as "
                "--reference, or give scored pairs."
            )
        if reference is not None:
            theirs = vectors.directions(whole(reference["embedding"]), sample.name)
            measures["cosine"] = vectors.mean_cosine(ours, theirs)
            measures["vectors"] = np.stack([ours, theirs]).astype(np.float32)
            if "score" in loaded:
                measures["float_similarity"] = float(theirs[0] @ theirs[1])
        return measures

    def summarize(self, measures: Sequence[Measures]) -> Metrics:
        def column(key: str) -> list[Any]:
            return [m[key] for m in measures if key in m]

        metrics: Metrics = {}
        if scores := column("score"):
            theirs = column("float_similarity") or None
            metrics |= vectors.spearman(scores, column("similarity"), theirs)
            if metrics["spearman"] is None:
                warn("there is no `spearman`, as the pairs' scores or similarities are all equal.")
        if column("cosine"):
            metrics |= self.criterion.summarize(measures)
            metrics |= vectors.recall(*np.concatenate(column("vectors"), axis=1))
        protocol = {"context": self._length, "truncated": sum(column("truncated"))}
        prompt = {"prompt": self._prompt} if self._prompt else {}
        return metrics | {"unit": "pair" if scores else "sentence"} | protocol | prompt

    def _unpooled_tokens(self, folder: Path) -> int:
        """How many tokens at the start the pooling leaves out, as they are the prompt's."""
        tokens = self._whole("")
        if len(tokens) >= self._length:
            raise InputError(
                f"the prompt takes {len(tokens)} of the model's {self._length} tokens, which "
                "leaves none for a sentence; shorten it, or raise `convert.length`."
            )
        if pools_prompt(folder):
            return 0
        return len(tokens) - any(token in self._tokenizer.all_special_ids for token in tokens[-1:])

    def _sample(self, name: str, sentences: list[str], score: float | None = None) -> Sample:
        loaded = {"sentences": np.array(sentences, object)}
        if score is not None:
            loaded["score"] = np.array(score)
        digest = fingerprint([self._prepared(s) for s in sentences], score, self._length)
        return Sample(name, digest, loaded.copy)

    def _prepared(self, sentence: str) -> str:
        text = self._prompt + sentence
        return text.lower() if self._settings.lowers_case else text

    def _whole(self, sentence: str) -> list[int]:
        return self._tokenizer(self._prepared(sentence), verbose=False)["input_ids"]

    def _tokenize(self, sentence: str) -> list[int]:
        text = self._prepared(sentence)
        tokens = self._tokenizer(text, truncation=True, max_length=self._length)["input_ids"]
        return tokens or [self._tokenizer.unk_token_id or 0]


def _sentences(samples: Sequence[Sample]) -> list[str]:
    return [text for sample in samples for text in sample.load()["sentences"]]
