"""Name a converted program's weights after the parameters that they came from.

Rules select sites by name, and the converter leaves names such as `transpose_3_1_cast_fp16`.
"""

import re
from collections.abc import Iterable

import numpy as np
import torch

from quantlab.mil.dtypes import DTYPES
from quantlab.mil.package import Package
from quantlab.mil.proto import model_pb
from quantlab.mil.values import inline_message


def named_after(package: Package, parameters: Iterable[tuple[str, torch.Tensor]]) -> Package:
    """Rename each weight that equals a parameter or its transpose."""
    known = {}
    for name, parameter in parameters:
        if parameter.ndim >= 2 and parameter.numel():
            weight = parameter.detach().float().numpy()
            for form in (weight, weight.T) if weight.ndim == 2 else (weight,):
                known[_signature(form)] = re.sub(r"\W", "_", name, flags=re.ASCII)

    function = package.functions[0]
    taken, renamed = set(function.types), {}
    for op in function.ops:
        if op.type == "const" and len(op.outputs[op.output].fixed_shape) >= 2:
            constant = op.attributes["val"]
            new = known.get(_signature(constant.array())) if constant.blob else None
            if new is not None and new not in taken and not new[0].isdigit():
                renamed[op.output] = new
                taken.add(new)

    spec = model_pb.Model()
    spec.CopyFrom(package.spec)
    message = spec.mlProgram.functions[function.name]
    for operation in message.block_specializations[message.opset].operations:
        for argument in operation.inputs.values():
            for binding in argument.arguments:
                if binding.name in renamed:
                    binding.name = renamed[binding.name]
        if operation.type == "const" and operation.outputs[0].name in renamed:
            new = operation.outputs[0].name = renamed[operation.outputs[0].name]
            operation.attributes["name"].CopyFrom(inline_message(np.array(new), DTYPES["string"]))
    return Package(package.path, spec, package.blobs)


def _signature(weight: np.ndarray) -> tuple[tuple[int, ...], bytes]:
    """A weight's shape, edges and diagonal, which are enough to identify it."""
    matrix = weight.reshape(len(weight), -1)
    edges = np.concatenate([matrix[0], matrix[-1], matrix[:, 0], matrix.diagonal()])
    with np.errstate(over="ignore"):
        return weight.shape, edges.astype(np.float16).tobytes()
