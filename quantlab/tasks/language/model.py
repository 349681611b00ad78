"""Any language model that can be scored, as logits for tokens."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from quantlab.runtime.executor import Weights
from quantlab.runtime.model import Model
from quantlab.support.errors import InputError
from quantlab.tasks.decoding.decoder import decoder
from quantlab.tasks.language.inputs import LanguageInputs, find_interface
from quantlab.tasks.names import Names
from quantlab.tasks.runner import Rows


class LanguageModel:
    """`length` is the most tokens that a sequence may have."""

    def __init__(self, model: Model, names: Names | None = None) -> None:
        self.model, self._interface = model, find_interface(model, names)
        self.length, self.vocabulary = self._interface.length, self._interface.vocabulary
        if not isinstance(self._interface, LanguageInputs):
            self._steps = decoder(model, self._interface, lambda s: s.load()["tokens"])

    def logits(self, tokens: Sequence[int], weights: Weights | None = None) -> Tensor | Rows:
        """[tokens, vocabulary]. Row i predicts the token after `tokens[i]`."""
        interface, array = self._interface, np.asarray(tokens, np.int32)
        self._check_fits(len(array))
        if not isinstance(interface, LanguageInputs):
            return self._steps.logits(array, range(len(array)), weights)
        inputs = interface.inputs(np.pad(array, (0, self.length - len(array)), mode="edge"))
        values = self.model.prepare(inputs, self.model.make_state())
        output = self.model.forward(values, weights)[interface.logits]
        output = output.reshape(-1, self.vocabulary)[: len(array)]
        return output.clamp(min=torch.finfo().tiny).log() if interface.is_softmax else output

    def start(self, weights: Weights | None = None) -> Callable[[Sequence[int]], Tensor]:
        """A new sequence: a function from its next tokens to the logits after the last."""
        seen: list[int] = []
        is_cached = not isinstance(self._interface, LanguageInputs)
        step = self._steps.stepper(weights) if is_cached else None

        def feed(tokens: Sequence[int]) -> Tensor:
            first = len(seen)
            self._check_fits(first + len(tokens))
            seen.extend(tokens)
            if step is None:
                return self.logits(seen, weights)[len(seen) - 1 :][0]
            return [step(seen[position], position) for position in range(first, len(seen))][-1]

        return feed

    def _check_fits(self, count: int) -> None:
        if not 0 < count <= self.length:
            raise InputError(f"the model takes 1 to {self.length} tokens, not {count}.")
