"""Measure the loss of stand-in weights on some samples, without writing a package."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from quantlab.runtime.executor import Weights
from quantlab.tasks.data.samples import Sample
from quantlab.tasks.runner import Runner, release_constants, whole
from quantlab.tasks.task import Measures, Task


@dataclass(frozen=True)
class WeightScorer:
    """The outputs of `reference` are computed once and kept in `scratch`, not in memory."""

    model: Runner
    reference: Runner
    task: Task
    samples: Sequence[Sample]
    scratch: Path

    def losses(self, weights: Weights) -> Iterator[float]:
        return map(self.task.loss, self.measures(weights))

    def measures(
        self, weights: Weights, around: Callable[[int], AbstractContextManager[Any]] = nullcontext
    ) -> Iterator[Measures]:
        """Each sample's in turn. The model runs inside `around`, given the sample's index."""
        self._store_reference()
        device = self.model.model.device
        for index, sample in enumerate(self.samples):
            with torch.inference_mode():
                with around(index):
                    outputs = self.model.run(sample, weights)
                expected = torch.load(self._file(index), device, weights_only=True, mmap=True)
                measured = self.task.measure(sample, outputs, expected)
            yield measured

    @torch.inference_mode()
    def _store_reference(self) -> None:
        for index, sample in enumerate(self.samples):
            if not self._file(index).exists():
                outputs = self.reference.run(sample)
                torch.save({n: whole(value) for n, value in outputs.items()}, self._file(index))
        release_constants(self.reference)

    def _file(self, index: int) -> Path:
        return self.scratch / f"{index}.pt"
