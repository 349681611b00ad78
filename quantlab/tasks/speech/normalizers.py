"""Normalize transcripts for scoring, as Whisper's evaluation does (Radford et al. 2022).

Its normalizer for other languages than English deletes combining marks, which are the vowels of
Hindi, Thai and many more. This one keeps them.
"""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from quantlab.support.errors import first_line, warn
from quantlab.support.quiet import silenced

SPELLINGS_SOURCE = "openai/whisper-tiny"
"""Its `normalizer.json` is the British-to-American table of the standard normalization."""

_UNSPACED = ("zh", "yue", "ja", "th", "lo", "my")
"""Written without spaces, so that Whisper's evaluation counts each character as a word."""
_UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "MYANMAR")

_THREE_LETTERS = {"eng": "en", "jpn": "ja", "tha": "th", "mya": "my", "zho": "zh", "cmn": "zh"}
"""ISO 639-3 codes, which many CTC models use, of the languages that are normalized specially."""


@dataclass(frozen=True)
class Normalizer:
    """`name` is for the protocol: error rates compare only under the same one."""

    name: str
    clean: Callable[[str], str]
    is_by_character: bool = False
    spellings: Mapping[str, str] = field(default_factory=dict)

    def __call__(self, text: str) -> str:
        words = self.clean(text).split()
        return " ".join("".join(words) if self.is_by_character else words)

    def warn_if_unsuited(self, transcripts: Iterable[str]) -> None:
        """A CTC model needs no `language`, so a wrong or missing one would go unnoticed."""
        letters = (c for text in transcripts for c in text if c.isalpha())
        scripts = Counter(unicodedata.name(c, "").partition(" ")[0] for c in letters)
        half = scripts.total() / 2
        is_unspaced = sum(scripts[script] for script in _UNSPACED_SCRIPTS) > half
        is_foreign = self.name.startswith("whisper-english") and scripts["LATIN"] < half
        if is_foreign or (is_unspaced and not self.is_by_character):
            warn(
                f"the transcripts are mostly in {scripts.most_common(1)[0][0]} characters, which "
                f"the normalizer {self.name} does not suit, so the error rates mislead; set "
                "`language` or --language to the language that is spoken."
            )


def language_code(language: str | None) -> str:
    """Whisper's code for a name, an alias or a tag such as `zh-CN`. No language means English."""
    with silenced():
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    asked = (language or "en").strip("<|> ").lower()
    codes = TO_LANGUAGE_CODE | _THREE_LETTERS
    first = re.split("[-_ ]", asked)[0]
    return codes.get(asked) or codes.get(first, first)


def normalizer(language: str | None, spellings: Mapping[str, str] | None = None) -> Normalizer:
    """Without `spellings`, the standard table for English comes from the hub."""
    if (code := language_code(language)) in _UNSPACED:
        return Normalizer("basic-with-marks (by character)", _basic, is_by_character=True)
    if code != "en":
        return Normalizer("basic-with-marks", _basic)
    from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

    table = _standard_spellings() if spellings is None else spellings
    name = f"whisper-english ({len(table) or 'no'} spellings)"
    return Normalizer(name, EnglishTextNormalizer(table), spellings=table)


def _basic(text: str) -> str:
    """Lower the case, and remove bracketed asides, punctuation and symbols."""
    text = re.sub(r"\([^)]+?\)", "", re.sub(r"[<\[][^>\]]*[>\]]", "", text))
    # Turkish's dotted capital I leaves a second dot when it is lowered.
    text = unicodedata.normalize("NFKC", text).lower().replace("i\N{COMBINING DOT ABOVE}", "i")
    kept = [" "]
    for character in text.replace("\N{ZERO WIDTH SPACE}", " "):
        kind = unicodedata.category(character)[0]
        # A mark goes with the character that it stands on, such as an emoji.
        is_dropped = kind in "SP" or (kind == "M" and kept[-1].isspace())
        kept.append(" " if is_dropped else character)
    return "".join(kept)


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
