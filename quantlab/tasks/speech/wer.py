"""Word and character error rates."""

from collections.abc import Sequence
from typing import Any

import jiwer
import numpy as np

from quantlab.support.errors import InputError
from quantlab.tasks.intervals import with_interval
from quantlab.tasks.metrics import Measures, Metrics
from quantlab.tasks.speech.normalizers import Normalizer


def count_errors(
    reference: str, hypothesis: str, float_hypothesis: str | None, normalize: Normalizer
) -> dict[str, Any]:
    """One utterance's measures. Where the reference has no words, `wer` counts as if it had one."""
    truth, heard = normalize(reference), normalize(hypothesis)
    words, count = jiwer.process_words(truth, heard), len(truth.split())
    # The spaces that make each character a word are not characters of the text.
    spelled = [t.replace(" ", "") if normalize.is_by_character else t for t in (truth, heard)]
    measures = {
        "reference": reference,
        "transcript": hypothesis,
        "wer": 100 * _errors(words) / max(count, 1),
        "words": count,
        "substitutions": words.substitutions,
        "deletions": words.deletions,
        "insertions": words.insertions,
        "characters": len(spelled[0]),
        "character_errors": _errors(jiwer.process_characters(spelled[0], spelled[1])),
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
