"""The sizes that a decoder's inputs allow."""

from collections.abc import Sequence

from quantlab.runtime.model import Model
from quantlab.tasks.decoding.feeds import Extent

LONGEST = 2**13
"""The most tokens that a range with no limit is given."""


def sizes(model: Model, name: str) -> list[Sequence[int]]:
    """What each axis of an input allows, in rising order."""
    shapes = model.input_shapes(name)
    if shapes.enumerated:
        return [sorted(set(axis)) for axis in zip(*shapes.enumerated, strict=False)]
    return [range(max(low, 1), max(low, high or LONGEST) + 1) for low, high in shapes.ranges or ()]


def extent(model: Model, name: str, axis: int | None) -> Extent:
    """With every other axis as short as it can be."""
    return Extent(tuple(allowed[0] for allowed in sizes(model, name)), axis)


def token_axis(model: Model, name: str) -> int | None:
    """The last axis that can hold more than one value."""
    wide = [axis for axis, allowed in enumerate(sizes(model, name)) if allowed and allowed[-1] > 1]
    return wide[-1] if wide else None
