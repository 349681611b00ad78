"""Run a tape's calls again, on any model with the same inputs and outputs."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from quantlab.runtime.executor import Weights
from quantlab.runtime.model import Model
from quantlab.runtime.state import StateCell
from quantlab.runtime.tensors import to_tensor
from quantlab.support.errors import InputError
from quantlab.tasks.pipeline.parts import Arrays
from quantlab.tasks.pipeline.tape import Call, Link, Tape
from quantlab.tasks.runner import tensor_outputs


class Replay:
    """Each call runs once, when it or one that depends on it is first asked for."""

    def __init__(self, parts: Mapping[str, Model], weights: Weights | None) -> None:
        self._parts, self._weights = parts, weights
        self._made: dict[Call, dict[str, Tensor]] = {}

    def outputs(self, tape: Tape) -> dict[str, Tensor]:
        """Each output and state as `part.name`, with its values from all the calls end to end."""
        found = defaultdict(list)
        for call in tape.calls:
            for name, value in self._results(call).items():
                found[f"{call.part}.{name}"].append(value.flatten())
        return {name: torch.cat(values) for name, values in found.items()}

    def inputs(self, call: Call) -> dict[str, Any]:
        linked = {name: self._followed(link) for name, link in call.links.items()}
        return prepared(self._parts[call.part], call.given, linked)

    def _results(self, call: Call) -> dict[str, Tensor]:
        if call not in self._made:
            model, values = self._parts[call.part], self.inputs(call)
            outputs = tensor_outputs(model, values, self._weights)
            self._made[call] = outputs | {name: values[name].value for name in model.states}
        return self._made[call]

    def _followed(self, link: Link) -> Tensor:
        source, view = self._results(link.call)[link.name], link.view
        if source.shape != link.shape:
            raise InputError(
                f"the output '{link.name}' of the part '{link.call.part}' has the shape "
                f"{list(source.shape)}, and had {list(link.shape)} in the float model, so the two "
                "cannot be compared; leave its weights in float, by a rule."
            )
        flat = source.contiguous().flatten()[view.offset :]
        return flat.as_strided(view.shape, view.strides).contiguous()


def prepared(model: Model, given: Arrays, linked: Mapping[str, Tensor]) -> dict[str, Any]:
    """A call's values as `forward` takes them, with states of its own."""
    values = {name: to_tensor(value, model.device) for name, value in given.items()} | dict(linked)
    return {name: StateCell(v) if name in model.states else v for name, v in values.items()}
