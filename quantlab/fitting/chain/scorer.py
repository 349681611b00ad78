"""The measured loss of stand-in weights on held-out samples, with no package written."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch

from quantlab.runtime.executor import Weights
from quantlab.tasks.data.samples import Sample
from quantlab.tasks.runner import Outputs, Runner, release_constants, whole
from quantlab.tasks.task import Measures, Task


class WeightScorer:
    """The outputs of `reference` are computed once and kept in `scratch`, not in memory."""

    def __init__(
        self, model: Runner, reference: Runner, task: Task, samples: Sequence[Sample], scratch: Path
    ) -> None:
        self.device = model.model.device
        self._model = model
        self._reference = reference
        self._task = task
        self.samples = samples
        self._scratch = scratch

    def losses(self, weights: Weights) -> Iterator[float]:
        return map(self._task.loss, self.measures(weights))

    def measures(
        self, weights: Weights, around: Callable[[int], AbstractContextManager[Any]] = nullcontext
    ) -> Iterator[Measures]:
        """Each sample's in turn. The model runs inside `around`, given the sample's index."""
        self._store_reference()
        for index, sample in enumerate(self.samples):
            with torch.inference_mode():
                with around(index):
                    outputs = self._model.run(sample, weights)
                measured = self._task.measure(sample, outputs, self._expected(index))
            yield measured

    @torch.inference_mode()
    def _store_reference(self) -> None:
        for index, sample in enumerate(self.samples):
            if not self._file(index).exists():
                outputs = self._reference.run(sample)
                torch.save({n: whole(value) for n, value in outputs.items()}, self._file(index))
        release_constants(self._reference)

    def _expected(self, index: int) -> Outputs:
        return torch.load(self._file(index), self.device, weights_only=True, mmap=True)

    def _file(self, index: int) -> Path:
        return self._scratch / f"{index}.pt"
