"""The two ways in which torch prints a graph, read into nodes: a node a line, or Python code.

The code is parsed a statement at a time, so that a cut costs one statement. It is never run.
"""

import ast
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

_NODE_START = re.compile(r"%\w+ : ")
_NODE = re.compile(r"%(\w+) : .{0,200}?\[(?:num_|#)users=(\d{1,9})\] = (\w+)\[target=([^\]]*)\]")
_NODE_ARGUMENTS = re.compile(r"\(args = \((.*)\), kwargs = \{(.*)\}\)", re.DOTALL)
_FUNCTION = re.compile(r"(?:class (\S{1,200})\(torch\.nn\.Module\):\s+)?def forward\(self\b")
_SIGNATURE_START = re.compile(r"Graph signature:|Range constraints:|# To see more debug info")
_KIND = re.compile(r"\b(\w++): (PARAMETER|BUFFER|CONSTANT_TENSOR|USER_INPUT)\b")
_COMMENT_ON_ONE_LINE = re.compile(
    r"# No stacktrace found for following nodes"
    r'|# .*?(?=\b\w++: "[^"]*" = |(?<!code: )\b\w++ = torch\.ops\.|$)'
)
_BOUNDARY = re.compile(
    r"""[(\[{]|[)\]}]|\b\w++(?:: "[^"\n]*")? = |\breturn\b|"[^"\n]*"|'[^'\n]*'|[;\n]"""
)
_MODULE = re.compile(r"\((\w++)\): (\w++)\(|[()]")
_COLOR = re.compile(r"\x1b\[[\d;]*m")
_OPERATORS = {"Mult": "mul", "Div": "truediv", "MatMult": "matmul", "USub": "neg"}


@dataclass(frozen=True)
class Node:
    """`kind` is torch.fx's: placeholder, get_attr, call_function, call_method or call_module.
    `arguments` holds the names in each argument. `annotation` is such as `f32[8, 64]`."""

    name: str
    kind: str
    target: str
    arguments: tuple[tuple[str, ...], ...] = ()
    annotation: str | None = None
    users: int | None = None


@dataclass
class Graph:
    """`outputs` is None if the text ends before the graph does."""

    name: str
    nodes: list[Node] = field(default_factory=list)
    outputs: list[str] | None = None
    skipped: int = 0


@dataclass(frozen=True)
class PrintedGraph:
    """`kinds` is an ExportedProgram's signature: each placeholder's kind. `modules` gives the
    class and the settings of each submodule, by its path."""

    graphs: list[Graph]
    kinds: dict[str, str] = field(default_factory=dict)
    modules: dict[str, tuple[str, str]] = field(default_factory=dict)


def read_printed(text: str) -> PrintedGraph:
    text = _COLOR.sub("", text)
    starts = list(_FUNCTION.finditer(text))
    if not starts:
        return PrintedGraph([_read_nodes(text)])
    signature = _SIGNATURE_START.search(text, starts[-1].end())
    ends = [*(start.start() for start in starts[1:]), signature.start() if signature else len(text)]
    graphs = [
        _read_code((start[1] or f"graph{index}") if index else "forward", text[start.end() : end])
        for index, (start, end) in enumerate(zip(starts, ends, strict=True))
    ]
    kinds = dict(_KIND.findall(text, ends[-1]))
    return PrintedGraph(graphs, kinds, dict(_read_modules(text[: starts[0].start()])))


def _read_nodes(text: str) -> Graph:
    graph = Graph("forward")
    starts = [match.start() for match in _NODE_START.finditer(text)]
    for start, end in pairwise([*starts, len(text)]):
        statement = text[start:end]
        head = _NODE.match(statement)
        tail = _NODE_ARGUMENTS.match(statement, head.end()) if head else None
        if head is None or (head[3].startswith("call_") and tail is None):
            graph.skipped += end < len(text)
            continue
        arguments = _split(f"{tail[1]}, {tail[2]}") if tail else ()
        graph.nodes.append(Node(head[1], head[3], head[4], arguments, users=int(head[2])))
        returned = re.search(r"\breturn ([^\n]+)", statement[(tail or head).end() :])
        if returned and _is_balanced(returned[1]):
            names, defined = re.findall(r"\w+", returned[1]), {node.name for node in graph.nodes}
            graph.outputs = [name for name in names if name in defined] or None
    return graph


def _split(arguments: str) -> tuple[tuple[str, ...], ...]:
    """The `%names` in each of the arguments between commas."""
    parts: list[list[str]] = [[]]
    depth = 0
    for token in re.findall(r"%\w+|[()\[\],]", arguments):
        depth += (token in "([") - (token in ")]")
        if token.startswith("%"):
            parts[-1].append(token[1:])
        elif token == "," and depth == 0:
            parts.append([])
    return tuple(map(tuple, parts))


def _is_balanced(text: str) -> bool:
    return sum(map(text.count, "([{")) == sum(map(text.count, ")]}"))


def _read_code(name: str, text: str) -> Graph:
    """`text` starts within the list of parameters, after `self`."""
    graph = Graph(name)
    is_one_line = "\n" not in text.strip()
    text = (_COMMENT_ON_ONE_LINE if is_one_line else re.compile(r"(?<!\S)#.*")).sub("", text)
    end = re.search(r"\)(?: -> [^:\n]{1,200})?:(?!\S)", text)
    # If the list itself is cut off, its last name may be only part of one.
    header = text[: end.start()] if end else re.sub(r", \**\w+$", "", text)
    body = text[end.end() :] if end else ""
    parameters = r', \**(\w+)(?: ?: (?:"([^"]*)"|[\w.]+(?:\[[^\]]*\])?))?'
    for parameter, annotation in re.findall(parameters, header):
        if not parameter.isdecimal():
            graph.nodes.append(Node(parameter, "placeholder", parameter, (), annotation or None))
    statements = [statement for statement in _statements(body) if statement]
    for index, statement in enumerate(statements):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                parsed = ast.parse(statement).body
            for tree in parsed:
                _add(graph, tree, is_last=index == len(statements) - 1)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            graph.skipped += index < len(statements) - 1
        if graph.outputs is not None:
            break
    return graph


def _statements(body: str) -> Iterator[str]:
    """Cut at each line's end and, as lines may have been joined, where an assignment starts."""
    start = depth = 0
    for match in _BOUNDARY.finditer(body):
        token = match[0]
        if token in ("\n", ";"):
            yield body[start : match.start()].strip()
            start, depth = match.end(), 0
        elif len(token) == 1:
            depth += 1 if token in "([{" else -1
        elif depth == 0 and token[0] not in "\"'":
            before = body[start : match.start()].strip()
            if not before.endswith(("=", ",")):
                yield before
                start = match.start()
    yield body[start:].strip()


def _add(graph: Graph, statement: ast.stmt, is_last: bool) -> None:
    if isinstance(statement, ast.Return):
        defined = {node.name for node in graph.nodes}
        names = _names(statement.value) if statement.value else ()
        graph.outputs = [name for name in names if name in defined] or None
        return
    if not isinstance(statement, ast.Assign | ast.AnnAssign) or statement.value is None:
        return
    target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
    written = statement.annotation if isinstance(statement, ast.AnnAssign) else None
    annotation = str(written.value) if isinstance(written, ast.Constant) else None
    # Without a `return` after it, a name or an attribute may be the start of a longer call.
    if is_last and not isinstance(statement.value, ast.Call):
        return
    if isinstance(target, ast.Name) and (call := _call(statement.value)):
        graph.nodes.append(Node(target.id, *call, annotation))


def _call(value: ast.expr) -> tuple[str, str, tuple[tuple[str, ...], ...]] | None:
    """A node's kind, target and arguments. None for a statement that only frees a value."""
    path = _path(value)
    if path.startswith("self."):
        return "get_attr", path.removeprefix("self."), ()
    match value:
        case ast.Call(func=function, args=positional, keywords=keywords):
            given = tuple(map(_names, [*positional, *(keyword.value for keyword in keywords)]))
            path = _path(function)
            owner, _, method = path.partition(".")
            if owner == "self":
                return "call_module", method, given
            if owner in ("torch", "operator", "math") or not method or "." in method:
                return "call_function", path, given
            return "call_method", method, ((owner,), *given)
        case ast.BinOp(left=left, op=op, right=right):
            return "call_function", _operator(op), (_names(left), _names(right))
        case ast.UnaryOp(op=op) | ast.Compare(ops=[op, *_]):
            return "call_function", _operator(op), (_names(value),)
        case ast.Subscript():
            return "call_function", "operator.getitem", (_names(value),)
        case ast.Attribute():
            return "call_function", "builtins.getattr", (_names(value),)
    return None


def _operator(op: ast.AST) -> str:
    name = type(op).__name__
    return f"operator.{_OPERATORS.get(name, name.lower().replace('te', 'e'))}"


def _path(value: ast.expr) -> str:
    """`self.layers.0.fc` for `getattr(self.layers, "0").fc`; empty for what is no such path."""
    match value:
        case ast.Name(id=name):
            return name
        case ast.Attribute(value=owner, attr=name):
            return f"{_path(owner)}.{name}"
        case ast.Call(func=ast.Name(id="getattr"), args=[owner, ast.Constant(value=key)]):
            return f"{_path(owner)}.{key!s}"
    return ""


def _names(value: ast.expr) -> tuple[str, ...]:
    names = (node.id for node in ast.walk(value) if isinstance(node, ast.Name))
    return tuple(name for name in names if name not in ("torch", "self", "slice", "device"))


def _read_modules(text: str) -> Iterator[tuple[str, tuple[str, str]]]:
    """The submodules in the tree that `print(module)` starts with."""
    stack: list[re.Match[str]] = []
    for match in _MODULE.finditer(text):
        if match[0] != ")":
            stack.append(match)
        elif stack and (opened := stack.pop())[1]:
            path = ".".join(outer[1] for outer in (*stack, opened) if outer[1])
            yield path, (opened[2], text[opened.end() : match.start()][:500])
