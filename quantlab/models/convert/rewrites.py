"""Edit the nodes of an exported graph that coremltools has an op for, but would fail on."""

from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, fx

aten = torch.ops.aten

_MOST_AXES = 5
_RESHAPES = (
    *(aten.view, aten.reshape, aten._unsafe_view, aten.unsqueeze, aten.squeeze),
    *(aten.flatten, aten.unflatten, aten.clone, aten.contiguous),
)
_MOVES = (*_RESHAPES, aten.permute, aten.transpose)
"""coremltools itself rewrites a reshape, a transpose and a reshape with too many axes."""

_CREATIONS = (
    *(aten.new_zeros, aten.new_full, aten.new_empty, aten.zeros, aten.ones, aten.full),
    *(aten.zeros_like, aten.ones_like, aten.full_like, aten.empty_like),
)


def _packet(node: fx.Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _value(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, fx.Node) else None


def _rank(node: Any) -> int:
    return value.ndim if isinstance(value := _value(node), Tensor) else 0


def _before(node: fx.Node, op: Any, *arguments: Any, **keywords: Any) -> fx.Node:
    with node.graph.inserting_before(node):
        new = node.graph.call_function(op, arguments, keywords)
    values, options = fx.node.map_arg((arguments, keywords), _value)
    new.meta = {**node.meta, "val": op(*values, **options)}
    return new


def plain_arguments(graph: fx.Graph) -> None:
    """Only what coremltools would refuse is changed."""
    for node in graph.nodes:
        if node.target is aten.cumsum.default and node.args[1] < -1:
            node.update_arg(1, node.args[1] + _rank(node))
        elif node.target is aten.scatter.value and _value(node).is_floating_point():
            node.update_arg(3, float(node.args[3]))


def state_types(graph: fx.Graph) -> None:
    """coremltools often gives a new tensor the wrong type, so each is cast to torch's."""
    for node in list(graph.nodes):
        if _packet(node) in _CREATIONS:
            cast = _before(node.next, aten._to_copy.default, node, dtype=_value(node).dtype)
            node.replace_all_uses_with(cast, lambda user, cast=cast: user is not cast)


def has_too_many_axes(graph: fx.Graph, constant: Container[fx.Node]) -> bool:
    computed = (node for node in graph.nodes if node not in constant and _packet(node))
    return any(_rank(node) > _MOST_AXES and _packet(node) not in _MOVES for node in computed)


def drop_batch_axes(graph: fx.Graph) -> None:
    """Core ML has five axes. Compute each tensor that has six without its first, a batch of one.

    Each such op is put between two reshapes, and reshapes in a row are then merged.
    """
    for node in list(graph.nodes):
        wide = [n for n in (node, *node.all_input_nodes) if _rank(n) > _MOST_AXES]
        shapes = [_value(n).shape for n in wide]
        is_fixed = all(type(size) is int for shape in shapes for size in shape)
        if not (wide and is_fixed and _packet(node) and _rank(node)):
            continue
        if _packet(node) in _RESHAPES:
            node.replace_all_uses_with(_reshaped(node, node.args[0], _value(node).shape))
        elif all(len(shape) == _MOST_AXES + 1 and shape[0] == 1 for shape in shapes):
            node.replace_all_uses_with(_without_batch(node))
    graph.eliminate_dead_code()


def _reshaped(place: fx.Node, source: Any, shape: Any) -> fx.Node:
    while _packet(source) in _RESHAPES and _rank(source) > _MOST_AXES:
        source = source.args[0]
    return _before(place, aten.reshape.default, source, list(shape))


def _without_batch(node: fx.Node) -> fx.Node:
    """The node itself if it moves, or runs along, the batch's axis."""
    given = node.args[0] if isinstance(node.args[0], list | tuple) else node.args[:1]
    is_stack, names = _packet(node) is aten.stack, node.target._schema.arguments  # type: ignore[union-attr]
    named = {argument.name: argument.default_value for argument in names if argument.name == "dim"}
    named |= dict(
        zip((argument.name for argument in names), node.args, strict=False), **node.kwargs
    )
    if _packet(node) is aten.permute:
        if named["dims"][0] % (_MOST_AXES + 1):
            return node
        named["dims"] = named["dims"][1:]
    for name in named.keys() & {"dim", "dims", "dim0", "dim1"}:
        axes = torch.tensor(named[name] or 0) % (_MOST_AXES + 1)
        if not axes.all():
            return node
        named[name] = (axes - 1).tolist()
    for name in named.keys() & {"size", "repeats", "shape"}:
        named[name] = named[name][1:]

    def lower(source: fx.Node) -> fx.Node:
        is_wide = _rank(source) > _MOST_AXES or (is_stack and source in given)
        return _reshaped(node, source, _value(source).shape[1:]) if is_wide else source

    lowered: Any = fx.node.map_arg(named, lower)
    count = max(i for i, a in enumerate(names) if a.name in named and not a.kwarg_only) + 1
    arguments = [lowered.get(argument.name, argument.default_value) for argument in names[:count]]
    keywords = {a.name: lowered[a.name] for a in names[count:] if a.name in lowered}
    result = _before(node, node.target, *arguments, **keywords)
    return _before(node, aten.reshape.default, result, list(_value(node).shape))


def fold_batch_norms(program: torch.export.ExportedProgram) -> None:
    """Move each norm's scale into the weight of its convolution, in the model's own tensors.
    coremltools would fold it too, but the weight could then not be named."""
    specs, stored = program.graph_signature.input_specs, program.state_dict
    tensors = {spec.arg.name: stored[spec.target] for spec in specs if spec.target in stored}
    for norm in program.graph.find_nodes(op="call_function", target=aten.batch_norm.default):
        conv, gain, _, mean, variance, _, _, epsilon = norm.args[:8]
        if _packet(conv) not in (aten.conv1d, aten.conv2d) or len(conv.users) > 1:
            continue
        own = [node for node in (*conv.args[1:3], gain, mean, variance) if node is not None]
        if gain and all(node.name in tensors and len(node.users) == 1 for node in own):
            *scaled, gains, means, variances = (tensors[node.name] for node in own)
            scale = gains / (variances + epsilon).sqrt()
            for tensor in (*scaled, means):
                tensor.mul_(scale.view(-1, *[1] * (tensor.ndim - 1)))
            gains.fill_(1)
            variances.fill_(1)
            norm.update_arg(7, 1e-12)
    program.graph_module.recompile()
