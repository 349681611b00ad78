"""Putting the packages of a language model in order, and linking each to the one before.

The first takes tokens, and each later one takes hidden states. The graphs show which is first and
which is last. They cannot show the order of the layers between, so that comes from the names.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from quantlab.mil.part_files import listed_parts
from quantlab.runtime.model import Model
from quantlab.support.errors import InputError, unknown, warn
from quantlab.tasks.calls import input_shape, signature
from quantlab.tasks.decoding.caches import find_caches
from quantlab.tasks.decoding.feeds import Cache, Link
from quantlab.tasks.decoding.flow import ATTENTION, meets_weight
from quantlab.tasks.decoding.interface import DoubtError, quoted
from quantlab.tasks.decoding.sizes import extent, sizes
from quantlab.tasks.names import Names


@dataclass(frozen=True)
class Member:
    """One package, with the function that is run. `hidden` is its input from the one before."""

    name: str
    model: Model
    caches: Mapping[str, Cache]
    hidden: str | None = None

    @property
    def attends(self) -> bool:
        ops = (op for executor in self.model.executors for op in executor.function.ops)
        return bool(self.caches or self.model.states) or any(
            op.type in ("softmax", ATTENTION) and op.output not in self.model.outputs for op in ops
        )

    @property
    def results(self) -> list[str]:
        renewing = {cache.output for cache in self.caches.values()}
        return [name for name in self.model.outputs if name not in renewing]


def find_chain(model: Model, names: Names) -> list[Member]:
    for name in names.parts:
        if name not in model.parts:
            raise unknown("part in `interface`", name, model.parts)
    # A list that does not fit the folder is refused now, as it could not be written back.
    in_meta = listed_parts(model.package)
    listed = names.parts or in_meta
    members = [_member(name, model.parts[name], names) for name in listed or model.parts]
    if others := [name for name in model.parts if listed and name not in listed]:
        warn(f"the scores say nothing of {', '.join(others)}, as only {', '.join(listed)} are run.")
    members = members if listed else _ordered(members, names)
    if members[0].hidden or not all(member.hidden for member in members[1:]):
        raise _doubt(members, "how the parts are joined", names)
    return members


def link(before: Member, after: Member, names: Names) -> Link:
    """By name, or else the only output that is as wide as the input."""
    assert after.hidden
    allowed = sizes(after.model, after.hidden)
    fixed = {own[0]: axis for axis, own in enumerate(allowed) if len(own) == 1 and own[0] > 1}
    found = []
    for output in [after.hidden] if after.hidden in before.results else before.results:
        kind = before.model.outputs[output]
        # Of the sizes that both have, one is the width and any other is the count of tokens.
        widths = [size for size in kind.shape or () if size and size in fixed]
        if widths and kind.dtype.is_float:
            wide = (axis for axis, own in enumerate(allowed) if own[-1] > 1)
            tokens = next((axis for axis in wide if axis != fixed[max(widths)]), None)
            found.append(Link(extent(after.model, after.hidden, tokens), output))
    if len(found) != 1:
        raise _doubt([before, after], f"which output fills '{after.hidden}' of {after.name}", names)
    return found[0]


def _member(name: str, part: Model, names: Names) -> Member:
    """Of several functions, the one for the fewest tokens: one for a prompt may skip outputs."""
    functions = part.package.stages[0].functions
    default = part.package.stages[0].default_function

    def size(own: str) -> tuple[int, bool]:
        shapes = (kind.shape or () for kind in functions[own].inputs.values())
        return sum(math.prod(n or 1 for n in shape) for shape in shapes), own != default

    if len(part.executors) == 1 and (chosen := min(functions, key=size)) != default:
        part = part.with_function(chosen)
    floats = [name for name, kind in part.inputs.items() if kind.dtype.is_float]
    function = part.executors[0].function
    hidden = [
        own for own in floats if len(part.inputs) == 1 or meets_weight(function, own, ["gather"])
    ]
    # Any others, such as rotary values from the host, are refused when inputs are worked out.
    widest = max(hidden, key=lambda own: math.prod(input_shape(part, own)), default=None)
    return Member(name, part, find_caches(part, names, hidden), widest)


def _ordered(members: Sequence[Member], names: Names) -> list[Member]:
    firsts = [member for member in members if not member.hidden]
    middle = [member for member in members if member.hidden and _passes_on(member)]
    lasts = [member for member in members if member.hidden and not _passes_on(member)]
    if len(firsts) != 1 or len(lasts) != 1:
        raise _doubt(members, "which part takes the tokens, and which gives the logits", names)
    layers = [member for member in middle if member.attends]
    norms = [member for member in middle if not member.attends]
    if _stems(middle) == 1:
        layers, norms = middle, []
    if _stems(layers) > 1 or len(norms) > 1:
        raise _doubt(members, "in what order the parts run", names)
    ordered = [*firsts, *sorted(layers, key=_numbers), *norms, *lasts]
    if layers:
        _check_complete([member for member in ordered if _stems([member, layers[0]]) == 1], names)
    return ordered


def _passes_on(member: Member) -> bool:
    """Whether its one result is hidden states again."""
    assert member.hidden
    shapes = [member.model.outputs[name].shape or () for name in member.results]
    taken = member.model.inputs[member.hidden].shape or ()
    return [math.prod(filter(None, shape)) for shape in shapes] == [math.prod(filter(None, taken))]


def _check_complete(numbered: Sequence[Member], names: Names) -> None:
    """A missing chunk of layers would give a wrong score, and no error."""
    columns = (list(column) for column in zip(*map(_numbers, numbered), strict=True))
    counting = [column for column in columns if len({*column}) > 1]
    runs = [list(range(first, first + len(numbered))) for first in (0, 1)]
    if len(numbered) > 1 and not (counting and all(column in runs for column in counting)):
        raise _doubt(numbered, "in what order the parts run, as their numbers have gaps", names)
    stated = re.search(r"\d+_?of_?(\d+)", numbered[0].name)
    if stated and int(stated[1]) != len(numbered):
        raise InputError(
            f"the model has {quoted([member.name for member in numbered])}, but by their names "
            f"there are {int(stated[1])} such parts; copy the model again."
        )


def _stems(members: Sequence[Member]) -> int:
    return len({re.sub(r"\d+", "0", member.name) for member in members})


def _numbers(member: Member) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", member.name)]


def _doubt(members: Sequence[Member], what: str, names: Names) -> DoubtError:
    signatures = "; ".join(f"{member.name} {signature(member.model)}" for member in members)
    return DoubtError(f"quantlab cannot tell {what}: {signatures}.", {"parts": ()}, names)
