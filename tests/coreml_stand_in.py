"""Takes the place of the compiled bridge between coremltools and Core ML, which only a Mac has.

coremltools' own `MLModel` still loads each package and checks each call. The numbers come from the
executor in half precision, so they say nothing of a device.
"""

import platform

import coremltools.models._compiled_model as compiled
import coremltools.models.model as mlmodel
import numpy as np
from PIL import Image

import quantlab


class _State:
    def __init__(self, state):
        self.state = state
        self.write_state = state.write_state


def pretend_to_be_a_mac(monkeypatch, macos="15.1", refused=(), spoil=None):
    """Returns the list of what is loaded. Units in `refused` fail to load, and `spoil(unit,
    outputs)` may change what a call returns."""
    loads = []

    class Bridge:
        def __init__(self, path, unit, function, hints, asset):
            loads.append((path, unit, function))
            if unit in refused:
                raise RuntimeError("Error compiling model")
            self._model, self._unit = quantlab.load(path, function or None, "fp16", "cpu"), unit

        @staticmethod
        def maximum_supported_specification_version():
            return 10

        def newState(self):
            return _State(self._model.make_state())

        def predict(self, inputs, state):
            for name, value in inputs.items():
                if self._model.input_features[name].color_space:
                    assert isinstance(value, Image.Image)
                else:
                    assert value.dtype in (np.float32, np.int32)
                    assert value.flags.c_contiguous
            returned = self._model.predict(inputs, state and state.state)
            outputs = {name: _as_coreml_gives(value) for name, value in returned.items()}
            if spoil:
                spoil(self._unit, outputs)
            return outputs

    monkeypatch.setattr(platform, "mac_ver", lambda: (macos, ("", "", ""), "arm64"))
    monkeypatch.setattr(mlmodel, "_is_macos", lambda: True)
    for module in (mlmodel, compiled):
        monkeypatch.setattr(module, "_MLModelProxy", Bridge)
        monkeypatch.setattr(module, "_macos_version", lambda: tuple(map(int, macos.split("."))))
    return loads


def pretend_to_be_no_mac(monkeypatch):
    monkeypatch.setattr(platform, "mac_ver", lambda: ("", ("", "", ""), ""))


def _as_coreml_gives(value):
    if isinstance(value, Image.Image):
        return value.convert("RGBA") if value.mode == "RGB" else value
    if isinstance(value, dict):
        return dict(reversed(value.items()))
    return np.atleast_1d(value) if isinstance(value, np.ndarray) else value
