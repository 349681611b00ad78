"""Takes the place of the compiled bridge between coremltools and Core ML, which only a Mac has.

coremltools' own `MLModel` still loads each package and checks each call. The numbers come from the
executor in half precision, so they say nothing of a device.
"""

import os
import platform
import shutil
import signal
import sys
import tempfile
import weakref
from pathlib import Path
from types import SimpleNamespace

import coremltools.models._compiled_model as compiled
import coremltools.models.compute_device as devices
import coremltools.models.compute_plan as plans
import coremltools.models.model as mlmodel
import coremltools.models.utils as utils
import numpy as np
import pytest
from PIL import Image

import quantlab
from quantlab.mil.package import pipeline_of
from quantlab.mil.read import read_package
from quantlab.runs.verify.child import Child
from quantlab.runtime import coreml

_DEVICES = {
    "CPU_ONLY": devices.MLCPUComputeDevice,
    "CPU_AND_GPU": devices.MLGPUComputeDevice,
    "CPU_AND_NE": devices.MLNeuralEngineComputeDevice,
    "ALL": devices.MLGPUComputeDevice,
}
_CALL_IN_CHILD = Child.call


class _State:
    def __init__(self, state):
        self.state = state
        self.write_state = state.write_state


class _Plan:
    """Core ML's plan of the default function. A `linear` costs 100 times any other op. Only the op
    types in `accelerated` leave the CPU."""

    def __init__(self, path, unit, accelerated):
        self._unit, self._accelerated = unit, accelerated
        package = read_package(path)
        stages = [(stage.name, self._structure(stage)) for stage in package.stages]
        self.model_structure = stages[0][1]
        if pipeline_of(package.spec) is not None:
            pipeline = plans.MLModelStructurePipeline(stages)
            self.model_structure = plans.MLModelStructure(None, None, pipeline)

    def _structure(self, stage):
        def block(source, is_planned):
            ops = [
                plans.MLModelStructureProgramOperation(
                    {},
                    op.type,
                    [],
                    [block(inner, is_planned) for inner in op.blocks],
                    is_planned and not op.is_constant,
                )
                for op in source.ops
            ]
            return plans.MLModelStructureProgramBlock([], ops, [])

        functions = {
            name: plans.MLModelStructureProgramFunction(
                [], block(function.block, name == stage.default_function)
            )
            for name, function in stage.functions.items()
        }
        program = plans.MLModelStructureProgram(functions) if functions else None
        return plans.MLModelStructure(None, program, None)

    def get_estimated_cost_for_mlprogram_operation(self, op):
        weight = 0.1 if op.operator_name == "linear" else 0.001
        return plans.MLComputePlanCost(weight) if op.__proxy__ else None

    def get_compute_device_usage_for_mlprogram_operation(self, op):
        unit = self._unit if op.operator_name in self._accelerated else "CPU_ONLY"
        device = object.__new__(_DEVICES[unit])
        return plans.MLComputePlanDeviceUsage(device, [device]) if op.__proxy__ else None


class _Loads(list):
    """The path, unit and function of each load, with each one's `hints` apart. `lent` has weak
    references to the inputs of the last call."""

    def __init__(self):
        self.hints = []


def pretend_to_be_a_mac(
    monkeypatch,
    macos="15.1",
    refused=(),
    spoil=None,
    accelerated=("linear", "conv"),
    is_virtual=False,
):
    """Returns the list of what is loaded. Units in `refused` fail to load, and `spoil(unit,
    outputs)` may change what a call returns. A virtual Mac has no Neural Engine. A child's calls
    are made in this process."""
    loads, version = _Loads(), tuple(map(int, macos.split(".")))

    class Bridge:
        def __init__(self, path, unit, function, hints, asset):
            loads.append((path, unit, function))
            loads.hints.append(hints)
            if unit in refused:
                raise RuntimeError("Error compiling model")
            self._model, self._unit = quantlab.load(path, function or None, "fp16", "cpu"), unit
            self._path = path

        def get_compiled_model_path(self):
            folder = self.compileModel(self._path)
            weakref.finalize(self, shutil.rmtree, folder)
            return folder

        @staticmethod
        def get_available_compute_devices():
            kinds = list(_DEVICES.values())[: 2 if is_virtual else 3]
            return [object.__new__(kind) for kind in kinds]

        @staticmethod
        def maximum_supported_specification_version():
            return 10

        @staticmethod
        def compileModel(path):
            """Not a real compiled model: it holds a link to the package, for `_Plan` to read."""
            folder = tempfile.mkdtemp(".mlmodelc")
            Path(folder, "source").symlink_to(Path(path).absolute())
            return folder

        @staticmethod
        def get_compute_plan(path, unit):
            assert path.endswith(".mlmodelc")
            if version < (14, 4):
                raise RuntimeError("MLComputePlan is only available on macOS >= 14.4")
            return plans.MLComputePlan(_Plan(Path(path, "source").resolve(), unit, accelerated))

        def newState(self):
            return _State(self._model.make_state())

        def predict(self, inputs, state):
            for name, value in inputs.items():
                if self._model.input_features[name].color_space:
                    assert isinstance(value, Image.Image)
                else:
                    assert value.dtype in (np.float32, np.int32)
                    assert value.flags.c_contiguous
            loads.lent = [weakref.ref(value) for value in inputs.values()]
            returned = self._model.predict(inputs, state and state.state)
            outputs = {name: _as_coreml_gives(value) for name, value in returned.items()}
            if spoil:
                spoil(self._unit, outputs)
            return outputs

    monkeypatch.setattr(platform, "mac_ver", lambda: (macos, ("", "", ""), "arm64"))
    monkeypatch.setattr(coreml, "macos_version", lambda: macos)
    monkeypatch.setattr(mlmodel, "_is_macos", lambda: True)
    for module in (mlmodel, compiled, plans):
        monkeypatch.setattr(module, "_MLModelProxy", Bridge)
    for module in (mlmodel, compiled, utils):
        monkeypatch.setattr(module, "_macos_version", lambda: version)
    monkeypatch.setattr(plans, "_MLComputePlanProxy", _Plan)
    native = SimpleNamespace(_MLModelProxy=Bridge)
    monkeypatch.setitem(sys.modules, "coremltools.libcoremlpython", native)
    monkeypatch.setattr(Child, "call", lambda _, function, *arguments: function(*arguments))
    return loads


def call_in_a_mac_that_aborts(child, function, *arguments):
    """`Child.call` in a real process, where the first prediction on the Neural Engine aborts."""
    return _CALL_IN_CHILD(child, _in_a_mac_that_aborts, function, *arguments)


def _in_a_mac_that_aborts(function, *arguments):
    def abort(unit, _):
        os.write(1, b"E5RT: noise on standard output\n")
        if unit == "CPU_AND_NE":
            os.write(2, b"ANECCompile() FAILED\n")
            os.kill(os.getpid(), signal.SIGKILL)  # A real abort would leave a crash report.

    with pytest.MonkeyPatch.context() as patch:
        pretend_to_be_a_mac(patch, spoil=abort)
        return function(*arguments)


def pretend_to_be_no_mac(monkeypatch):
    """`platform` is left alone: on a real Mac, other libraries need its answer."""
    monkeypatch.setattr(coreml, "macos_version", lambda: "")
    monkeypatch.setattr(mlmodel, "_MLModelProxy", None)


def _as_coreml_gives(value):
    if isinstance(value, Image.Image):
        return value.convert("RGBA") if value.mode == "RGB" else value
    if isinstance(value, dict):
        return dict(reversed(value.items()))
    return np.atleast_1d(value) if isinstance(value, np.ndarray) else value
