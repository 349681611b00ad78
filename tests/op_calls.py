"""One op, called as the executor calls it, and the same op as coremltools evaluates it."""

import numpy as np
import torch
from builders import normal, target
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Function

from quantlab.runtime.ops import OPS
from quantlab.runtime.signatures import signature_of
from quantlab.runtime.tensors import to_value

CPU = torch.device("cpu")


def floats(*shape, seed=0):
    return normal(*shape, seed=seed, scale=1.0, dtype=np.float32)


def positive(*shape, seed=0):
    return np.abs(floats(*shape, seed=seed)) + np.float32(0.5)


def ints(values):
    return np.array(values, np.int32)


def as_value(given):
    if isinstance(given, torch.Tensor):
        return given
    array = np.asarray(given)
    return to_value(array.astype(np.int32) if array.dtype == np.int64 else array, CPU)


def bind(op, os=18, **arguments):
    """What the op's function is handed. A tuple stands for a parameter with several values."""
    signature = signature_of(OPS[op])
    context = {"os": os, "device": CPU, "name": op}
    bound = {name: context[name] for name in signature.supplied}
    for name, given in arguments.items():
        values = given if isinstance(given, tuple) else (given,)
        bound[name] = signature.adapters[name]([as_value(value) for value in values])
    return bound


def call(op, os=18, **arguments):
    result = OPS[op](**bind(op, os, **arguments))
    return [t.numpy() for t in result] if isinstance(result, tuple) else result.numpy()


def defined(op, os=18, **arguments):
    """coremltools' variable for the op's result: its `shape`, and `val` where it infers one."""
    copies = {k: v.copy() if isinstance(v, np.ndarray) else v for k, v in arguments.items()}
    with Function({"unused": mb.placeholder((1,))}, opset_version=target(os)):
        return getattr(mb, op)(**copies)


def assert_close(actual, expected, tolerance=1e-5):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
