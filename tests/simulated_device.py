"""A stand-in for a GPU, to find code that works only because everything is on the CPU.

Its tensors hold CPU data, but report the device `meta`. It refuses what MPS or CUDA would refuse
or are reported to get wrong. It cannot find a fault in a real device's kernels.
"""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

DEVICE = torch.device("meta")

_PRODUCTS_IN_PLACE = {"addmm_", "baddbmm_", "addbmm_", "addmv_", "addr_"}
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "matmul"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_SUBSCRIPTS = (torch.Tensor.__getitem__, torch.Tensor.__setitem__)


class DeviceFaultError(BaseException):
    """Not an Exception, so that no handler of failed ops can take it for bad input."""


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_mps = True

    def __new__(cls, held):
        if held.dtype == torch.float64:
            raise DeviceFaultError("float64 on the device")
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        with torch.inference_mode(held.is_inference()):
            self = cls._make_wrapper_subclass(
                cls, held.shape, **layout, dtype=held.dtype, device=DEVICE
            )
        self.held = held
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _run(op, args, kwargs or {})

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise DeviceFaultError("numpy() of a tensor on the device")
        return self.detach().cpu().numpy()

    def __repr__(self):
        return f"DeviceTensor({self.held})"


def _mapped(function, value):
    if isinstance(value, torch.Tensor):
        return function(value)
    is_several = isinstance(value, list | tuple)
    return type(value)([_mapped(function, each) for each in value]) if is_several else value


def _check(name, args, kwargs, tensors):
    indices = args[1] if name in _INDEXING and isinstance(args[0], DeviceTensor) else ()
    for tensor in tensors:
        is_on_cpu = not isinstance(tensor, DeviceTensor) and tensor.ndim > 0
        if is_on_cpu and name != "copy_" and not any(tensor is index for index in indices):
            raise DeviceFaultError(f"{name} mixes the CPU with the device")
    if name in _PRODUCTS_IN_PLACE or (name in _PRODUCTS and "out" in kwargs):
        target = kwargs.get("out", args[0])
        if target.storage_offset() or not all(tensor.numel() for tensor in tensors):
            raise DeviceFaultError(f"{name} writes to an offset view, or has an empty operand")


def _run(op, args, kwargs):
    name, given = op.overloadpacket.__name__, {}

    def unwrap(tensor):
        held = getattr(tensor, "held", tensor)
        assert not held.is_meta, f"{name} got a tensor that torch made behind the simulation's back"
        given[id(held)] = tensor
        return held

    plain, options = _mapped(unwrap, args), {k: _mapped(unwrap, v) for k, v in kwargs.items()}
    has_device = any(isinstance(tensor, DeviceTensor) for tensor in given.values())
    if has_device:
        _check(name, args, kwargs, given.values())
    if (target := kwargs.get("device")) is not None:
        has_device, options["device"] = target == DEVICE, torch.device("cpu")
    if has_device and kwargs.get("generator") is not None:
        raise DeviceFaultError(f"{name} draws on the device with the CPU's generator")
    result = op(*plain, **options)
    if not has_device:
        return result
    is_written = op._schema.is_mutable
    return _mapped(
        lambda t: given[id(t)] if is_written and id(t) in given else DeviceTensor(t), result
    )


class _Ops(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        # In inference mode, torch does not break `to` down into a copy.
        if op.overloadpacket in (torch.ops.aten.to, torch.ops.aten.type_as):
            with self:
                return op.decompose(*args, **kwargs or {})
        return _run(op, args, kwargs or {})


def _as_index(values):
    return torch.tensor(values, dtype=None if values else torch.int64)


class _Calls(TorchFunctionMode):
    """Makes on the CPU, and then moves, the tensors that torch builds from Python's values."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in _SUBSCRIPTS and isinstance(args[0], DeviceTensor):
            own, index, *value = args
            parts = index if isinstance(index, tuple) else (index,)
            index = tuple(_as_index(part) if isinstance(part, list) else part for part in parts)
            value = [v if torch.is_tensor(v) else torch.tensor(v, dtype=own.dtype) for v in value]
            args = own, index, *value
        if function is torch.Tensor.new_tensor:
            function, (like, *args) = torch.tensor, args
            kwargs = {"dtype": like.dtype, "device": like.device} | kwargs
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device") == DEVICE:
            return function(*args, **kwargs | {"device": "cpu"}).to(DEVICE)
        return function(*args, **kwargs)


@contextmanager
def simulated_device():
    """Every model that is not asked to run on the CPU runs on `DEVICE`."""
    save, load = torch.save, torch.load

    def save_from_cpu(value, file):
        save(tree_map_only(torch.Tensor, torch.Tensor.cpu, value), file)

    def load_to(file, device, **options):
        return tree_map_only(torch.Tensor, lambda t: t.to(device), load(file, "cpu", **options))

    def pick(name):
        return torch.device("cpu") if name == "cpu" else DEVICE

    with (
        patch("quantlab.runtime.model.pick_device", pick),
        patch.multiple(torch, save=save_from_cpu, load=load_to),
        _Ops(),
        _Calls(),
    ):
        yield
