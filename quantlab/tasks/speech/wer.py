"""Word and character error rates, after Whisper's text normalization (Radford et al. 2022)."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jiwer
import numpy as np

from quantlab.support.errors import InputError, first_line, warn
from quantlab.support.quiet import silenced
from quantlab.tasks.intervals import with_interval
from quantlab.tasks.metrics import Measures, Metrics

SPELLINGS_SOURCE = "openai/whisper-tiny"
"""Its `normalizer.json` is the British-to-American table of the standard normalization."""

_UNSPACED = {
    "zh": "chinese",
    "yue": "cantonese",
    "ja": "japanese",
    "th": "thai",
    "lo": "lao",
    "my": "myanmar",
}
"""Written without spaces, so that Whisper's evaluation counts each character as a word."""


@dataclass(frozen=True)
class Normalizer:
    """`name` is for the protocol: error rates compare only under the same one."""

    name: str
    clean: Callable[[str], str]

    def __call__(self, text: str) -> str:
        return " ".join(self.clean(text).split())


def normalizer(language: str | None, spellings: Mapping[str, str] | None = None) -> Normalizer:
    """No language means English. Without `spellings`, the standard table comes from the hub."""
    with silenced():
        from transformers.models.whisper import english_normalizer as whisper

    code = (language or "en").strip("<|>").lower().replace("_", "-").partition("-")[0]
    if code in _UNSPACED or code in _UNSPACED.values():
        return Normalizer("whisper-basic (by character)", whisper.BasicTextNormalizer(False, True))
    if code not in ("en", "eng", "english"):
        return Normalizer("whisper-basic", whisper.BasicTextNormalizer())
    table = _standard_spellings() if spellings is None else spellings
    name = f"whisper-english ({len(table) or 'no'} spellings)"
    return Normalizer(name, whisper.EnglishTextNormalizer(table))


def count_errors(
    reference: str, hypothesis: str, float_hypothesis: str | None, normalize: Callable[[str], str]
) -> dict[str, Any]:
    """One utterance's measures. Where the reference has no words, `wer` counts as if it had one."""
    truth, heard = normalize(reference), normalize(hypothesis)
    words, count = jiwer.process_words(truth, heard), len(truth.split())
    measures = {
        "reference": reference,
        "transcript": hypothesis,
        "wer": 100 * _errors(words) / max(count, 1),
        "words": count,
        "substitutions": words.substitutions,
        "deletions": words.deletions,
        "insertions": words.insertions,
        "characters": len(truth),
        "character_errors": _errors(jiwer.process_characters(truth, heard)),
    }
    if float_hypothesis is not None:
        before = jiwer.process_words(truth, normalize(float_hypothesis))
        measures["extra_errors"] = _errors(words) - _errors(before)
    return measures


def summarize_errors(measures: Sequence[Measures]) -> Metrics:
    """Corpus rates in percent: all the errors over all the words, not a mean of utterances."""

    def column(name: str) -> np.ndarray:
        return np.array([measure[name] for measure in measures])

    counts = {name: column(name) for name in ("substitutions", "deletions", "insertions")}
    words = column("words")
    if not words.sum():
        raise InputError(
            "the transcripts have no words after normalization, so there is no error rate; "
            "score on data with speech in it."
        )
    metrics: Metrics = {
        **_rate("wer", np.sum(list(counts.values()), axis=0), words),
        **_rate("cer", column("character_errors"), column("characters")),
        **{name: int(count.sum()) for name, count in counts.items()},
        "words": int(words.sum()),
    }
    if "extra_errors" in measures[0]:
        # Resampling each utterance's difference makes the interval a paired one.
        extra = column("extra_errors")
        metrics |= _rate("wer_change", extra, words)
        metrics["worse_share"] = float(np.mean(extra > 0))
        metrics["better_share"] = float(np.mean(extra < 0))
    return metrics


def _errors(output: jiwer.WordOutput | jiwer.CharacterOutput) -> int:
    return output.substitutions + output.deletions + output.insertions


def _rate(name: str, errors: np.ndarray, units: np.ndarray) -> Metrics:
    # A resample may draw only empty references; it then counts as one word.
    least, rows = 1 / len(units), np.stack([errors, units], axis=1).tolist()
    interval = with_interval(name, rows, lambda m: 100 * m[..., 0] / np.maximum(m[..., 1], least))
    return interval | {name: float(100 * errors.sum() / units.sum())}


def _standard_spellings() -> Mapping[str, str]:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        with silenced():
            file = try_to_load_from_cache(SPELLINGS_SOURCE, "normalizer.json")
            if not isinstance(file, str):
                file = hf_hub_download(SPELLINGS_SOURCE, "normalizer.json")
        return json.loads(Path(file).read_bytes())
    except Exception as error:  # The hub's client raises many kinds, its HTTP library's included.
        warn(
            f"British spellings count as errors against American ones, so WER may be above "
            f"published figures: normalizer.json of {SPELLINGS_SOURCE} cannot be fetched "
            f"({first_line(error)})."
        )
        return {}
