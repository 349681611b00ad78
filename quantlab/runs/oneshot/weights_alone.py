"""Allocate bits with no data, by how much rounding changes each weight."""

import glob

import numpy as np

from quantlab.runs.reports.tables import sqnr_db
from quantlab.search.space import Space
from quantlab.support import progress
from quantlab.weights.plan import changes, would_grow
from quantlab.weights.schemes import Scheme
from quantlab.weights.sites import Site
from quantlab.weights.write import rounded

UNRULED = "fp16"


def rules_within(space: Space, size: int) -> list[dict[str, str]]:
    """A rule for each site that does not take `UNRULED`, or stay as it is stored.

    A site's loss is its squared error over its own power: for inputs of no preferred direction,
    that is the share of noise in the layer's output.
    """
    losses = [
        [_noise(site, scheme) for scheme in space.schemes]
        for site in progress.track(space.sites, "Rounding each weight in each scheme")
    ]
    plan = space.plan(space.allocation(np.array(losses), size))
    return [
        {"name": glob.escape(site.name), "scheme": scheme.name}
        for site, scheme in plan.items()
        if scheme.name != UNRULED and not would_grow(site, scheme)
    ]


def _noise(site: Site, scheme: Scheme) -> float:
    fitted = changes({site: scheme}).get(site)
    return 10 ** (-sqnr_db(site.matrix(), rounded(site, fitted)) / 10) if fitted else 0.0
