"""A site's weight as a tensor: as its matrix, in its own shape, and in the fastest type."""

import numpy as np
import torch
from torch import Tensor

from quantlab.runtime.tensors import to_tensor
from quantlab.schemes import Encoded
from quantlab.schemes.layout import Layout
from quantlab.sites import Site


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


def decoded_weight(site: Site, codes: Encoded, device: torch.device) -> Tensor:
    """What the written package will compute with."""
    matrix = torch.from_numpy(codes.decode()).to(device)
    return as_weight(site.layout, matrix.half().float() if site.dtype.name == "fp16" else matrix)


def product_dtype(site: Site, device: torch.device) -> torch.dtype:
    """bfloat16, where a CPU has instructions for it and the site's ops take it.

    That is over twice as fast, and its error is small beside that of a gradient from one sample.
    """
    features = torch.cpu.get_capabilities()
    is_fast = device.type == "cpu" and (features.get("avx512_bf16") or features.get("amx_bf16"))
    readers = {
        (reader.type, parameter)
        for function, op in site.definitions
        for reader, parameter in function.consumers(op.output)
    }
    takes = readers - {("gather", "x")} == {("linear", "weight")}
    return torch.bfloat16 if is_fast and takes else torch.float32
