"""Turn a site's weight or codes into tensors."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from quantlab.runtime.accelerators import at_once
from quantlab.runtime.lazy_weights import LazyWeights
from quantlab.runtime.store import kept
from quantlab.runtime.tensors import to_tensor
from quantlab.weights.schemes import Codes
from quantlab.weights.schemes.layout import Layout
from quantlab.weights.sites import Site


def as_matrix(layout: Layout, weight: Tensor) -> Tensor:
    """`Layout.to_matrix` for tensors."""
    grouped = weight.permute(layout.axes).reshape(
        -1, layout.channels, layout.groups, layout.columns
    )
    return grouped.transpose(1, 2).reshape(layout.rows, layout.columns)


def as_weight(layout: Layout, matrix: Tensor) -> Tensor:
    """`Layout.from_matrix` for tensors."""
    ordered = [layout.shape[axis] for axis in layout.axes]
    grouped = matrix.reshape(layout.matrices, layout.groups, layout.channels, -1).transpose(1, 2)
    return grouped.reshape(ordered).permute(np.argsort(layout.axes).tolist())


def decoded_matrix(codes: Codes, device: torch.device) -> Tensor:
    """`codes.decode()` on a device. A GPU decodes the codes itself, to the same values."""
    if device.type == "cpu":
        return torch.from_numpy(codes.decode())
    return codes.decode_on(lambda array: torch.tensor(array, device=device))


def decoded_weight(site: Site, codes: Codes, device: torch.device) -> Tensor:
    """The weight that the written package will compute with."""
    matrix = decoded_matrix(codes, device)
    if site.dtype.name == "fp16":
        for rows in matrix.split(max(1, at_once(2**18, device) // matrix.shape[1])):
            rows.copy_(rows.half())
    return as_weight(site.layout, matrix)


def kept_codes(codes: Codes) -> Codes:
    """The same codes, on disk unless the store has room to spare."""
    return replace(codes, **{name: kept(array, True) for name, array in vars(codes).items()})


def stored_weight(site: Site, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    return to_tensor(site.values(), device, dtype)


def stored_weights(
    sites: Iterable[Site], device: torch.device, dtype_of: Callable[[Site], torch.dtype]
) -> LazyWeights:
    dtypes = {site: dtype_of(site) for site in sites}
    return LazyWeights().of(dtypes, lambda site: stored_weight(site, device, dtypes[site]))


def has_bfloat16(device: torch.device) -> bool:
    """Whether the device is a CPU with bfloat16 instructions."""
    features = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    return bool(features.get("avx512_bf16") or features.get("amx_bf16"))


def product_dtype(site: Site, device: torch.device) -> torch.dtype:
    """bfloat16, where a CPU has instructions for it and the site's ops take it.

    That is over twice as fast, and its error is small beside that of a gradient from one sample.
    """
    readers = {
        (reader.type, parameter)
        for function, op in site.definitions
        for reader, parameter in function.consumers(op.output)
    }
    takes = readers - {("gather", "x")} == {("linear", "weight")}
    return torch.bfloat16 if takes and has_bfloat16(device) else torch.float32
