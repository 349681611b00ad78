"""Run a package in Core ML itself, on macOS, through the interface of the executor's `Model`."""

import math
import platform
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from PIL import Image

from quantlab.mil.compiled import is_compiled
from quantlab.mil.package import Package, pipeline_of
from quantlab.runtime.executor import Watchers, Weights
from quantlab.runtime.features import Feature, Shapes, read_feature
from quantlab.runtime.model import Model
from quantlab.runtime.state import StateCell
from quantlab.runtime.tensors import carrier, to_tensor
from quantlab.support.errors import InputError, first_line, unknown
from quantlab.support.quiet import silenced

BACKENDS = ("torch", "coreml")

UNITS = {"cpu": "CPU_ONLY", "gpu": "CPU_AND_GPU", "ane": "CPU_AND_NE", "all": "ALL"}
"""Core ML may always fall back on the CPU, so a unit is allowed and never forced."""


def macos_version() -> str:
    """Empty on any other system."""
    return platform.mac_ver()[0]


def why_no_coreml(os: int = 0) -> str | None:
    """What keeps this machine from running a package that needs the iOS `os`."""
    if not (macos := macos_version()):
        return f"Core ML runs only on macOS, and this is {platform.system()}"
    needed = os if os >= 26 else os - 3  # macOS 15 has the Core ML of iOS 18.
    if int(macos.partition(".")[0]) < needed:
        return f"a package for iOS {os} needs macOS {needed}, and this is macOS {macos}"
    return None


def require_coreml(package: Package | None = None, function: str | None = None) -> None:
    """Refuse the Core ML backend on this machine or, once it is known, for this package."""
    reason = why_no_coreml(package.os if package else 0)
    parts = package.parts.values() if package else ()
    stages = [s for part in parts if pipeline_of(part.spec) is not None for s in part.stages]
    if stages and (function not in (None, "main") or not all(s.functions for s in stages)):
        reason = reason or "Core ML runs a pipeline whole, and only a part of this one is scored"
    if reason:
        raise InputError(
            f"the backend coreml cannot be used: {reason}. Remove `backend` or --backend to score "
            "in quantlab's executor."
        )


class CoreMLModel(Model):
    """`device` is where its outputs are put. `seconds` is what Core ML took over the last call.

    Core ML holds the values of a state: a `State` gives the first values, then is only a key.
    """

    runs_whole = True

    def __init__(
        self, package: Package, function: str | None = None, unit: str = "all", device: str = "cpu"
    ) -> None:
        if unit not in UNITS:
            raise unknown("compute unit", unit, UNITS)
        require_coreml(package, function)
        super().__init__(package, function, "fp32", device)
        self.precision = "native"
        self.unit = unit
        self.seconds = math.nan
        self.parts = {
            name: CoreMLModel(m.package, None, unit, device) for name, m in self.parts.items()
        }
        self._held: WeakKeyDictionary[StateCell, Any] = WeakKeyDictionary()

    @property
    def backend(self) -> str:
        return f"coreml-{self.unit}-macos{macos_version()}"

    def with_function(self, function: str) -> Model:
        return CoreMLModel(self.package, function, self.unit, self.device.type)

    def forward(
        self,
        values: Mapping[str, Any],
        weights: Weights | None = None,
        watchers: Watchers | None = None,
    ) -> dict[str, Any]:
        """Only a classifier's last op can be watched, as its outputs tell what it was given."""
        assert not weights, "Core ML runs the weights that are on disk"
        inputs = {name: _given(f, values[name]) for name, f in self.input_features.items()}
        native = self._loaded
        with _explained(self.package, self.unit):
            state = self._state(values)
            start = time.perf_counter()
            returned = native.predict(inputs, state=state)
            self.seconds = time.perf_counter() - start
            outputs = {n: self._taken(f, returned[n]) for n, f in self.output_features.items()}
        for op, watcher in (watchers or {}).items():
            assert op.type == "classify"
            executor = next(e for e in self.executors if op in e.function.block.ops)
            scores = outputs[list(op.outputs)[1]]
            labels = executor.constant(op.inputs["classes"][0]).reshape(-1).tolist()
            row = torch.tensor([scores[label] for label in labels], device=self.device)
            declared = executor.function.type_of(op.inputs["probabilities"][0])
            watcher({"probabilities": row.reshape([size or 1 for size in declared.shape or [-1]])})
        return outputs

    @cached_property
    def _loaded(self) -> Any:
        return loaded(self.package, self.function, self.unit)

    def _state(self, values: Mapping[str, Any]) -> Any:
        if not self.states:
            return None
        first = values[next(iter(self.states))]
        if first not in self._held:
            self._held[first] = state = self._loaded.make_state()
            for name in self.states:
                if values[name].value.any():
                    state.write_state(name, values[name].value.cpu().contiguous().numpy())
        return self._held[first]

    def _taken(self, feature: Feature, value: Any) -> Any:
        if isinstance(value, Image.Image):
            # Core ML gives a colour image an alpha channel.
            opaque = value.convert("RGB") if value.mode == "RGBA" else value
            value = replace(feature, shapes=Shapes(None, (), None)).accept(opaque)
        if not isinstance(value, np.ndarray):
            return value
        if feature.type.is_fixed:
            value = value.reshape(feature.type.fixed_shape)
        return to_tensor(value, self.device).to(carrier(feature.type.dtype))


def loaded(package: Package, function: str | None, unit: str) -> Any:
    """coremltools' model, which has `predict` and `make_state` and needs no op of the executor."""
    path = package.path
    with _explained(package, unit), silenced():
        import coremltools as ct

        options = {
            "compute_units": ct.ComputeUnit[UNITS[unit]],
            "function_name": function if package.spec.description.functions else None,
        }
        if is_hinted(package, function, unit):
            options["optimization_hints"] = {"reshapeFrequency": ct.ReshapeFrequency.Infrequent}
        if is_compiled(path):
            return ct.models.CompiledMLModel(compiled_folder(path), **options)
        model = ct.models.MLModel(str(path), **options)
        # MLModel only warns of a package that Core ML refuses, and says nothing if it never asked.
        if model.__proxy__ is None:
            raise model._framework_error or RuntimeError(
                "coremltools lacks its native library, or is older than the package"
            )
        return model


def is_hinted(package: Package, function: str | None, unit: str) -> bool:
    """Whether to say that shapes seldom change. By Apple's guide, a range of shapes reaches the
    Neural Engine only then. The other units would just recompile for each new shape, and
    coremltools refuses hints before macOS 15."""
    if unit not in ("ane", "all") or why_no_coreml(18):
        return False
    for stage in package.stages:
        name = function if function in stage.functions else stage.default_function
        described = [*package.spec.description.input, *stage.description(name).input]
        for key, declared in stage.functions[name].inputs.items() if stage.functions else ():
            shapes = read_feature(key, declared, described).shapes
            if not shapes.enumerated and any(low != high for low, high in shapes.ranges or ()):
                return True
    return False


def compiled_folder(path: Path) -> str:
    """A compiled model may have been named by the program in it."""
    return str(path if path.is_dir() else path.parent)


@contextmanager
def _explained(package: Package, unit: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # coremltools raises plain `Exception`.
        raise InputError(
            f"Core ML cannot run {package.path.name} on the compute unit '{unit}' "
            f"({first_line(error)}); try another unit, or a scheme that suits this one."
        ) from error


def _given(feature: Feature, value: Any) -> Any:
    """An input as coremltools takes it: a PIL image, or float32 or int32 values."""
    array = feature.accept(value)
    if feature.color_space:
        return feature.present(to_tensor(array, torch.device("cpu")))
    return np.ascontiguousarray(array, np.int32 if array.dtype.kind in "iu" else np.float32)
