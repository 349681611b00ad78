"""The measured loss of a plan on held-out samples, with no package written."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from quantlab.data.samples import Sample
from quantlab.plan import Plan, changes
from quantlab.runtime.tensors import to_tensor
from quantlab.schemes import Scheme
from quantlab.search.candidates import Candidates
from quantlab.sites import Site
from quantlab.tasks.runner import Outputs, Runner, release_constants, whole
from quantlab.tasks.task import Task


class Bench:
    """Runs `model` with candidates in place of its weights.

    The outputs of `reference` are computed once and kept in `scratch`, not in memory. Between
    plans, only the sites whose scheme differs are decoded again.
    """

    def __init__(
        self,
        model: Runner,
        reference: Runner,
        task: Task,
        samples: Sequence[Sample],
        candidates: Candidates,
        scratch: Path,
    ) -> None:
        self._model = model
        self._device = model.model.device
        self._reference = reference
        self._task = task
        self._samples = samples
        self._candidates = candidates
        self._scratch = scratch
        self._decoded: dict[Site, tuple[Scheme, Tensor]] = {}

    def loss(self, plan: Plan) -> float:
        with torch.inference_mode():
            self._store_reference()
            self._decode(changes(plan))
            weights = {op: t for site, (_, t) in self._decoded.items() for op in site.ops}
            losses = []
            for index, sample in enumerate(self._samples):
                outputs = self._model.run(sample, weights)
                losses.append(
                    self._task.loss(self._task.measure(sample, outputs, self._expected(index)))
                )
        return float(np.mean(losses))

    def _store_reference(self) -> None:
        for index, sample in enumerate(self._samples):
            if not self._file(index).exists():
                outputs = self._reference.run(sample)
                torch.save({n: whole(value) for n, value in outputs.items()}, self._file(index))
        release_constants(self._reference)

    def _expected(self, index: int) -> Outputs:
        return torch.load(self._file(index), self._device, weights_only=True, mmap=True)

    def _file(self, index: int) -> Path:
        return self._scratch / f"{index}.pt"

    def _decode(self, schemes: dict[Site, Scheme]) -> None:
        self._decoded = {s: held for s, held in self._decoded.items() if schemes.get(s) == held[0]}
        for site in schemes.keys() - self._decoded.keys():
            matrix = self._candidates.codes(site, schemes[site]).decode()
            weight = to_tensor(site.layout.from_matrix(matrix), self._device)
            self._decoded[site] = (
                schemes[site],
                weight.half().float() if site.dtype.name == "fp16" else weight,
            )
