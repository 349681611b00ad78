"""A package loaded for running: NumPy in and out, like coremltools' `MLModel`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantlab.mil.package import Package
from quantlab.mil.read import read_package
from quantlab.runtime.executor import Executor, Weights
from quantlab.runtime.tensors import pick_device, to_tensor


class Model:
    """One function of a package. A pipeline has an executor per stage, run in order."""

    def __init__(
        self,
        package: Package,
        function: str | None = None,
        precision: str = "fp32",
        device: str = "auto",
    ) -> None:
        self.package = package
        self.precision = precision
        self.device = pick_device(device)
        self.executors = [
            Executor(stage.functions[function or stage.default_function], self.device, precision)
            for stage in package.stages
        ]

    def prepare(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Check a caller's inputs, and turn them into what `forward` takes."""
        declared = self.executors[0].function.inputs
        return {
            name: to_tensor(np.asarray(inputs[name]).astype(kind.dtype.numpy), self.device)
            for name, kind in declared.items()
        }

    def forward(self, values: Mapping[str, Any], weights: Weights | None = None) -> dict[str, Any]:
        """Run on prepared inputs. The outputs are tensors, differentiable in `weights`."""
        outputs: dict[str, Tensor] = {}
        for executor in self.executors:
            outputs = executor.start({**values, **outputs}, weights).finish()
        return outputs

    def predict(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Run on NumPy arrays."""
        with torch.inference_mode():
            outputs = self.forward(self.prepare(inputs))
        return {name: value.cpu().numpy() for name, value in outputs.items()}


def load(
    path: str | Path, function: str | None = None, precision: str = "fp32", device: str = "auto"
) -> Model:
    """Load a Core ML model to run it on this machine."""
    return Model(read_package(path), function, precision, device)
