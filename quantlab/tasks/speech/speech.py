"""Speech recognition: fitted and searched by the KL of logits, scored by word error rate."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from torch import Tensor

from quantlab.runtime.model import Model
from quantlab.support.cache import fingerprint
from quantlab.support.errors import InputError, warn
from quantlab.support.files import user_path
from quantlab.support.text_file import read_json
from quantlab.tasks.data.audio import Utterance, read_utterances
from quantlab.tasks.data.samples import Dataset, Sample
from quantlab.tasks.data.source import DataSource, Purpose
from quantlab.tasks.metrics import other_reference
from quantlab.tasks.names import Names
from quantlab.tasks.objectives import KlDivergence
from quantlab.tasks.runner import Outputs, Runner
from quantlab.tasks.speech.ctc import Ctc
from quantlab.tasks.speech.normalizers import Normalizer, normalizer
from quantlab.tasks.speech.wer import count_errors, summarize_errors
from quantlab.tasks.speech.whisper import UtteranceOutputs, Whisper
from quantlab.tasks.task import PREVIEW_LENGTH, Measures, Metrics, Task
from quantlab.tasks.tokenizer import tokenizer_name


@dataclass(frozen=True, kw_only=True)
class _Spoken(Sample):
    """A recording. It is transcribed only if it `is_scored`."""

    utterance: Utterance = field(compare=False)
    is_scored: bool


class Speech(Task):
    """Treats a model of several packages as Whisper, and a single package as a CTC model."""

    name = "speech"
    criterion = KlDivergence()
    search_samples = 16
    tolerated_overlap = 0.0

    def __init__(
        self,
        model: Model,
        tokenizer: str | None,
        names: Names | None = None,
        language: str | None = None,
    ) -> None:
        super().__init__(model, tokenizer, names)
        _refuse_lone_part(model)
        self._source = name = tokenizer_name(model.package, tokenizer)
        self._recognizer = (
            Whisper(model, name, names, language) if model.parts else Ctc(model, name)
        )
        self._language = language
        if model.parts:
            # An utterance gives the decoder only some 25 rows, and its layers have 1,536 inputs.
            self.calibration_samples = 96

    def runner(self, model: Model) -> Runner:
        if bool(model.parts) != isinstance(self._recognizer, Whisper):
            raise other_reference("the reference and the model have different numbers of packages")
        return self._recognizer.runner(model)

    def samples(self, source: DataSource, purpose: Purpose) -> Dataset:
        corpus, is_scored = read_utterances(source, purpose), purpose == "evaluation"
        if is_scored:
            self._normalizer.warn_if_unsuited(u.transcript or "" for u in corpus.utterances)
        samples = [self._sample(each, is_scored) for each in corpus.utterances]
        return Dataset(corpus.name, samples, corpus.column)

    def used(self, sample: Sample) -> object:
        fed = self._recognizer.fed(sample)
        return (fed, self._scoring) if isinstance(sample, _Spoken) and sample.is_scored else fed

    def preview(self, sample: Sample) -> str:
        assert isinstance(sample, _Spoken)
        said = (sample.utterance.transcript or "(no transcript)")[:PREVIEW_LENGTH]
        return f"{sample.name}, {sample.utterance.seconds:.1f} s: {said}"

    def measure(self, sample: Sample, outputs: Outputs, reference: Outputs | None) -> Measures:
        if not (isinstance(sample, _Spoken) and sample.is_scored):
            return super().measure(sample, outputs, reference)
        truth, decode = sample.utterance.transcript, self._recognizer.decode
        assert truth is not None
        float_text = None if reference is None else decode(reference)
        measures = count_errors(truth, decode(outputs), float_text, self._normalizer)
        measures["seconds"] = sample.utterance.seconds
        if isinstance(outputs, UtteranceOutputs):
            measures["unended"] = int(outputs.is_unended)
        if reference is not None:
            is_same = reference is outputs
            measures |= {"kl": 0.0} if is_same else super().measure(sample, outputs, reference)
        return measures

    def summarize(self, measures: Sequence[Measures]) -> Metrics:
        if "seconds" not in measures[0]:
            return super().summarize(measures)  # Calibration samples are not transcribed.
        metrics = summarize_errors(measures)
        if "kl" in measures[0]:
            metrics |= self.criterion.summarize(measures)
        if "unended" in measures[0]:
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
            "decoding": self._recognizer.decoding,
        }

    @cached_property
    def _normalizer(self) -> Normalizer:
        own = user_path(self._source) / "normalizer.json"
        return normalizer(self._language, read_json(own) if own.is_file() else None)

    @cached_property
    def _scoring(self) -> str:
        """A digest of how tokens become the words that are scored."""
        tokens = self._recognizer.tokenizer.get_vocab()
        # Decoding every token shows the settings too, such as which one is a CTC model's blank.
        text = self._recognizer.text([sorted(tokens.values())])
        cleans_up = self._recognizer.tokenizer.clean_up_tokenization_spaces
        normalizing = self._normalizer.name, self._normalizer.spellings
        return fingerprint(tokens, text, cleans_up, normalizing)

    def _pair(self, sample: Sample, outputs: Outputs, reference: Outputs) -> tuple[Tensor, Tensor]:
        if isinstance(outputs, UtteranceOutputs) and isinstance(reference, UtteranceOutputs):
            # Two packages may hold different numbers of tokens, so compare up to the shorter.
            ours, theirs = (each.logits(reference.transcript) for each in (outputs, reference))
            return ours[: len(theirs)], theirs[: len(ours)]
        ours, theirs = super()._pair(sample, outputs, reference)
        if ours.shape != theirs.shape:
            raise other_reference(
                f"on {sample.name}, the model's logits are {list(ours.shape)} and the reference's "
                f"{list(theirs.shape)}"
            )
        return ours, theirs

    def _digests(self, sample: Sample) -> list[str]:
        return [sample.utterance.digest if isinstance(sample, _Spoken) else sample.digest]

    def _sample(self, utterance: Utterance, is_scored: bool) -> Sample:
        sample = self._recognizer.sample(utterance)
        if is_scored:
            sample = replace(sample, digest=fingerprint(sample.digest, utterance.transcript))
        return _Spoken(**vars(sample), utterance=utterance, is_scored=is_scored)


def _refuse_lone_part(model: Model) -> None:
    for name, kind in model.inputs.items():
        if sum(size != 1 for size in (kind.shape or ())[1:]) > 1:
            raise InputError(
                f"{model.package.path.name} takes '{name}' as {kind}, where a CTC model takes a "
                "waveform. For Whisper, give the folder that holds the encoder and the decoder, "
                "or `model: {encoder: PATH, decoder: PATH}` in a recipe."
            )
