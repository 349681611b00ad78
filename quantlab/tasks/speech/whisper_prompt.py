"""The tokens that Whisper's decoding starts with, ends at, and never picks."""

from dataclasses import dataclass
from typing import Any

from quantlab.support.errors import InputError, unknown
from quantlab.tasks.preprocessors import load_generation_config
from quantlab.tasks.speech.normalizers import language_code

_MULTILINGUAL_VOCABULARY = 51865


@dataclass(frozen=True)
class Prompt:
    """`suppressed` tokens are never picked, and `suppressed_first` not right after `tokens`."""

    language: str
    tokens: tuple[int, ...]
    end: int
    suppressed: tuple[int, ...]
    suppressed_first: tuple[int, ...]


def load_prompt(name: str, tokenizer: Any, language: str | None) -> Prompt:
    """To transcribe `language`, a code or an English name, with no timestamps."""
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    code = language_code(language)
    vocabulary = tokenizer.get_added_vocab()
    config = load_generation_config(name)

    def token(text: str) -> int:
        if (number := vocabulary.get(f"<|{text}|>")) is None:
            raise InputError(
                f"the tokenizer of {name} has no <|{text}|>, so it is not Whisper's; set "
                "`tokenizer` or --tokenizer to the model that the packages were made from."
            )
        return number

    start, choices = token("startoftranscript"), []
    if getattr(config, "is_multilingual", len(tokenizer) >= _MULTILINGUAL_VOCABULARY):
        known = [key for key in LANGUAGES if f"<|{key}|>" in vocabulary]
        if known and code not in known:
            raise unknown("language", language or code, [LANGUAGES[key] for key in known])
        choices = [token(code), token("transcribe")]
    elif code != "en":
        raise InputError(f"{name} knows only English; remove `language`, or use another model.")
    return Prompt(
        code,
        (start, *choices, token("notimestamps")),
        token("endoftext"),
        tuple(config.suppress_tokens or ()),
        tuple(config.begin_suppress_tokens or ()),
    )
