"""Any language model that can be scored, as logits for tokens."""

from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from quantlab.mil.program import Op
from quantlab.runtime.executor import Weights
from quantlab.runtime.model import Model
from quantlab.support.errors import InputError
from quantlab.tasks.data.samples import Sample
from quantlab.tasks.decoding.checks import batch_if_alike, checked_interface
from quantlab.tasks.decoding.decoder import Decoder
from quantlab.tasks.decoding.interface import Interface
from quantlab.tasks.names import Names
from quantlab.tasks.runner import Outputs, Recorder


class LanguageModel(Decoder):
    """Its interface is worked out and checked, unless one is `known` to suit it."""

    def __init__(
        self, model: Model, names: Names | None = None, known: Interface | None = None
    ) -> None:
        super().__init__(model, known or checked_interface(model, names))
        batch_if_alike(self)


class WindowRunner:
    """Runs windows of tokens. Its one output is named `logits`."""

    def __init__(self, decoder: Decoder, tokens_of: Callable[[Sample], np.ndarray]) -> None:
        self.decoder, self._tokens_of = decoder, tokens_of
        self.model, self.executors = decoder.model, decoder.executors

    def run(self, sample: Sample, weights: Weights | None = None) -> Outputs:
        return {"logits": self.decoder.logits(self._tokens(sample), weights)}

    def record_ops(
        self,
        samples: Sequence[Sample],
        ops: Collection[Op],
        record: Recorder,
        weights: Weights | None = None,
    ) -> Iterator[set[Op]]:
        return self.decoder.record_ops(samples, [*map(self._tokens, samples)], ops, record, weights)

    def _tokens(self, sample: Sample) -> np.ndarray:
        if len(tokens := self._tokens_of(sample)) > self.decoder.length:
            raise InputError(
                f"{self.model.package.path.name} takes {self.decoder.length} tokens, fewer than "
                f"the {len(tokens)} of a window; compare models of one length."
            )
        return tokens
