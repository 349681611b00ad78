"""Draw prompts of each kind, as a tokenizer's tokens."""

from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from string import Template
from typing import Any

import numpy as np
from ruamel.yaml import YAML

from quantlab.tasks.data.chats import Chat
from quantlab.tasks.data.mix import turns
from quantlab.tasks.language.templates import render
from quantlab.tasks.language.tokens import added_tokens

_ANSWER = "Its answer goes here"


@cache
def catalogue() -> dict[str, Any]:
    return YAML(typ="safe").load(files(__package__).joinpath("prompts.yaml").read_text("utf-8"))


def prompts_of(row: int, tokenizer: Any, seed: int) -> Iterator[list[int]]:
    """An endless supply for one row of text, all of one kind.

    Rows take the kinds in turn, by their shares, and start with every prompt before any repeats.
    """
    names, kinds = zip(*catalogue()["kinds"].items(), strict=True)
    *earlier, own = turns([kind["share"] for kind in kinds], row + 1, [row + 1] * len(kinds))
    texts, generator = kinds[own]["prompts"], np.random.default_rng([seed, row])
    order = np.random.default_rng(seed).permutation(len(texts))
    text = texts[order[earlier.count(own) % len(texts)]]
    while True:
        yield _encoded(_filled(text, generator), names[own] == "chat", tokenizer)
        text = texts[generator.integers(len(texts))]


def _filled(text: str, generator: np.random.Generator) -> str:
    a, b = generator.integers(2, [400, 60]).tolist()
    topic = generator.choice(catalogue()["topics"])
    return Template(text).safe_substitute(topic=topic, a=a, b=b, sum=a + b, product=a * b)


def _encoded(text: str, is_chat: bool, tokenizer: Any) -> list[int]:
    beginning, _ = added_tokens(tokenizer) or ([], [])
    if is_chat:
        messages = [{"role": "user", "content": text}, {"role": "assistant", "content": _ANSWER}]
        chat, whole = Chat("a prompt", messages), None
        if tokenizer.chat_template:
            # A chat template writes all the special tokens that it wants.
            (whole,), beginning = render([chat], tokenizer), []
        text = (whole or chat.plain).partition(_ANSWER)[0].rstrip(" ")
    return beginning + tokenizer(text, add_special_tokens=False)["input_ids"]
