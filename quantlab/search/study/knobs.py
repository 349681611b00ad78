"""The few parameters that a trial varies: multipliers on the estimated losses.

Samplers do badly with one parameter per site. Each trial instead solves the allocation again
with some losses scaled, so that every plan fits and lies near the exact one.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quantlab.weights.sites import Site

DEPTH_BANDS = 4
UNCERTAIN_SITES = 6


@dataclass(frozen=True)
class Knob:
    """Scales the losses of `sites`, by index, by a factor between 1 / `reach` and `reach`."""

    name: str
    sites: Sequence[int]
    reach: float


def find_knobs(sites: Sequence[Site], losses: np.ndarray, allocation: np.ndarray) -> list[Knob]:
    """One per role, per band of depth, and per site whose estimate varies most between samples.

    `losses` is [samples, sites, schemes], and `sites` are in the order of their first use.
    """
    indices = np.arange(len(sites))
    roles = dict.fromkeys(site.roles[0] for site in sites)
    knobs = [
        Knob(f"role:{r}", [i for i, s in enumerate(sites) if s.roles[0] == r], 2.0) for r in roles
    ]
    bands = np.array_split(indices, min(DEPTH_BANDS, len(sites)))
    knobs += [
        Knob(f"depth:{n}/{len(bands)}", band.tolist(), 2.0) for n, band in enumerate(bands, 1)
    ]
    spread = losses[:, indices, allocation].std(axis=0)
    doubtful = np.argsort(-spread, kind="stable")[:UNCERTAIN_SITES]
    return knobs + [Knob(f"site:{sites[i].name}", [int(i)], 4.0) for i in doubtful]


def scaled(losses: np.ndarray, knobs: Sequence[Knob], factors: Sequence[float]) -> np.ndarray:
    """[sites, schemes] losses, with each knob turned to its factor."""
    losses = losses.copy()
    for knob, factor in zip(knobs, factors, strict=True):
        losses[knob.sites] *= factor
    return losses
