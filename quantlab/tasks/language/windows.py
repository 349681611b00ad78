"""Cut tokens into windows that each start as the model expects a text to start."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantlab.support.errors import InputError
from quantlab.tasks.data.samples import Sample

Beginning = tuple[int, ...]
"""What a tokenizer puts before every text: nothing, one token or, as for GLM, two."""


@dataclass(frozen=True)
class Window(Sample):
    """It starts with `beginning`, whose tokens are never targets, wherever they occur."""

    beginning: Beginning = ()


def beginning_of(tokenizer: Any) -> Beginning:
    """Try the tokenizer, as many name a `bos_token` and never add it."""
    whole, bare = (tokenizer("a", add_special_tokens=add)["input_ids"] for add in (True, False))
    for start in range(len(whole) - len(bare) + 1):
        if whole[start : start + len(bare)] == bare:
            return tuple(whole[:start])
    raise InputError(
        "cannot tell whether the tokenizer starts a text with a special token; set `bos: false` "
        "or --no-bos to cut its tokens into windows as they are."
    )


def cut(tokens: np.ndarray, length: int, beginning: Beginning) -> Iterator[np.ndarray]:
    """Each window is `beginning`, once, and then the next tokens. The last may be shorter."""
    first, room = np.array(beginning, tokens.dtype), length - len(beginning)
    if room < 1:
        raise InputError(f"a window of {length} has no room for text; set a longer `context`.")
    while True:
        while beginning and tuple(tokens[: len(beginning)]) == beginning:
            tokens = tokens[len(beginning) :]
        if not len(tokens):
            return
        yield np.concatenate([first, tokens[:room]])
        tokens = tokens[room:]
