"""The values that a stateful model keeps from one prediction to the next."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantlab.mil.values import ValueType
from quantlab.runtime.features import as_declared, to_array
from quantlab.runtime.tensors import carrier, to_tensor
from quantlab.support.errors import InputError, unknown


@dataclass(eq=False)
class StateCell:
    """One state input. Ops assign `value`, and never change the tensor in place."""

    value: Tensor


class State:
    """A cell of zeros for each state input, like coremltools' `MLState`.

    `origin` is the model's path: the functions of one package may pass a state between them.
    """

    def __init__(self, types: Mapping[str, ValueType], device: torch.device, origin: Path) -> None:
        self.types, self.device, self.origin = dict(types), device, origin
        self.cells = {
            name: StateCell(torch.zeros(kind.fixed_shape, dtype=carrier(kind.dtype), device=device))
            for name, kind in types.items()
        }

    def read_state(self, name: str) -> np.ndarray:
        """A copy of one state's values."""
        return to_array(self._cell(name).value, self.types[name].dtype)

    def write_state(self, name: str, value: Any) -> None:
        """Replace one state's values."""
        cell, declared = self._cell(name), self.types[name]
        array = as_declared(value, declared.dtype, f"the state '{name}'")
        if array.shape != declared.shape:
            raise InputError(
                f"the state '{name}' has the shape {list(declared.fixed_shape)}, "
                f"not {list(array.shape)}."
            )
        cell.value = to_tensor(array, self.device)

    @contextmanager
    def restored_on_failure(self) -> Iterator[None]:
        before = [(cell, cell.value) for cell in self.cells.values()]
        try:
            yield
        except BaseException:
            for cell, value in before:
                cell.value = value
            raise

    def _cell(self, name: str) -> StateCell:
        if not self.cells:
            raise InputError(f"there is no state '{name}': the model keeps no state.")
        if name not in self.cells:
            raise unknown("state", name, self.cells)
        return self.cells[name]
