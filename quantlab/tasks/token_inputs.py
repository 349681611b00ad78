"""Work out how a model that reads a text in one call is fed."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from quantlab.runtime.model import Model
from quantlab.support.errors import InputError
from quantlab.tasks.calls import fitting_shape, is_flexible, longest, needed_inputs, table_rows
from quantlab.tasks.data.samples import Padding
from quantlab.tasks.names import MASK_KINDS, Names

_PURPOSES = {"mask": "mask", "type": "segments", "segment": "segments", "position": "positions"}
_UNSTATED_LENGTH = 512


@dataclass(frozen=True)
class TokenInputs:
    """`others` says what each input but the tokens holds: a kind of mask, segments or positions."""

    model: Model
    tokens: str
    others: Mapping[str, str]
    vocabulary: int | None

    @property
    def length(self) -> int | None:
        return longest(self.model.input_shapes(self.tokens))

    @property
    def is_flexible(self) -> bool:
        return is_flexible(self.model.input_shapes(self.tokens))

    @property
    def shows_padding(self) -> bool:
        """Whether the model is given padding, and no mask to hide it."""
        return not self.is_flexible and MASK_KINDS.keys().isdisjoint(self.others.values())

    def check_vocabulary(self, largest: int, tokenizer: str) -> None:
        if self.vocabulary and largest >= self.vocabulary:
            raise InputError(
                f"the tokenizer {tokenizer} gives the token {largest}, but the model has only "
                f"{self.vocabulary}; set `tokenizer` to the model's own."
            )

    def filled(
        self, name: str, tokens: Sequence[int], padding_token: int, segments: Sequence[int] = ()
    ) -> tuple[dict[str, np.ndarray], Padding | None]:
        """The inputs for the sample `name`, in the smallest shape that holds its tokens."""
        if (real := len(tokens)) > (self.length or real):
            raise InputError(
                f"{self.model.package.path.name} takes {self.length} tokens, fewer than the "
                f"{real} of {name}; compare models of one length."
            )
        shape = fitting_shape(self.model.input_shapes(self.tokens), real)
        positions = np.arange(length := shape[-1])
        rows = {self.tokens: np.array([*tokens, *[padding_token] * (length - real)])}
        for other, kind in self.others.items():
            if kind in MASK_KINDS:
                rows[other] = np.where(positions < real, *MASK_KINDS[kind])
            elif kind == "positions":
                rows[other] = positions
            else:
                rows[other] = np.array([*segments, *[0] * (length - len(segments))])
        inputs = {key: np.broadcast_to(row, shape) for key, row in rows.items()}
        return inputs, Padding(real, length) if real < length else None


def find_token_inputs(
    model: Model, names: Names | None = None, without: Collection[str] = ()
) -> TokenInputs | None:
    """None unless the model takes tokens, and but for `without`, only what goes with them."""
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
    unnamed = [name for name in needed_inputs(model) if name not in (*others, *without)]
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
        return None
    return TokenInputs(model, tokens, others, rows[tokens] or None)


def token_limit(*limits: int | None) -> int:
    """The least of those that are stated. A tokenizer with no limit gives 1e30."""
    return min((n for n in limits if n and n < 2**31), default=_UNSTATED_LENGTH)
