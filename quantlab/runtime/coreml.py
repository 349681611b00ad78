"""Run a package in Core ML itself, on macOS, through the interface of the executor's `Model`."""

import math
import platform
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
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
from quantlab.runtime.compute_plan import DEVICES, UNITS, compiled_folder, cost_shares, placement
from quantlab.runtime.executor import Watchers, Weights
from quantlab.runtime.features import Feature, Shapes, read_feature
from quantlab.runtime.model import Model
from quantlab.runtime.state import StateCell
from quantlab.runtime.tensors import carrier, to_tensor
from quantlab.support.errors import InputError, first_line, unknown, warn
from quantlab.support.quiet import silenced

BACKENDS = ("torch", "coreml")

_LEAST_SHARE = 0.5
"""With less of the cost than this, a device did not really run the model."""

_LENT: dict[tuple[Path, str | None, str], object] = {}
"""The last inputs of each function. Core ML lets go of them a second after the call, on a thread
of its own, and freeing them there without Python's lock is reported to crash the process."""


def macos_version() -> str:
    """Empty on any other system."""
    return platform.mac_ver()[0]


def why_no_coreml(os: int = 0) -> str | None:
    """What keeps this machine from running a package that needs the iOS `os`."""
    if not (macos := macos_version()):
        return f"Core ML runs only on macOS, and this is {platform.system()}"
    needed = os if os >= 26 else os - 3  # macOS 15 has the Core ML of iOS 18.
    major = int(macos.partition(".")[0])
    if (26 if major == 16 else major) < needed:  # To an older program, macOS 26 may say it is 16.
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
    With `reads_plan`, loading warns if the GPU or Neural Engine that `unit` names does little.
    """

    runs_whole = True

    def __init__(
        self,
        package: Package,
        function: str | None = None,
        unit: str = "all",
        device: str = "cpu",
        reads_plan: bool = True,
    ) -> None:
        if unit not in UNITS:
            raise unknown("compute unit", unit, UNITS)
        require_coreml(package, function)
        super().__init__(package, function, "fp32", device)
        self.precision = "native"
        self.unit = unit
        self.seconds = math.nan
        self._reads_plan = reads_plan
        self.parts = {
            name: CoreMLModel(m.package, None, unit, device, reads_plan)
            for name, m in self.parts.items()
        }
        self._held: WeakKeyDictionary[StateCell, Any] = WeakKeyDictionary()

    @property
    def backend(self) -> str:
        return f"coreml-{self.unit}-macos{macos_version()}"

    def with_function(self, function: str) -> Model:
        return CoreMLModel(self.package, function, self.unit, self.device.type, self._reads_plan)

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
            _LENT[self.package.path, self.function, self.unit] = inputs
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
        package, unit = self.package, self.unit
        native = loaded(package, self.function, unit)
        if self._reads_plan and unit in ("gpu", "ane"):
            function, path = self.function or package.stages[0].default_function, package.path
            shares = None
            with suppress(InputError), _explained(package, unit):
                path = path if is_compiled(path) else Path(native.get_compiled_model_path())
                shares = cost_shares(path, function, unit)
            if shares and (
                text := misplaced(package, function, package.path.name, unit, unit, shares)
            ):
                warn(text)
        return native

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
        name = function if function and function in stage.functions else stage.default_function
        described = [*package.spec.description.input, *stage.description(name).input]
        for key, declared in stage.functions[name].inputs.items() if stage.functions else ():
            shapes = read_feature(key, declared, described).shapes
            if not shapes.enumerated and any(low != high for low, high in shapes.ranges or ()):
                return True
    return False


def misplaced(
    package: Package, function: str, name: str, unit: str, device: str, shares: Mapping[str, float]
) -> str:
    """A warning if `device` has little of the cost of the function, which is shown as `name`."""
    if shares[device] >= _LEAST_SHARE:
        return ""
    text = (
        f"On '{unit}', Core ML plans only {shares[device]:.0%} of the cost of {name} for the "
        f"{DEVICES[device]} ({placement(shares)}), so these figures say little about it."
    )
    if is_hinted(package, function, unit):
        return f"{text} The calls had the hint `reshapeFrequency`, which the plan cannot have."
    return text + " `quantlab inspect` lists likely causes." * (device == "ane")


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
