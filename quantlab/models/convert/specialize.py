"""Fix some of a module's arguments, and fold the values that depend only on them.

`torch.export` refuses Python code that reads a tensor's values, as a vision tower does with its
image grid. Tracing on real tensors allows it, and everything that no input reaches is folded.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from quantlab.support.errors import InputError

aten = torch.ops.aten
_READ_VALUES = (aten.item.default, aten.is_nonzero.default, aten._local_scalar_dense.default)


def specialize(
    call: Callable[..., Sequence[Tensor]], example: Mapping[str, Tensor], module: torch.nn.Module
) -> fx.GraphModule:
    """The graph of `call`, with inputs named as in `example` and weights as in `module`."""
    with torch.no_grad():
        graph = make_fx(call, pre_dispatch=True, _error_on_data_dependent_ops=False)(
            *example.values()
        )
        names = {id(parameter): name for name, parameter in module.named_parameters()}
        for node, name in zip(graph.graph.find_nodes(op="placeholder"), example, strict=True):
            node.target = node.name = name
        return _folded(graph, names)


def _folded(traced: fx.GraphModule, names: dict[int, str]) -> fx.GraphModule:
    root, graph = torch.nn.Module(), fx.Graph()
    known: dict[fx.Node, Any] = {}
    copies: dict[fx.Node, Any] = {}

    def copy_of(node: fx.Node) -> Any:
        if node not in copies:
            copies[node] = fx.node.map_aggregate(known[node], attach)
        return copies[node]

    def attach(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        name = re.sub(r"\W", "_", names.get(id(value), f"folded_{len(root._buffers)}"))
        root.register_buffer(name, value.detach())
        return graph.get_attr(name)

    for node in traced.graph.nodes:
        is_known = all(source in known for source in node.all_input_nodes)
        if node.op == "get_attr":
            known[node] = getattr(traced, node.target)
        elif node.op == "call_function" and is_known:
            arguments, keywords = fx.node.map_arg((node.args, node.kwargs), known.__getitem__)
            known[node] = node.target(*arguments, **keywords)
        elif node.target in _READ_VALUES:
            raise InputError(
                "the module's Python code reads the values of an input, so one graph cannot "
                "serve other inputs; pass that input in `fixed`."
            )
        else:
            copies[node] = graph.node_copy(node, copy_of)
    return fx.GraphModule(root, graph)
