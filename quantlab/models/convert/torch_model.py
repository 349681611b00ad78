"""Convert any torch model: a module with example inputs, or a program saved as `.pt2`."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from quantlab.mil.package import Package
from quantlab.mil.versions import parse_os
from quantlab.models.convert import check_fusing
from quantlab.models.convert.check import MAX_ERROR, discarded
from quantlab.models.convert.forecast import CHECK_ROOM
from quantlab.runtime.model import Model
from quantlab.runtime.store import bounded
from quantlab.support.errors import InputError, warn
from quantlab.support.files import check_package_out, staged, user_path
from quantlab.support.quiet import silenced

with silenced():
    from quantlab.models.convert.export import conversion_errors, export, write_program
    from quantlab.models.convert.pt2 import load_pt2
    from quantlab.models.convert.specialize import specialize

Call = Callable[[Sequence[Tensor]], Any]
"""Runs the source on its input tensors, given flat and in order."""


def convert_module(
    module: torch.nn.Module,
    inputs: Tensor | Sequence[Tensor] | Mapping[str, Tensor],
    out: str | Path,
    *,
    fixed: Mapping[str, Any] | None = None,
    os: str = "ios18",
    force: bool = False,
    fused_attention: bool = False,
) -> Path:
    """Write a module as a float package with the shapes of the example `inputs`, and check it.

    `fixed` gives arguments of `forward` that stay the same on every call and become constants.
    `fused_attention` writes attention as one op, which needs iOS 18.
    """
    out, target = user_path(out), parse_os(os)
    check_package_out(out, force, "pass force=True")
    check_fusing(fused_attention, target)
    arguments, keywords = _split(inputs)
    example = [*arguments, *keywords.values()]

    def call(tensors: Sequence[Tensor]) -> Any:
        named = dict(zip(keywords, tensors[len(arguments) :], strict=True))
        return module(*tensors[: len(arguments)], **named, **(fixed or {}))

    with _evaluating(module), staged(out) as draft:
        if fixed:
            positional = list(inspect.signature(module.forward).parameters)[: len(arguments)]
            with conversion_errors():
                named = dict(zip([*positional, *keywords], example, strict=True))
                graph = specialize(lambda *tensors: _tensors(call(tensors)), named, module)
            program = export(graph, *example)
        else:
            program = export(module, *arguments, **keywords)
        name = type(module).__name__
        _convert(program, call, example, module, target, draft, name, fused_attention)
    return out


def convert_pt2(path: Path, os: int, out: Path, fused_attention: bool) -> None:
    program, module = load_pt2(path)
    if program.example_inputs is None:
        raise InputError(
            f"{path} holds no example inputs to check it on; export and save it again."
        )
    leaves, structure = pytree.tree_flatten(program.example_inputs)

    def call(tensors: Sequence[Tensor]) -> Any:
        given = iter(tensors)
        filled = [next(given) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        arguments, keywords = pytree.tree_unflatten(filled, structure)
        return module(*arguments, **keywords)

    _convert(program, call, _tensors(leaves), module, os, out, path.name, fused_attention)


def _convert(
    program: ExportedProgram,
    call: Call,
    example: Sequence[Tensor],
    module: torch.nn.Module,
    os: int,
    out: Path,
    name: str,
    fused_attention: bool,
) -> None:
    with conversion_errors():
        outputs = _output_names(call(example))
    returned = [value for value in program.graph_signature.user_outputs if isinstance(value, str)]
    if len(set(returned)) < len(returned):
        raise InputError(
            f"{name} returns one tensor twice, which Core ML cannot; return it once, and export "
            "the model again."
        )
    weights = module.named_parameters()
    package = write_program(program, outputs, weights, os, out, {}, fused_attention)
    if (written := list(package.functions[0].block.outputs)) != outputs:
        warn(f"the outputs {outputs} are named {written}, as Core ML does not allow those names.")
    # A second input catches a graph that stored values of the first as constants.
    moved = [t.flatten().roll(1).view(t.shape) if t.is_floating_point() else t for t in example]
    for tensors in (example, moved):
        with conversion_errors():
            expected = dict(zip(outputs, _tensors(call(tensors)), strict=True))
        _check(package, tensors, expected, name)


@bounded(CHECK_ROOM)
def _check(
    package: Package, tensors: Sequence[Tensor], expected: Mapping[str, Tensor], name: str
) -> None:
    model = Model(package, device="cpu")
    results = model.predict(dict(zip(model.inputs, tensors, strict=True)))
    # Match by position, since coremltools changes a name that Core ML does not allow.
    actual = dict(zip(expected, results.values(), strict=True))
    # An index can flip on a near tie, so integers are compared only if no output is a float.
    judged = {key: value for key, value in expected.items() if value.is_floating_point()}
    for key, tensor in (judged or expected).items():
        wanted = tensor.detach().double().numpy().reshape(-1)
        finite, got = np.isfinite(wanted), actual[key].reshape(-1)
        error = np.linalg.norm(got[finite] - wanted[finite]) if got.size == wanted.size else np.inf
        if not error <= MAX_ERROR * np.linalg.norm(wanted[finite]) + 1e-6:
            raise discarded(name, f"differs from its source in the output '{key}'")


def _split(inputs: Any) -> tuple[tuple[Tensor, ...], dict[str, Tensor]]:
    keywords = dict(inputs) if isinstance(inputs, Mapping) else {}
    arguments = () if keywords else tuple(inputs) if isinstance(inputs, list | tuple) else (inputs,)
    given = [*arguments, *keywords.values()]
    if not given or not all(isinstance(value, Tensor) for value in given):
        raise InputError(
            "`inputs` must be a tensor, or a tuple or dictionary of tensors; pass other "
            "arguments in `fixed`."
        )
    return arguments, keywords


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _output_names(result: Any) -> list[str]:
    if isinstance(result, Mapping) and all(isinstance(v, Tensor) for v in result.values()):
        return [str(key) for key in result]
    count = len(_tensors(result))
    return ["output"] if count == 1 else [f"output_{index}" for index in range(count)]


@contextmanager
def _evaluating(module: torch.nn.Module) -> Iterator[None]:
    """Turn dropout and batch statistics off, then leave the caller's module as it was."""
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for part, training in modes.items():
            part.training = training
