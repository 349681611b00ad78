"""Rewrite an exported program in the ops that coremltools converts.

An op that it lacks is computed beforehand if no input reaches it, and is otherwise decomposed.
A program that lacks none is left as it is, unless all its constants are to be folded.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch
from coremltools.converters.mil.frontend.torch.torch_op_registry import _TORCH_OPS_REGISTRY
from torch import Tensor, fx
from torch._decomp import decomposition_table
from torch.export import ExportedProgram, default_decompositions
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument

from quantlab.models.convert import rewrites

aten = torch.ops.aten

_MOST_ROUNDS = 4
"""A decomposition may itself use an op that is lacking."""

_ASSERTIONS = ("_assert", "sym_constrain_range")


def _new_ones(x: Tensor, size: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return torch.ones(size or [1], dtype=dtype or x.dtype).reshape(size)


def _histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    values = x.flatten().float()
    low, high = (values.new_full([1], end) for end in (min, max))
    if min == max:
        low, high = values.amin(0, keepdim=True), values.amax(0, keepdim=True)
        is_flat = (low == high).float()
        low, high = low - is_flat, high + is_flat
    chosen = ((values - low) * bins / (high - low)).floor().clamp(max=bins - 1)
    hits = torch.logical_and(chosen[:, None] == torch.arange(bins).float(), values[:, None] <= high)
    return hits.int().sum(0).to(x.dtype)


def _of_flags(logical: Callable[..., Tensor]) -> Callable[..., Any]:
    return lambda a, b: logical(a, b) if a.dtype == b.dtype == torch.bool else NotImplemented


_OWN: dict[Any, Callable[..., Any]] = {
    aten.new_ones.default: _new_ones,
    aten.histc.default: _histc,
    aten.bitwise_or.Tensor: _of_flags(torch.logical_or),
    aten.bitwise_xor.Tensor: _of_flags(torch.logical_xor),
    aten.__and__.Tensor: _of_flags(torch.logical_and),
    aten.__or__.Tensor: _of_flags(torch.logical_or),
    aten.isinf.default: lambda x: x.abs() == torch.inf,
    aten.trunc.default: lambda x: x.sign() * x.abs().floor(),
}
"""torch has no decomposition of these, or one into ops that are lacking too."""


def lowered(program: ExportedProgram, folds_all: bool = False) -> ExportedProgram:
    """The program in the ATen dialect, which is the only one that coremltools takes."""
    program = program.run_decompositions({})
    rewrites.plain_arguments(program.graph)
    is_wide = rewrites.has_too_many_axes(program.graph, _constant_nodes(program))
    if not (folds_all or is_wide or _lacking(program.graph)):
        return program
    for _ in range(_MOST_ROUNDS):
        _drop_assertions(program)
        constant = _constant_nodes(program)
        targets = {node.target for node in _lacking(program.graph) if node not in constant}
        if not (table := _decompositions(targets)):
            break
        program = program.run_decompositions(table)
    rewrites.plain_arguments(program.graph)
    # The signature names the outputs' nodes, so it must follow when one is replaced.
    with program.graph_module._set_replace_hook(program.graph_signature.get_replace_hook()):
        rewrites.state_types(program.graph)
        if is_wide:
            rewrites.drop_batch_axes(program.graph)
    _fold(program)
    return program


def _lacking(graph: fx.Graph) -> list[fx.Node]:
    calls = (node for node in graph.nodes if isinstance(node.target, torch._ops.OpOverload))
    return [node for node in calls if _TORCH_OPS_REGISTRY.get_func(node.target.name()) is None]


def _decompositions(targets: Collection[Any]) -> dict[Any, Callable[..., Any]]:
    tables: list[Any] = [_OWN, default_decompositions(), decomposition_table] if targets else []
    return {op: table[op] for table in reversed(tables) for op in targets if op in table}


def _drop_assertions(program: ExportedProgram) -> None:
    """Core ML ignores them, but would still have to compute what they test."""
    for node in list(program.graph.nodes):
        name = getattr(node.target, "__name__", "")
        if node.op == "call_function" and name.startswith(_ASSERTIONS) and not node.users:
            program.graph.erase_node(node)
    program.graph.eliminate_dead_code()
    program.graph_module.recompile()


def _constant_nodes(program: ExportedProgram) -> dict[fx.Node, Tensor | None]:
    """The nodes that no input reaches, each with its tensor if it is a stored one."""
    signature, stored = program.graph_signature, {**program.constants, **program.state_dict}
    changing = {None, *signature.buffers_to_mutate.values()}
    targets = {spec.arg.name: spec.target for spec in signature.input_specs}
    found: dict[fx.Node, Any] = {}
    for node in program.graph.nodes:
        if node.op == "placeholder" and targets[node.name] not in changing:
            found[node] = stored[targets[node.name]]
        elif node.op == "call_function" and found.keys() >= {*node.all_input_nodes}:
            is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
            found |= {} if is_random else {node: None}
    return found


def _fold(program: ExportedProgram) -> None:
    """Store each tensor that is computed from constants alone, where the rest reads it."""
    graph, specs = program.graph, program.graph_signature.input_specs
    known: dict[fx.Node, Any] = {}
    constant = _constant_nodes(program)
    for node, stored in constant.items():
        if stored is None:
            arguments, keywords = fx.node.map_arg((node.args, node.kwargs), known.__getitem__)
            stored = node.target(*arguments, **keywords)  # type: ignore[operator]
        known[node] = stored

    placeholders = graph.find_nodes(op="placeholder")
    place = next(i for i, spec in enumerate(specs) if spec.kind == InputKind.USER_INPUT)
    for node, value in known.items():
        readers = [user for user in node.users if user not in constant and user.op != "output"]
        if node.op == "call_function" and isinstance(value, Tensor) and readers:
            with graph.inserting_before(placeholders[place]):
                new = graph.placeholder(f"c_{node.name}")
            new.meta["val"] = node.meta["val"]
            for reader in readers:
                reader.replace_input_with(node, new)
            program.constants[new.name] = value.detach()
            spec = InputSpec(InputKind.CONSTANT_TENSOR, TensorArgument(new.name), new.name)
            specs.insert(place + len(specs) - len(placeholders), spec)
    graph.eliminate_dead_code()
    program.graph_module.recompile()
