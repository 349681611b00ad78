"""The loaded packages as the user's function gets them."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from quantlab.runtime.model import Model
from quantlab.runtime.state import State
from quantlab.support.errors import InputError, unknown
from quantlab.tasks.calls import function_names

LONE = "model"
"""The name of a model that is one package."""

Arrays = Mapping[str, np.ndarray]

Listener = Callable[[str, Arrays, Arrays], None]
"""Is told a part's name, the inputs and states that a call was given, and the outputs and states
that it made. The user may change the arrays afterwards."""


def parts_of(model: Model, alias: str | None) -> tuple[dict[str, Model], dict[str, str]]:
    """Each function of each package by its name, and the other names that some go by."""
    parts, aliases = dict[str, Model](), dict[str, str]()
    for name, part in (model.parts or {LONE: model}).items():
        default, main = part.package.stages[0].default_function, name
        for function in function_names(part.package):
            own = f"{name}.{function}" if model.parts else function
            parts[own] = part if function == default else part.with_function(function)
            main = own if function == default else main
        parts[main] = part
        aliases |= dict.fromkeys([name] if model.parts else [name, alias or name], main)
    return parts, {other: name for other, name in aliases.items() if other not in parts}


class Part:
    """Is called like the model that `quantlab.load` returns."""

    def __init__(self, name: str, model: Model, models: "Models") -> None:
        self._name, self._model, self._models = name, model, models
        self.inputs, self.outputs, self.states = model.inputs, model.outputs, model.states
        self.make_state, self.input_shapes = model.make_state, model.input_shapes

    def predict(
        self, inputs: Mapping[str, Any], state: State | None = None, **options: Any
    ) -> dict[str, Any]:
        self._models.count(self._name)
        cells = state.cells if isinstance(state, State) else {}
        before = {name: cells[name].value for name in self.states if name in cells}
        try:
            outputs = self._model.predict(inputs, state, **options)
        except InputError as error:
            raise type(error)(f"in the part '{self._name}', {error}") from error
        if listen := self._models.listener:
            features = self._model.input_features.items()
            given = {name: feature.accept(inputs.get(name)) for name, feature in features}
            given |= {name: value.numpy(force=True) for name, value in before.items()}
            made = {name: cells[name].value.numpy(force=True) for name in before}
            made |= {n: v for n in self.outputs if isinstance(v := outputs.get(n), np.ndarray)}
            listen(self._name, given, made)
        return outputs


class Models(dict[str, Part]):
    """The function's first argument, made anew for each sample. `counts` are its calls by part."""

    def __init__(
        self,
        parts: Mapping[str, Model],
        aliases: Mapping[str, str],
        listener: Listener | None = None,
        check: Callable[[int], None] | None = None,
    ) -> None:
        super().__init__({name: Part(name, model, self) for name, model in parts.items()})
        self._aliases, self.listener, self._check = aliases, listener, check
        self.counts = dict.fromkeys(parts, 0)

    def __missing__(self, name: str) -> Part:
        if name not in self._aliases:
            raise unknown("part", name, [*self, *self._aliases])
        return self[self._aliases[name]]

    def count(self, name: str) -> None:
        self.counts[name] += 1
        if self._check:
            self._check(sum(self.counts.values()))
