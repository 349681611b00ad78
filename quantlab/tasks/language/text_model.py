"""A language model with its tokenizer, for texts of any length up to its window."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from quantlab.runtime.short_windows import ShortExecutor
from quantlab.support import progress
from quantlab.support.errors import InputError, first_line
from quantlab.support.quiet import without_logs
from quantlab.tasks.language.model import LanguageModel
from quantlab.tasks.preprocessors import load_generation_config
from quantlab.tasks.runner import Rows
from quantlab.tasks.tokenizer import load_tokenizer

_TOLERANCES = {"fp32": 1e-3, "fp16": 2e-2}
"""Of the logits' spread. Sums taken in another order differ by a tenth of this or less."""


def check_language_model(name: str, kind: str) -> None:
    if kind != "causal-lm":
        raise InputError(f"this needs a language model, but {name} is of the kind '{kind}'.")


class Words:
    """A tokenizer by its name, and the tokens that end an answer."""

    def __init__(self, name: str) -> None:
        self.name, self.tokenizer = name, load_tokenizer(name)

    @cached_property
    def ends(self) -> list[int]:
        """The tokenizer's own comes first. A chat model's settings often list another."""
        listed = None
        with suppress(InputError):  # A tokenizer need not come with a model's settings.
            listed = load_generation_config(self.name).eos_token_id
        found = [self.tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
        return [token for token in dict.fromkeys(found) if token is not None]

    def encode(self, text: str, adds_special: bool = True) -> list[int]:
        with without_logs():  # It warns if the text is longer than the source model's context.
            return self.tokenizer(text, add_special_tokens=adds_special)["input_ids"]

    def continuation(self, before: Sequence[int], tokens: Sequence[int]) -> str:
        """Many tokenizers drop the space that starts a text, so the tokens are read in context."""
        start, whole, alone = (
            self.tokenizer.decode(part, skip_special_tokens=True)
            for part in (list(before), [*before, *tokens], list(tokens))
        )
        return whole[len(start) :] if whole.startswith(start) else alone

    def chat(self, messages: Sequence[Mapping[str, str]], starts_answer: bool = True) -> str:
        """A chat as text. Without `starts_answer`, its last message is left open."""
        if not self.tokenizer.chat_template:
            raise InputError(
                f"the tokenizer of {self.name} has no chat template; give plain text, or set "
                "--tokenizer to one that has."
            )
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=starts_answer,
                continue_final_message=not starts_answer,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise InputError(
                f"the chat template of {self.name} refuses the chat ({first_line(error)}); give "
                "plain text."
            ) from error


class TextModel:
    """`length` is the most tokens that it reads: the package's window, or a shorter `context`."""

    def __init__(self, whole: LanguageModel, words: Words, context: int | None = None) -> None:
        self.model, self.words, self._whole = whole.model, words, whole
        self.length, self.vocabulary = context or self._whole.length, self._whole.vocabulary
        if self.length > self._whole.length:
            raise InputError(
                f"a `context` of {context} is longer than the model's window; use "
                f"{self._whole.length} or less."
            )

    def logits(self, tokens: Sequence[int]) -> Tensor | Rows:
        """[tokens, vocabulary]"""
        self.check(tokens)
        if self._short is None or len(tokens) >= self._whole.length:
            return self._whole.logits(tokens)
        return self._short_logits(self._short, tokens)

    def start(self) -> Callable[[Sequence[int]], Tensor]:
        """A new sequence: a function from its next tokens to the logits after the last."""
        cached, seen = self._whole.start() if self._short is None else None, list[int]()

        def feed(tokens: Sequence[int]) -> Tensor:
            self.check(tokens)
            seen.extend(tokens)
            return cached(tokens) if cached else self.logits(seen)[len(seen) - 1 :][0]

        return feed

    def check(self, tokens: Sequence[int]) -> None:
        if max(tokens) >= self.vocabulary:
            raise InputError(
                f"the tokenizer {self.words.name} gives the token {max(tokens)}, but the model has "
                f"only {self.vocabulary}; set `tokenizer` or --tokenizer to the model's own."
            )

    @property
    def fewest_positions(self) -> int:
        """How many positions a call computes, however few tokens there are."""
        whole = [n for n, kind in self.model.inputs.items() if not kind.dtype.is_float]
        sizes = (math.prod(size or 1 for size in self.model.inputs[n].shape or ()) for n in whole)
        return 1 if self._short else max(sizes, default=1)

    @property
    def _takes_only_a_window(self) -> bool:
        model, shapes = self.model, [kind.shape for kind in self.model.inputs.values()]
        is_plain = len(model.executors) == len(model.outputs) == 1 and not model.runs_whole
        return is_plain and not model.states and shapes == [(1, self._whole.length)]

    @cached_property
    def _short(self) -> ShortExecutor | None:
        """Spares a graph of one fixed length its padding, if that gives a whole window's logits."""
        length = self._whole.length
        if not self._takes_only_a_window or length < 4:
            return None
        tokens = np.random.default_rng(0).integers(self.vocabulary, size=length // 2 + 1).tolist()
        with torch.no_grad(), suppress(InputError):
            expected, short = self._whole.logits(tokens)[:], ShortExecutor(self.model.executors[0])
            spread = (expected.amax(1) - expected.median(1).values).max().item()
            room = _TOLERANCES[self.model.precision] * spread
            found = (self._short_logits(short, tokens[:count]) for count in (2, len(tokens)))
            if all(torch.allclose(rows, expected[: len(rows)], atol=room) for rows in found):
                return short
        progress.say(f"{self.model.package.path.name} runs its whole window for any text.")
        return None

    def _short_logits(self, short: ShortExecutor, tokens: Sequence[int]) -> Tensor:
        fed = torch.tensor([list(tokens) * (1 + (len(tokens) == 1))], device=short.device)
        (logits,) = short.start(dict.fromkeys(self.model.inputs, fed)).finish().values()
        if logits.shape != (*fed.shape, self.vocabulary):
            raise InputError(f"the logits of {len(tokens)} tokens are {list(logits.shape)}.")
        return logits[0, : len(tokens)]
