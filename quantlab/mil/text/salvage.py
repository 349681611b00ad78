"""As much of a damaged text as can be parsed: cut off at either end, or stripped of its types."""

from typing import NamedTuple

from quantlab.mil.program import MAX_DEPTH
from quantlab.mil.text.syntax import ITEM_COUNTS, Block, Function, Op, Parser, Type, Variable
from quantlab.mil.text.tokens import END, Source
from quantlab.support.errors import InputError

UNTYPED = Type("tensor")
"""What is left of `tensor<fp16, [1, 768]>` once a web page has taken it for markup."""

UNNAMED = "(unnamed)"
"""The name of a function whose first line is missing."""


class SalvagedProgram(NamedTuple):
    """A `version` or a function's `opset` that was lost is empty. `skipped` counts the statements
    that make no sense, leaving out one that the end of the text cuts short."""

    version: str
    functions: list[Function]
    is_cut_off: bool
    is_stripped: bool
    skipped: int


def salvage(source: Source) -> SalvagedProgram:
    return _Salvager(source).salvage()


class _Salvager(Parser):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._skipped = 0
        self._is_stripped = False

    def salvage(self) -> SalvagedProgram:
        version = ""
        if self._tokens[:2] == ["program", "("]:
            version = self._tokens[2]
            self._skip_to("func")
        functions, is_closed = [], False
        while self._tokens[self._at] != END and not (is_closed := self._accept("}")):
            functions.append(self._function())
        is_cut_off = not (version and is_closed and functions)
        return SalvagedProgram(version, functions, is_cut_off, self._is_stripped, self._skipped)

    def _function(self) -> Function:
        at, name, opset = self._at, UNNAMED, ""
        inputs: list[Variable] = []
        if self._accept("func"):
            try:
                name = self._name()
                if self._accept("<"):
                    opset = self._name()
                    self._expect(">")
                self._expect("(")
                while not self._accept(")"):
                    inputs.append(self._variable())
                    self._accept(",")
                self._skip_attributes()
                self._expect("{")
            except InputError:
                self._skip_statement()
        block = self._statements([], 0)
        self._accept(";")
        return Function(name, opset, inputs, {}, block, at)

    def _body(self, inputs: list[Variable], depth: int) -> Block:
        if depth > MAX_DEPTH:
            raise self._error("blocks nest too deeply")
        self._expect("{")
        return self._statements(inputs, depth)

    def _statements(self, inputs: list[Variable], depth: int) -> Block:
        ops: list[Op] = []
        while self._tokens[self._at] not in (END, "func"):
            try:
                if self._accept("}"):
                    self._expect("->")
                    self._expect("(")
                    return Block(inputs, ops, self._sequence(self._name, ")"), self._at)
                ops.append(self._op(depth))
            except InputError:
                self._skip_statement()
        self._skipped += self._tokens[self._at] != END
        return Block(inputs, ops, [], self._at)

    def _type(self, depth: int = 0) -> Type:
        token = self._tokens[self._at]
        if (token != "tensor" and token not in ITEM_COUNTS) or self._following() in ("<", END):
            return super()._type(depth)
        self._at += 1
        self._is_stripped = True
        # Only up to the first `>` goes, so `list<tensor<fp16, [2]>, 8>` leaves `list, 8>`.
        ahead = self._tokens[self._at : self._at + 3]
        if token != "tensor" and ">" in ahead:
            self._at += ahead.index(">") + 1
        return UNTYPED

    def _skip_attributes(self) -> None:
        """A function's attributes hold nested types, which stripping leaves past repair."""
        depth = int(self._accept("["))
        while depth and self._tokens[self._at] != END:
            depth += {"[": 1, "]": -1}.get(self._tokens[self._at], 0)
            self._at += 1

    def _skip_statement(self) -> None:
        self._skip_to(";")
        self._skipped += self._accept(";")

    def _skip_to(self, token: str) -> None:
        while self._tokens[self._at] not in (token, END):
            self._at += 1

    def _error(self, problem: str) -> InputError:
        # Nobody sees these, and finding a line and column takes a pass over the text.
        return InputError(problem)
