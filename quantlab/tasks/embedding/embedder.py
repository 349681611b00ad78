"""Work out how a sentence embedder's package is fed, and run sentences through it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from quantlab.runtime.executor import Weights
from quantlab.runtime.model import Model
from quantlab.support.errors import InputError, first_line, warn
from quantlab.tasks.calls import fitting_shape, last_op, longest, needed_inputs, table_rows, unfit
from quantlab.tasks.data.samples import Padding, Sample
from quantlab.tasks.embedding.pooling import Pooling
from quantlab.tasks.names import MASK_KINDS, Names
from quantlab.tasks.runner import OneCall, Outputs, whole

_WANTED = "tokens [1, length] and a mask to a vector, or to a vector for each token"
_PURPOSES = {"mask": "mask", "type": "segments", "segment": "segments", "position": "positions"}


@dataclass(frozen=True)
class EmbedderInputs:
    """`others` says what each input but the tokens holds: a kind of mask, segments or positions."""

    tokens: str
    others: Mapping[str, str]
    output: str
    is_pooled: bool
    length: int | None
    vocabulary: int | None


def find_interface(model: Model, names: Names | None = None) -> EmbedderInputs:
    names = names or Names()
    names.check(model)
    function = model.executors[0].function
    others = {
        name: purpose
        for name in model.inputs
        for word, purpose in _PURPOSES.items()
        if word in name.lower() and name != names.tokens
    }
    others |= dict.fromkeys(names.positions, "positions") | dict(names.masks)
    unnamed = [name for name in needed_inputs(model) if name not in others]
    rows = {name: max(table_rows(function, name), default=0) for name in model.inputs}
    tokens = names.tokens or max(unnamed, key=rows.__getitem__, default="")
    # An input that indexes no table is the mask. One that indexes a tiny table is the segments.
    for name in set(unnamed) - {tokens}:
        others[name] = {0: "mask", 1: "segments", 2: "segments"}.get(rows[name], "positions")
    others = {name: "visible" if kind == "mask" else kind for name, kind in others.items()}
    ranks = {len(model.inputs[name].shape or (1, 1)) for name in (tokens, *others) if name}
    is_looked_up = bool(tokens) and (rows[tokens] or not model.inputs[tokens].dtype.is_float)
    is_ambiguous = len(set(others.values())) < len(others)
    if not is_looked_up or ranks not in ({1}, {2}) or is_ambiguous or model.states:
        raise unfit(model, "embedding", _WANTED)
    output = names.logits or _choose_output(model)
    length, is_pooled = longest(model.input_shapes(tokens)), _is_pooled(model, output)
    return EmbedderInputs(tokens, others, output, is_pooled, length, rows[tokens] or None)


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
        interface, real = self.interface, len(tokens)
        if real > (interface.length or real):
            raise InputError(
                f"{self.model.package.path.name} takes {interface.length} tokens, fewer than the "
                f"{real} of {sample.name}; compare models of one length."
            )
        shape = fitting_shape(self.model.input_shapes(interface.tokens), real)
        positions = np.arange(shape[-1])
        rows = {interface.tokens: np.array(tokens + [self.padding_token] * (shape[-1] - real))}
        for name, kind in interface.others.items():
            if kind in MASK_KINDS:
                rows[name] = np.where(positions < real, *MASK_KINDS[kind])
            else:
                rows[name] = positions if kind == "positions" else np.zeros_like(positions)
        inputs = {name: np.broadcast_to(row, shape) for name, row in rows.items()}
        padding = Padding(real, shape[-1]) if real < shape[-1] else None
        return Sample(sample.name, sample.digest, inputs.copy, padding)
