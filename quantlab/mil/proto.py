"""Core ML's protobuf classes, loaded without the seconds that importing coremltools takes.

The generated modules import only each other, so they load under a package name of our own.
Protobuf makes one class per message type, so coremltools sees the same classes if it loads too.
"""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias

Message: TypeAlias = Any

_PACKAGE = "_quantlab_coreml_proto"


def _load(name: str) -> Any:
    if _PACKAGE not in sys.modules:
        found = importlib.util.find_spec("coremltools")
        if found is None or found.origin is None:
            raise ModuleNotFoundError("quantlab needs coremltools", name="coremltools")
        package = ModuleType(_PACKAGE)
        package.__path__ = [str(Path(found.origin).parent / "proto")]
        sys.modules[_PACKAGE] = package
    return importlib.import_module(f"{_PACKAGE}.{name}")


model_pb = _load("Model_pb2")
mil_pb = _load("MIL_pb2")
feature_pb = _load("FeatureTypes_pb2")
