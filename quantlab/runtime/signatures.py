"""How an op's function is called, read from its signature.

Positional parameters carry MIL's names, and their annotations say what the function is handed:

- `Tensor`, `Any` and classes: the value as it is;
- `Sequence[Tensor]`, `Sequence[Any]`: all the values of a parameter that takes several;
- `int`, `float`, `bool`, `str`: a Python scalar;
- `list[...]`: a flat Python list.

Keyword-only parameters are supplied by the executor: `os` (the iOS version of the opset),
`device`, `name` (the op's first output) and `blocks` (each a callable from inputs to outputs).
"""

import inspect
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from operator import itemgetter
from typing import Any

Adapter = Callable[[Sequence[Any]], Any]

as_is: Adapter = itemgetter(0)
as_sequence: Adapter = tuple


@dataclass(frozen=True)
class Signature:
    """`adapters` turn the values bound to each parameter into what the function takes."""

    adapters: Mapping[str, Adapter]
    required: frozenset[str]
    supplied: frozenset[str]


@cache
def signature_of(function: Callable[..., Any]) -> Signature:
    parameters = inspect.signature(function, eval_str=True).parameters.values()
    named = [p for p in parameters if p.kind is not p.KEYWORD_ONLY]
    return Signature(
        adapters={p.name: _adapter(p.annotation) for p in named},
        required=frozenset(p.name for p in named if p.default is p.empty),
        supplied=frozenset(p.name for p in parameters if p.kind is p.KEYWORD_ONLY),
    )


def _adapter(annotation: Any) -> Adapter:
    if typing.get_origin(annotation) in (types.UnionType, typing.Union):
        annotation = typing.get_args(annotation)[0]
    if annotation in (int, float, bool, str):
        return lambda values: values[0].item()
    origin = typing.get_origin(annotation)
    if origin is list:
        return lambda values: values[0].reshape(-1).tolist()
    return as_sequence if origin is Sequence else as_is
