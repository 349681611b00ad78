"""Work out how a sentence embedder's package is fed, and run sentences through it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from quantlab.runtime.executor import Weights
from quantlab.runtime.model import Model
from quantlab.support.errors import InputError, first_line, warn
from quantlab.tasks.calls import last_op, unfit
from quantlab.tasks.data.samples import Sample
from quantlab.tasks.embedding.pooling import Pooling
from quantlab.tasks.names import Names
from quantlab.tasks.runner import OneCall, Outputs, whole
from quantlab.tasks.token_inputs import TokenInputs, find_token_inputs

_WANTED = "tokens [1, length] and a mask to a vector, or to a vector for each token"


@dataclass(frozen=True)
class EmbedderInputs:
    inputs: TokenInputs
    output: str
    is_pooled: bool


def find_interface(model: Model, names: Names | None = None) -> EmbedderInputs:
    if (inputs := find_token_inputs(model, names)) is None:
        raise unfit(model, "embedding", _WANTED)
    output = (names and names.logits) or _choose_output(model)
    return EmbedderInputs(inputs, output, _is_pooled(model, output))


def _is_pooled(model: Model, output: str) -> bool:
    return all(size == 1 for size in (model.outputs[output].shape or ())[1:-1])


def _choose_output(model: Model) -> str:
    floats = [n for n, t in model.outputs.items() if t.kind == "tensor" and t.dtype.is_float]
    pooled = [name for name in floats if _is_pooled(model, name)]
    states = [n for n in floats if len(model.outputs[n].shape or ()) == 3 and n not in pooled]
    # BERT's pooler ends in tanh. It was trained to tell which sentence is next, not to embed.
    poolers = [name for name in pooled if "pooler" in name or last_op(model, name) == "tanh"]
    for choices in (
        [name for name in pooled if "embed" in name.lower()],
        [name for name in pooled if name not in poolers],
        [name for name in states if name in ("last_hidden_state", "token_embeddings")],
        states,
    ):
        if len(choices) == 1:
            return choices[0]
    if len(floats) == len(poolers) == 1:
        warn(
            f"the output '{floats[0]}' looks like BERT's pooler, which most sentence embedders "
            "do not use; if so, the scores will be below the published ones."
        )
        return floats[0]
    if pooled or states:
        raise InputError(
            f"cannot tell which of the outputs {', '.join(floats)} is the embedding; name it as "
            "`interface.logits` in a recipe."
        )
    raise unfit(model, "embedding", _WANTED)


@dataclass(eq=False)
class Embedder(OneCall):
    """Takes a sample's `sentences` one a call, and gives `embedding` as [sentences, features].

    `pooling` is for a package that returns token states. It leaves out the first `skipped`.
    """

    model: Model
    interface: EmbedderInputs
    tokenize: Callable[[str], list[int]]
    padding_token: int
    pooling: Pooling | None
    skipped: int

    def calls(self, sample: Sample) -> list[Sample]:
        return [self._call(sample, self.tokenize(text)) for text in sample.load()["sentences"]]

    def run(self, sample: Sample, weights: Weights | None = None) -> Outputs:
        vectors = []
        for call in self.calls(sample):
            output = whole(super().run(call, weights)[self.interface.output])
            if self.pooling is not None:
                states = output[:1, : call.padding.real if call.padding else None]
                skipped = min(self.skipped, states.shape[1] - 1)
                try:
                    output = self.pooling(states, states.new_ones(states.shape[:2]), skipped)
                except RuntimeError as error:
                    raise InputError(
                        f"the stages do not fit the output '{self.interface.output}' "
                        f"({first_line(error)}); set `tokenizer` to the package's source model."
                    ) from error
            vectors.append(output.reshape(-1, output.shape[-1])[0])
        return {"embedding": torch.stack(vectors)}

    def _call(self, sample: Sample, tokens: list[int]) -> Sample:
        inputs, padding = self.interface.inputs.filled(sample.name, tokens, self.padding_token)
        return Sample(sample.name, sample.digest, inputs.copy, padding)
