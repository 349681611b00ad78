"""All that an input of a decoder might take, going by its type and shape, the likeliest first."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from quantlab.runtime.model import Model
from quantlab.tasks.calls import input_shape
from quantlab.tasks.decoding.feeds import ORDERS, WRITING, Computed, Counter, Extent, Mask
from quantlab.tasks.decoding.sizes import extent, sizes
from quantlab.tasks.names import Names


def candidates(
    model: Model,
    name: str,
    counts: Sequence[int],
    names: Names,
    periods: Collection[int],
    may_write: bool,
) -> list[Computed]:
    """`periods` are the sizes of the rings that a counter might go round. An input `may_write`
    if its values help to decide what a cache holds."""
    is_counter = name in (*names.positions, *names.lengths, *names.rings)
    counters = [] if name in names.masks else [*_counters(model, name, counts, names, periods)]
    masks = [] if is_counter else [*_masks(model, name, counts, names, may_write)]
    is_integer = not model.inputs[name].dtype.is_float
    is_single = all(own[-1] == 1 for own in sizes(model, name))

    def is_likely(own: Counter) -> bool:
        """A mask of ones hides nothing if it is fed any counts above 0, so it is tried first."""
        is_from_zero = own.extent.axis is not None and not own.first
        return is_integer and math.prod(own.extent.of(1)) == 1 and (is_single or is_from_zero)

    likely = [*filter(is_likely, counters)]
    return [*likely, *masks, *(own for own in counters if own not in likely)]


def _token_axes(allowed: Sequence[Sequence[int]], counts: Sequence[int]) -> list[int]:
    """The axes that can follow the count of tokens, last first."""
    axes = (axis for axis, own in enumerate(allowed) if counts[0] in own and counts[-1] in own)
    return sorted(axes, reverse=True) if counts[-1] > 1 else []


def _counters(
    model: Model, name: str, counts: Sequence[int], names: Names, periods: Collection[int]
) -> Iterator[Counter]:
    dtype, is_length = model.inputs[name].dtype, name in names.lengths
    firsts = (1,) if is_length else (0,) if name in names.positions else (0, 1)
    rings = [names.rings[name]] if name in names.rings else [None, *sorted(periods)]
    for axis in (*_token_axes(sizes(model, name), counts), None):
        own = extent(model, name, axis)
        # Indices may be repeated, as for each head. Floats of such a shape are something else.
        others = (n[-1] for index, n in enumerate(sizes(model, name)) if index != axis)
        if dtype.name == "bool" or (dtype.is_float and math.prod(others) > 1):
            continue
        ends = (False, True) if axis is None and counts[-1] > 1 else (False,)
        ways = [Counter(own, first, of_last) for first in firsts for of_last in ends]
        ways.sort(key=lambda way: way.of_last != bool(way.first) and len(ends) > 1)
        yield from (replace(way, period=period) for period in rings for way in ways)


def _masks(
    model: Model, name: str, counts: Sequence[int], names: Names, may_write: bool
) -> Iterator[Mask]:
    uses = {op.type for executor in model.executors for op, _ in executor.function.consumers(name)}
    dtype = model.inputs[name].dtype
    kinds = [*WRITING] * may_write + ["additive"] * dtype.is_float + ["visible", "hidden"]
    kinds += ["additive"] * dtype.name.startswith("int")
    kinds = [names.masks[name]] if name in names.masks else kinds
    for form in _forms(model, name, counts):
        if uses == {"shape"}:
            yield form
            continue
        # A mask that grows has a slot for each token so far, in order.
        orders = list(ORDERS)[: None if form.spare is None else 1]
        for kind in kinds:
            for order in orders[: 1 if kind in WRITING else None]:
                yield replace(form, kind=kind, order=order)


def _forms(model: Model, name: str, counts: Sequence[int]) -> Iterator[Mask]:
    """Each way for the axes to hold slots and tokens. All other axes have one element."""
    allowed = sizes(model, name)
    for slots in reversed([axis for axis, own in enumerate(allowed) if own[-1] > 1]):
        for rows in (*(axis for axis in _token_axes(allowed, counts) if axis != slots), None):
            if any(own[0] > 1 for axis, own in enumerate(allowed) if axis not in (slots, rows)):
                continue
            for size in dict.fromkeys([allowed[slots][-1], input_shape(model, name)[slots]]):
                shape = tuple(size if axis == slots else 1 for axis in range(len(allowed)))
                fixed = Mask(Extent(shape, rows), slots, None)
                if size == allowed[slots][-1] and len(allowed[slots]) > 1:
                    yield from (replace(fixed, spare=spare) for spare in (0, 1))
                yield fixed
