"""The report on a printed torch graph. Its nodes are recast as MIL ops, which have roles."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from quantlab.mil.dtypes import DTYPES
from quantlab.mil.program import Block, Function, Op
from quantlab.mil.values import ValueType
from quantlab.models.inspect.report import UNKNOWN, Report, Signature, Weight, named
from quantlab.models.inspect.torch_text import Graph, Node, PrintedGraph, read_printed
from quantlab.support.amounts import counted
from quantlab.weights.sites.roles import ROLES, Flow
from quantlab.weights.sites.uses import ATTENTION, find_uses

_BUILT_IN = ("aten", "prims", "prim", "higher_order", "quantized", "quantized_decomposed")
_VIEWS = (
    "_to_copy _unsafe_view alias chunk clone contiguous detach expand flatten float getitem half "
    "lift_fresh_copy permute reshape select slice split split_with_sizes squeeze t to transpose "
    "type_as unbind unsqueeze view"
)
# Each op's MIL counterpart, and the parameter of each argument. The rest are called `x`.
_AS_MIL: dict[str, tuple[str, tuple[str, ...]]] = {
    **dict.fromkeys(_VIEWS.split(), ("identity", ("x",))),
    **dict.fromkeys(("matmul", "mm", "bmm"), ("matmul", ("x", "y"))),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d", "convolution"), ("conv", ("x", "weight"))),
    **{f"conv_transpose{rank}d": ("conv_transpose", ("x", "weight")) for rank in (1, 2, 3)},
    "linear": ("linear", ("x", "weight")),
    "addmm": ("linear", ("bias", "x", "weight")),
    "embedding": ("gather", ("x", "indices")),
    "lstm": ("lstm", ("x", "initial_h", "weight")),
    "gru": ("gru", ("x", "initial_h", "weight")),
    "cat": ("concat", ("values",)),
    ATTENTION: (ATTENTION, ("query", "key", "value", "attn_mask")),
}
_ANNOTATION = re.compile(r"([a-z]+)(\d{1,3})\w*\[([^\]]*)\]")
_DTYPE_NAMES = {"f": "fp", "bf": "bf", "i": "int", "u": "uint"}
_ANY = ValueType(DTYPES["fp32"], None)


def inspect_graph(text: str, source: str) -> Report:
    printed = read_printed(text)
    main = printed.graphs[0]
    kinds = {node.name: _kind(node, printed) for node in main.nodes}
    calls = [n for graph in printed.graphs for n in graph.nodes if n.kind.startswith("call_")]
    ops = Counter(_op_name(node, printed) for node in calls)
    custom = sorted({_op_name(node, printed) for node in calls if _is_custom(node)})
    weights = _weights(main, printed, [n for n in main.nodes if kinds[n.name] == "PARAMETER"])
    sizes = [weight.bytes for weight in weights]
    is_damaged = any(graph.outputs is None or graph.skipped for graph in printed.graphs)
    return Report(
        source,
        "torch graph",
        {g.name: _signature(g, kinds if g is main else {}) for g in printed.graphs},
        dict(ops.most_common()),
        weights,
        weight_bytes=None if None in sizes else sum(filter(None, sizes)),
        truncated=is_damaged or text.startswith("%"),
        warnings=[
            f"the custom op {name} is not part of torch, so a converter needs a translation of "
            "it; export with plain attention or ops instead."
            for name in custom
        ],
        inferred=list(_inferences(printed, weights, custom)),
        unknown=list(_unknowns(printed, weights, calls)),
        custom_ops=custom,
        buffers=[name for name, kind in kinds.items() if kind in ("BUFFER", "CONSTANT_TENSOR")],
    )


def _kind(node: Node, printed: PrintedGraph) -> str | None:
    """A stored value's or an input's kind, in the words of an ExportedProgram's signature."""
    if node.kind == "get_attr":
        is_graph = re.fullmatch(r"submod_\d+|\w+_graph_\d+", node.target)
        return None if is_graph else "PARAMETER"
    if node.kind != "placeholder":
        return None
    prefixes = {"p_": "PARAMETER", "b_": "BUFFER", "c_": "CONSTANT_TENSOR"}
    return printed.kinds.get(node.name) or prefixes.get(node.name[:2], "USER_INPUT")


def _op_name(node: Node, printed: PrintedGraph) -> str:
    if node.kind == "call_module":
        module = printed.modules.get(node.target)
        return f"nn.{module[0]}" if module else "call_module"
    owner = "Tensor." if node.kind == "call_method" else ""
    return owner + node.target.removeprefix("torch.ops.")


def _is_custom(node: Node) -> bool:
    return node.target.startswith("torch.ops.") and node.target.split(".")[2] not in _BUILT_IN


def _is_attention(name: str) -> bool:
    return "attention" in name or "sdpa" in name


def _signature(graph: Graph, kinds: Mapping[str, str | None]) -> Signature:
    types = {node.name: node.annotation for node in graph.nodes}
    placeholders = [node.name for node in graph.nodes if node.kind == "placeholder"]
    return Signature(
        {n: types[n] for n in placeholders if kinds.get(n, "USER_INPUT") == "USER_INPUT"},
        {name: types[name] for name in graph.outputs or ()},
    )


def _weights(graph: Graph, printed: PrintedGraph, parameters: Sequence[Node]) -> list[Weight]:
    """The parameters that are nodes, then those inside the modules that the graph calls."""
    called = {
        n.target: printed.modules.get(n.target) for n in graph.nodes if n.kind == "call_module"
    }
    shapes = {f"{path}.weight": _module_shape(*m) for path, m in called.items() if m is not None}
    inside = {name: shape for name, shape in shapes.items() if shape}
    stated = {node.name: _stated(node.annotation)[0] for node in parameters}
    function = _as_function(graph, printed, stated | inside)
    flow = Flow(function)

    def weight(name: str, variable: str, annotation: str | None) -> Weight:
        uses = find_uses(function, variable)
        found = {flow.role(use) if use.is_weight else "other" for use in uses}
        roles = [role for role in ROLES if role in found and role != "other"] or sorted(found)
        purposes = {flow.purpose(use) for use in uses if use.is_weight} - found
        roles = [*sorted(purposes, key=ROLES.index), *roles]
        shape, scheme, size = _stated(annotation)
        if shape is not None and len(shape) < 2:
            roles = ["other"]
        consumers = tuple(dict.fromkeys(use.op.type for use in uses))
        return Weight(name, shape, scheme, tuple(roles) or (UNKNOWN,), size, consumers)

    return [
        *(weight(node.target, node.name, node.annotation) for node in parameters),
        *(replace(weight(name, name, None), shape=shape) for name, shape in inside.items()),
    ]


def _stated(annotation: str | None) -> tuple[tuple[int, ...] | None, str, int | None]:
    """The shape, the dtype and the bytes that an annotation such as `f32[8, 64]` gives."""
    match = _ANNOTATION.match(annotation or "")
    if match is None:
        return None, UNKNOWN, None
    dtype = f"{_DTYPE_NAMES.get(match[1], match[1])}{match[2]}"
    sizes = [size.strip() for size in match[3].split(",") if size.strip()]
    if not all(re.fullmatch(r"[0-9]{1,18}", size) for size in sizes):
        return None, dtype, None
    shape = tuple(map(int, sizes))
    return shape, dtype, math.prod(shape) * int(match[2]) // 8


def _module_shape(kind: str, settings: str) -> tuple[int, ...] | None:
    """The shape of a standard layer's weight, from the settings that it prints."""
    numbers = [int(number) for number in re.findall(r"\b[0-9]{1,18}\b", settings)]
    if len(numbers) < 2:
        return None
    first, second = numbers[:2]
    if kind in ("Linear", "Embedding"):
        return (second, first) if kind == "Linear" else (first, second)
    if (match := re.fullmatch(r"Conv(Transpose)?([123])d", kind)) is None:
        return None
    groups = re.search(r"groups=([1-9][0-9]{0,9})", settings)
    rows, columns = (first, second) if match[1] else (second, first)
    return rows, columns // (int(groups[1]) if groups else 1), *numbers[2 : 2 + int(match[2])]


def _as_function(
    graph: Graph, printed: PrintedGraph, parameters: Mapping[str, tuple[int, ...] | None]
) -> Function:
    types = {name: replace(_ANY, shape=shape or (1, 1)) for name, shape in parameters.items()}
    ops = [Op("const", {}, {}, {name: types[name]}) for name in sorted(parameters)]
    defined = set(parameters)
    for node in graph.nodes:
        if node.name in defined:
            continue
        arguments = node.arguments
        called = _op_name(node, printed).lower()
        parts = called.replace("convtranspose", "conv_transpose").split(".")
        name = parts[1] if node.target.startswith("torch.ops.") and len(parts) > 1 else parts[-1]
        if node.kind == "call_module":
            arguments = (*arguments[:1], (f"{node.target}.weight",))
        if name == "embedding" and parts[0] != "aten" and parts[-2:-1] != ["torch"]:
            arguments = arguments[1::-1]
        kind, order = _AS_MIL.get(ATTENTION if _is_attention(name) else name, (name, ()))
        inputs: dict[str, tuple[str, ...]] = {}
        # A view's other arguments are sizes, which say nothing of where its values come from.
        for index, names in enumerate(arguments[:1] if kind == "identity" else arguments):
            parameter = order[index] if index < len(order) else "other"
            inputs[parameter] = (*inputs.get(parameter, ()), *(n for n in names if n in defined))
        # Assertions compute nothing, and names that MIL also has must not bring its rules.
        if not name.startswith(("_assert", "sym_")):
            known = order or name in ("add", "mul", "softmax")
            ops.append(Op(kind if known else f"torch.{name}", inputs, {}, {node.name: _ANY}))
            defined.add(node.name)
    return Function(graph.name, 0, {}, Block({}, tuple(ops), tuple(graph.outputs or ())))


def _inferences(
    printed: PrintedGraph, weights: Sequence[Weight], custom: Sequence[str]
) -> Iterator[str]:
    nodes = printed.graphs[0].nodes
    if not printed.kinds and any(n.kind == "placeholder" and n.name[:2] == "p_" for n in nodes):
        yield "Parameters, buffers and constants are known by their prefixes: p_, b_ and c_."
    if any(node.kind == "get_attr" for node in nodes):
        yield "Each attribute that the graph reads is taken to be a parameter; some may be buffers."
    if printed.modules and weights:
        yield "The shapes of the layers' weights follow from their printed settings."
    for name in filter(_is_attention, custom):
        yield f"For roles, the custom op {name} is taken to be attention, going by its name."
    if unused := [n.name for n in nodes if n.users == 0 and _kind(n, printed) == "PARAMETER"]:
        yield (
            f"The whole graph makes no use of {counted(len(unused), 'parameter')}, as their count "
            f"of users is 0: {named(unused)}."
        )


def _unknowns(
    printed: PrintedGraph, weights: Sequence[Weight], calls: Sequence[Node]
) -> Iterator[str]:
    for graph in printed.graphs:
        if graph.outputs is None:
            last = f" after '{graph.nodes[-1].name}'" if graph.nodes else ""
            read = {n for node in graph.nodes for names in node.arguments for n in names}
            reached = [weight.name for weight in weights if weight.name in read]
            near = f", having reached '{reached[-1]}'" if reached else ""
            yield (
                f"The rest of '{graph.name}': the text is cut off{last}{near}. The counts are of "
                "the part that is there."
            )
        if graph.skipped:
            yield f"What {counted(graph.skipped, 'damaged statement')} said."
    if shapeless := sum(weight.shape is None for weight in weights):
        yield (
            f"The shapes, types and sizes of {counted(shapeless, 'parameter')}; "
            "`print(exported_program)` shows them."
        )
    if roleless := sum(weight.roles == (UNKNOWN,) for weight in weights):
        yield f"The roles of {counted(roleless, 'parameter')} that no op in the text reads."
    if hidden := {n.target for n in calls if n.kind == "call_module"} - printed.modules.keys():
        yield f"What is inside the {counted(len(hidden), 'module')} that the graph calls."
    yield "The values of the parameters, and how Core ML would store them."
