"""The measured loss of a plan, put together from cached candidates."""

import numpy as np
from torch import Tensor

from quantlab.calibrate.matrices import decoded_weight
from quantlab.fitting.bench import Bench
from quantlab.fitting.candidates import Candidates
from quantlab.plan import Plan, changes
from quantlab.schemes import Scheme
from quantlab.sites import Site


class PlanBench:
    """Between plans, only the sites whose scheme differs are decoded again."""

    def __init__(self, bench: Bench, candidates: Candidates) -> None:
        self._bench = bench
        self._candidates = candidates
        self._decoded: dict[Site, tuple[Scheme, Tensor]] = {}

    def loss(self, plan: Plan) -> float:
        self._decode(changes(plan))
        weights = {op: t for site, (_, t) in self._decoded.items() for op in site.ops}
        return float(np.mean(list(self._bench.losses(weights))))

    def _decode(self, schemes: dict[Site, Scheme]) -> None:
        self._decoded = {s: held for s, held in self._decoded.items() if schemes.get(s) == held[0]}
        for site in schemes.keys() - self._decoded.keys():
            codes = self._candidates.codes(site, schemes[site])
            self._decoded[site] = schemes[site], decoded_weight(site, codes, self._bench.device)
