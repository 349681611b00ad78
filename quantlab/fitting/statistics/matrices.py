"""A site's weight as a tensor: as its matrix, in its own shape, and in the fastest type."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from quantlab.mil.program import Op
from quantlab.runtime.tensors import to_tensor
from quantlab.weights.schemes import Codes
from quantlab.weights.schemes.affine import AffineCodes
from quantlab.weights.schemes.layout import Layout
from quantlab.weights.schemes.palette import PaletteCodes
from quantlab.weights.sites import Site


def as_matrix(layout: Layout, weight: Tensor) -> Tensor:
    """`Layout.to_matrix` for tensors."""
    grouped = weight.permute(layout.order).reshape(-1, layout.groups, layout.columns)
    return grouped.transpose(0, 1).reshape(layout.rows, layout.columns)


def as_weight(layout: Layout, matrix: Tensor) -> Tensor:
    """`Layout.from_matrix` for tensors."""
    ordered = [layout.shape[axis] for axis in layout.order]
    grouped = matrix.reshape(layout.groups, ordered[0], -1).transpose(0, 1)
    return grouped.reshape(ordered).permute(np.argsort(layout.order).tolist())


def float_matrix(site: Site, device: torch.device) -> Tensor:
    return to_tensor(site.matrix(), device)


def decoded_matrix(codes: Codes, device: torch.device) -> Tensor:
    """`codes.decode()` on a device. A GPU is sent the codes, and gives the very same values."""

    def sent(array: np.ndarray) -> Tensor:
        return torch.tensor(array, device=device)

    if device.type != "cpu" and isinstance(codes, PaletteCodes):
        indices = sent(codes.codes).reshape(len(codes.tables), -1).long()
        return sent(codes.tables).float().gather(1, indices).view(codes.codes.shape)
    if device.type != "cpu" and isinstance(codes, AffineCodes):
        zero = sent(codes.zero_point)[..., None]
        steps = sent(codes.codes).reshape(*codes.scale.shape, -1).float() - zero
        steps = steps.half().float() if zero.dtype == torch.float16 else steps
        return (steps * sent(codes.scale)[..., None]).reshape(codes.codes.shape)
    return torch.from_numpy(codes.decode()).to(device)


def decoded_weight(site: Site, codes: Codes, device: torch.device) -> Tensor:
    """What the written package will compute with."""
    matrix = decoded_matrix(codes, device)
    return as_weight(site.layout, matrix.half().float() if site.dtype.name == "fp16" else matrix)


def stand_ins(sites: Iterable[Site], weight_of: Callable[[Site], Tensor]) -> dict[Op, Tensor]:
    """Weights as the executor takes them: one tensor for all the ops that define a site."""
    return {op: t for site in sites for op, t in dict.fromkeys(site.ops, weight_of(site)).items()}


def stored_weight(site: Site, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """The package's own values."""
    return to_tensor(site.values(), device).to(dtype)


def product_dtype(site: Site, device: torch.device) -> torch.dtype:
    """bfloat16, where a CPU has instructions for it and the site's ops take it.

    That is over twice as fast, and its error is small beside that of a gradient from one sample.
    """
    features = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    is_fast = features.get("avx512_bf16") or features.get("amx_bf16")
    readers = {
        (reader.type, parameter)
        for function, op in site.definitions
        for reader, parameter in function.consumers(op.output)
    }
    takes = readers - {("gather", "x")} == {("linear", "weight")}
    return torch.bfloat16 if is_fast and takes else torch.float32
