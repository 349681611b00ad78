"""Speech recognition: fitted and searched by the KL of logits, scored by word error rate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from quantlab.runtime.model import Model
from quantlab.support.cache import fingerprint
from quantlab.support.errors import InputError, warn
from quantlab.support.files import read_json, user_path
from quantlab.tasks.data.audio import Utterance, read_utterances
from quantlab.tasks.data.samples import Dataset, Sample
from quantlab.tasks.data.source import DataSource, Purpose
from quantlab.tasks.distributions import fisher_probe, mean_kl
from quantlab.tasks.intervals import with_interval
from quantlab.tasks.names import Names
from quantlab.tasks.runner import Outputs, Runner, whole
from quantlab.tasks.speech.ctc import Ctc
from quantlab.tasks.speech.wer import Normalizer, count_errors, normalizer, summarize_errors
from quantlab.tasks.speech.whisper import UtteranceOutputs, Whisper
from quantlab.tasks.task import Measures, Metrics, NonFiniteOutputError, Task
from quantlab.tasks.tokenizer import tokenizer_name


@dataclass(frozen=True, kw_only=True)
class _Spoken(Sample):
    """Only a sample that `is_scored` is decoded."""

    utterance: Utterance = field(compare=False)
    is_scored: bool


class Speech(Task):
    """A model of several packages is taken for Whisper, and one package for a CTC model."""

    name = "speech"
    objective = "kl"
    search_samples = 16
    tolerated_overlap = 0.0

    def __init__(
        self,
        model: Model,
        tokenizer: str | None,
        names: Names | None = None,
        language: str | None = None,
    ) -> None:
        _refuse_lone_part(model)
        self._recognizer = (
            Whisper(model, tokenizer, names, language) if model.parts else Ctc(model, tokenizer)
        )
        self._source = tokenizer_name(model.package, tokenizer)
        self._language = language
        self._normalizer: Normalizer | None = None
        if model.parts:
            # An utterance gives the decoder only some 25 rows, and its layers have 1,536 inputs.
            self.calibration_samples = 96

    def runner(self, model: Model) -> Runner:
        if bool(model.parts) != isinstance(self._recognizer, Whisper):
            raise InputError(
                "the reference and the model have different numbers of packages; give the float "
                "model that the model was made from."
            )
        return self._recognizer.runner(model)

    def read(self, source: DataSource, purpose: Purpose, context: int | None = None) -> Dataset:
        if context is not None:
            raise InputError("`context` applies only to text; remove it.")
        corpus, is_scored = read_utterances(source, purpose), purpose == "evaluation"
        if is_scored:
            own = user_path(self._source) / "normalizer.json"
            self._normalizer = normalizer(self._language, read_json(own) if own.is_file() else None)
        return Dataset(corpus.name, [self._sample(each, is_scored) for each in corpus.utterances])

    def check(self, data: Dataset) -> None:
        """Audio of any length is chunked, and reading it has checked the rest."""

    def overlap(self, seen: Sequence[Sample], scored: Sequence[Sample]) -> float:
        known = set(map(_sound, seen))
        return sum(_sound(sample) in known for sample in scored) / len(scored)

    def measure(self, sample: Sample, outputs: Outputs, reference: Outputs | None) -> Measures:
        if not (isinstance(sample, _Spoken) and sample.is_scored):
            assert reference is not None
            return {"kl": self._kl(sample, outputs, reference)}
        truth = sample.utterance.transcript
        assert truth is not None and self._normalizer is not None
        float_text = None if reference is None else self._text(reference)
        measures = count_errors(truth, self._text(outputs), float_text, self._normalizer)
        measures["seconds"] = sample.utterance.seconds
        if isinstance(outputs, UtteranceOutputs):
            measures["unended"] = int(outputs.is_unended)
        if reference is not None:
            measures["kl"] = 0.0 if reference is outputs else self._kl(sample, outputs, reference)
        return measures

    def summarize(self, measures: Sequence[Measures]) -> Metrics:
        assert self._normalizer is not None
        metrics = summarize_errors(measures)
        if "kl" in measures[0]:
            metrics |= with_interval("kl", [max(m["kl"], 0.0) for m in measures])
        decoding = "greedy CTC"
        if isinstance(self._recognizer, Whisper):
            decoding = self._recognizer.decoding
            metrics["unended"] = sum(m["unended"] for m in measures)
        if metrics.get("unended"):
            warn(
                "on some utterances the decoder never ended, and was stopped at the model's limit; "
                "`unended` counts them, and their words count as errors."
            )
        return metrics | {
            "audio_seconds": sum(m["seconds"] for m in measures),
            "unit": "word",
            "normalizer": self._normalizer.name,
            "decoding": decoding,
        }

    def loss(self, measures: Measures) -> float:
        return measures["kl"]

    def divergence(self, sample: Sample, outputs: Outputs, reference: Outputs) -> Tensor:
        if isinstance(outputs, UtteranceOutputs) and isinstance(reference, UtteranceOutputs):
            # Two packages may hold different numbers of tokens, so only what both reach counts.
            followed = reference.transcript
            ours, theirs = (hearing.logits(followed) for hearing in (outputs, reference))
            return mean_kl(ours[: len(theirs)], theirs[: len(ours)])
        ours, theirs = whole(outputs["logits"]), whole(reference["logits"])
        if ours.shape != theirs.shape:
            raise InputError(
                f"on {sample.name}, the model's logits are {list(ours.shape)} and the reference's "
                f"{list(theirs.shape)}; give the float model that the model was made from."
            )
        return mean_kl(ours, theirs)

    def probe(self, sample: Sample, outputs: Outputs, generator: torch.Generator) -> Tensor:
        return fisher_probe(whole(outputs["logits"]), generator)

    def _sample(self, utterance: Utterance, is_scored: bool) -> Sample:
        sample = self._recognizer.sample(utterance)
        if is_scored:
            sample = replace(sample, digest=fingerprint(sample.digest, utterance.transcript))
        return _Spoken(**vars(sample), utterance=utterance, is_scored=is_scored)

    def _kl(self, sample: Sample, outputs: Outputs, reference: Outputs) -> float:
        if not math.isfinite(kl := self.divergence(sample, outputs, reference).item()):
            raise NonFiniteOutputError(f"the model's logits hold NaN or inf on {sample.name}.")
        return kl

    def _text(self, outputs: Outputs) -> str:
        if isinstance(self._recognizer, Ctc):
            return self._recognizer.decode(outputs)
        assert isinstance(outputs, UtteranceOutputs)
        return outputs.text


def _sound(sample: Sample) -> str:
    return sample.utterance.digest if isinstance(sample, _Spoken) else sample.digest


def _refuse_lone_part(model: Model) -> None:
    for name, kind in model.inputs.items():
        if sum(size != 1 for size in (kind.shape or ())[1:]) > 1:
            raise InputError(
                f"{model.package.path.name} takes '{name}' as {kind}, where a CTC model takes a "
                "waveform. For Whisper, give the folder that holds the encoder and the decoder, "
                "or `model: {encoder: PATH, decoder: PATH}` in a recipe."
            )
