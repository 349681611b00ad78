"""The schemes that `quantize --bits` chooses among. Each takes long to fit, so they are few."""

import numpy as np

from quantlab.search.space import make_space
from quantlab.weights.prepare import SitePartition
from quantlab.weights.schemes import Scheme, parse_scheme
from quantlab.weights.schemes.palette import MIN_NEURAL_ENGINE_GROUP, Palette

_FINE = ("int8", "fp16")
_PAIRS = ("lut4-v2-scaled", "lut6-v2-scaled", "lut8-v2-scaled")
_NEURAL_ENGINE_PAIRS = ("lut4-v2", "lut6-v2")

_GROUPS = (4, 8, 16)
_MOST_TABLE_BITS = 1 / 8
"""For each weight. Smaller groups cost more than they gain."""

_SPARE_BITS = 0.25
"""With less room than this above the smallest scheme, hardly any site could take a larger one."""

_STEP_BITS = 2.5
"""There must also be room for the largest site to take this many more. It is often a tied
embedding, which at 4 bits can lose as much as all the MLPs together."""

_REACH = 1.7
"""A scheme that lies further below the budget, in bits, is not worth the time to fit it."""


def schemes_for(
    partition: SitePartition, size: int, compute: str | None, is_quick: bool, experimental: bool
) -> list[str]:
    """For a package of iOS 18 or later, whose weights may take `size` bytes."""
    three, four, six = (_palette(bits, partition, compute) for bits in (3, 4, 6))
    if not experimental:
        ladder = [three, *([] if is_quick else [Palette(4, _GROUPS[-1])]), four, six]
    elif compute == "ane":
        ladder = [*map(parse_scheme, _NEURAL_ENGINE_PAIRS), four, six]
    else:
        ladder = [*map(parse_scheme, _PAIRS), six]
    ladder = list(dict.fromkeys(ladder))
    space = make_space(partition, ladder)
    totals = space.other_bytes + space.sizes.sum(axis=0)
    below = [space.bits(size - int(total)) for total in totals[: len(ladder)]]
    largest = max(site.layout.size for site in partition.free) / partition.survey.weight_count
    spare = max(_SPARE_BITS, _STEP_BITS * largest)
    first = max((i for i, gap in enumerate(below) if gap >= spare), default=0)
    kept = (s for i, s in enumerate(ladder) if i >= first or (not is_quick and below[i] < _REACH))
    return [*(scheme.name for scheme in kept), *_FINE]


def _palette(bits: int, partition: SitePartition, compute: str | None) -> Scheme:
    """With the smallest group whose tables are cheap."""
    rows, size = np.sum([(site.layout.rows, site.layout.size) for site in partition.free], axis=0)
    fewest = MIN_NEURAL_ENGINE_GROUP if compute == "ane" else 1
    fewest = max(fewest, 16 * 2**bits * rows / size / _MOST_TABLE_BITS)
    return Palette(bits, next((group for group in _GROUPS if group >= fewest), _GROUPS[-1]))
