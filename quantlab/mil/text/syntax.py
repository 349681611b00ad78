"""The grammar of `model.mil`: tokens in, a plain tree out.

    program    = "program" "(" version ")" [attributes] "{" function* "}"
    function   = "func" name "<" opset ">" variables [attributes] body ";"
    body       = "{" op* "}" "->" "(" names ")"
    op         = [type name {"," type name} "="] name "(" inputs ")" [attributes] block* ";"
    block      = [variables] body
    literal    = type "(" (data | blob) ")"
    blob       = "BLOBFILE" "(" "path" "=" literal "," "offset" "=" literal ")"

`program(1.0)` writes a scalar's type as `tensor<int32, []>` and `program(1.3)` as `int32`; either
is read anywhere. Nothing here asks whether a value suits its type, or a name is defined.
`at` is always a place in the `Source`.
"""

import re
from collections.abc import Callable
from typing import NamedTuple, TypeAlias, TypeVar

from quantlab.mil.program import MAX_DEPTH
from quantlab.mil.text.tokens import END, Source, shown
from quantlab.mil.values import MAX_RANK
from quantlab.support.errors import InputError

MAX_TYPE_DEPTH = 8
"""With blocks nested to their limit too, this keeps a program within what protobuf parses."""

_MAX_DATA_DEPTH = MAX_RANK + 2 * MAX_TYPE_DEPTH
_CLOSERS = {"[": "]", "{": "}", "(": ")"}
ITEM_COUNTS = {"state": 1, "list": 1, "dict": 2, "tuple": None}
_NAME = re.compile(r"[A-Za-z_][\w@]*", re.ASCII)
_SIZE = re.compile(r"\s*(?:(\d{1,20})|\?)\s*", re.ASCII)

T = TypeVar("T")

Data: TypeAlias = str | tuple["Data", ...]
"""A number, word or quoted string as it is written, or the items within brackets of any kind."""


class Type(NamedTuple):
    """A tensor's `name` is its element type. A state, list, dict or tuple has that word as its
    `name`, and `items`; a list's `shape` is its length. An unknown size is None."""

    name: str
    shape: tuple[int | None, ...] = ()
    items: tuple["Type", ...] = ()


class Blob(NamedTuple):
    path: Data
    offset: Data


class Literal(NamedTuple):
    type: Type
    value: Data | Blob
    at: int


class Variable(NamedTuple):
    type: Type
    name: str
    at: int


class Op(NamedTuple):
    type: str
    outputs: list[Variable]
    inputs: dict[str, list[str | Literal]]
    attributes: dict[str, Literal]
    blocks: list["Block"]
    at: int


class Block(NamedTuple):
    """`at` is where the outputs are listed."""

    inputs: list[Variable]
    ops: list[Op]
    outputs: list[str]
    at: int


class Function(NamedTuple):
    name: str
    opset: str
    inputs: list[Variable]
    attributes: dict[str, Literal]
    block: Block
    at: int


class Program(NamedTuple):
    version: str
    attributes: dict[str, Literal]
    functions: list[Function]


def parse(source: Source) -> Program:
    return Parser(source).program()


class Parser:
    """Recursive descent. `_at` never moves past the last token, which is `END`."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._tokens = source.tokens
        self._at = 0
        self._tensor_types: dict[str, Type] = {}

    def program(self) -> Program:
        if not self._accept("program"):
            raise self._error("this is not the text of an ML Program, which starts 'program('.")
        self._expect("(")
        version = self._atom()
        self._expect(")")
        attributes = self._attributes()
        self._expect("{")
        functions = [self._function()]
        while not self._accept("}"):
            functions.append(self._function())
        if self._tokens[self._at] != END:
            raise self._unexpected("nothing after the program")
        return Program(version, attributes, functions)

    def _function(self) -> Function:
        self._expect("func")
        at, name = self._at, self._name()
        if not self._accept("<"):
            raise self._lacks_brackets("the function's opset")
        opset = self._name()
        self._expect(">")
        self._expect("(")
        inputs = self._sequence(self._variable, ")")
        function = Function(name, opset, inputs, self._attributes(), self._body([], 0), at)
        self._expect(";")
        return function

    def _body(self, inputs: list[Variable], depth: int) -> Block:
        if depth > MAX_DEPTH:
            raise self._error(f"the program nests blocks past the limit of {MAX_DEPTH} levels.")
        self._expect("{")
        ops = []
        while not self._accept("}"):
            ops.append(self._op(depth))
        self._expect("->")
        at = self._at
        self._expect("(")
        return Block(inputs, ops, self._sequence(self._name, ")"), at)

    def _op(self, depth: int) -> Op:
        outputs = [] if self._following() == "(" else self._sequence(self._variable, "=")
        at, kind = self._at, self._name()
        self._expect("(")
        inputs = self._assignments(self._arguments, ")")
        attributes = self._attributes()
        blocks = []
        while self._tokens[self._at] in ("(", "{"):
            variables = self._sequence(self._variable, ")") if self._accept("(") else []
            blocks.append(self._body(variables, depth + 1))
        self._expect(";")
        return Op(kind, outputs, inputs, attributes, blocks, at)

    def _arguments(self) -> list[str | Literal]:
        return self._sequence(self._argument, ")") if self._accept("(") else [self._argument()]

    def _argument(self) -> str | Literal:
        return self._literal() if self._following() in ("(", "<") else self._name()

    def _attributes(self) -> dict[str, Literal]:
        return self._assignments(self._literal, "]") if self._accept("[") else {}

    def _variable(self) -> Variable:
        at = self._at
        return Variable(self._type(), self._name(), at)

    def _type(self, depth: int = 0) -> Type:
        token = self._tokens[self._at]
        if known := self._tensor_types.get(token):
            self._at += 1
            return known
        if token in ITEM_COUNTS:
            return self._container_type(depth)
        if token == "tensor":
            self._at += 1
            raise self._lacks_brackets("a tensor type such as tensor<fp16, [1, ?]>")
        if token.startswith("tensor") and token.endswith(">"):
            dtype, _, sizes = token[token.index("<") + 1 : token.rindex("]")].partition("[")
            shape = tuple(map(self._size, sizes.split(","))) if sizes.strip() else ()
            self._tensor_types[token] = Type(dtype.replace(",", "").strip(), shape)
        elif _NAME.fullmatch(token):
            self._tensor_types[token] = Type(token)
        else:
            raise self._unexpected("a type")
        self._at += 1
        return self._tensor_types[token]

    def _container_type(self, depth: int) -> Type:
        if depth >= MAX_TYPE_DEPTH:
            raise self._error(f"a type nests past the limit of {MAX_TYPE_DEPTH} levels.")
        name = self._name()
        if not self._accept("<"):
            raise self._lacks_brackets(f"what the {name} holds")
        count = ITEM_COUNTS[name]
        items = [self._type(depth + 1)]
        while len(items) != count and (count or self._tokens[self._at] == ","):
            self._expect(",")
            items.append(self._type(depth + 1))
        shape: tuple[int | None, ...] = ()
        if name == "list":
            self._expect(",")
            shape = (self._size(self._tokens[self._at]),)
            self._at += 1
        self._expect(">")
        return Type(name, shape, tuple(items))

    def _size(self, text: str) -> int | None:
        match = _SIZE.fullmatch(text)
        if match is None:
            raise self._unexpected("sizes that are '?' or whole numbers within the limit")
        return None if match[1] is None else int(match[1])

    def _literal(self) -> Literal:
        at, kind = self._at, self._type()
        self._expect("(")
        value = self._blob() if self._accept("BLOBFILE") else self._data()
        self._expect(")")
        return Literal(kind, value, at)

    def _blob(self) -> Blob:
        at = self._at
        self._expect("(")
        fields = self._assignments(self._blob_field, ")")
        if fields.keys() != set(Blob._fields):
            raise self._source.error(at, "a BLOBFILE needs a path and an offset, and no more.")
        return Blob(**fields)

    def _blob_field(self) -> str:
        self._type()
        self._expect("(")
        value = self._atom()
        self._expect(")")
        return value

    def _data(self, depth: int = 0) -> Data:
        token = self._tokens[self._at]
        if token in _CLOSERS:
            if depth >= _MAX_DATA_DEPTH:
                raise self._error(f"a value nests past the limit of {_MAX_DATA_DEPTH} levels.")
            self._at += 1
            return tuple(self._sequence(lambda: self._data(depth + 1), _CLOSERS[token]))
        if token.startswith("["):
            self._at += 1
            return tuple(map(str.strip, token[1:-1].split(",")))
        return self._atom()

    def _atom(self) -> str:
        token = self._tokens[self._at]
        if not (token[:1].isalnum() or token.startswith(('"', "-", "+"))):
            raise self._unexpected("a value")
        self._at += 1
        return token

    def _name(self) -> str:
        token = self._tokens[self._at]
        if not _NAME.fullmatch(token):
            raise self._unexpected("a name")
        self._at += 1
        return token

    def _sequence(self, item: Callable[[], T], closer: str) -> list[T]:
        """Items between commas, up to and including `closer`."""
        if self._accept(closer):
            return []
        items = [item()]
        while self._accept(","):
            items.append(item())
        self._expect(closer)
        return items

    def _assignments(self, value: Callable[[], T], closer: str) -> dict[str, T]:
        """`name = value` between commas, up to and including `closer`."""
        values: dict[str, T] = {}

        def assignment() -> None:
            if self._tokens[self._at] in values:
                raise self._error(f"'{self._tokens[self._at]}' is given twice.")
            name = self._name()
            self._expect("=")
            values[name] = value()

        self._sequence(assignment, closer)
        return values

    def _following(self) -> str:
        return END if self._tokens[self._at] == END else self._tokens[self._at + 1]

    def _accept(self, token: str) -> bool:
        if self._tokens[self._at] != token:
            return False
        self._at += 1
        return True

    def _expect(self, token: str) -> None:
        if self._tokens[self._at] != token:
            raise self._unexpected(f"'{token}'")
        self._at += 1

    def _lacks_brackets(self, expected: str) -> InputError:
        if self._tokens[self._at] in ("<", END):
            return self._error(f"expected {expected}; the text is damaged or cut off here.")
        return self._error(
            "the text has lost its <...> types, as happens when it is pasted through a web page; "
            "use the model.mil file itself."
        )

    def _unexpected(self, expected: str) -> InputError:
        token = self._tokens[self._at]
        if token == END:
            return self._error(f"expected {expected}, but the text is cut off; copy it again.")
        return self._error(f"expected {expected}, but found {shown(token)}.")

    def _error(self, problem: str) -> InputError:
        return self._source.error(self._at, problem)
