"""Samples and data sets, and taking an evenly spaced subset."""

import hashlib
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from quantlab.support import progress
from quantlab.support.cache import fingerprint
from quantlab.support.errors import warn

_FEW = 200
"""Up to this many samples are hashed with no progress bar."""


@dataclass(frozen=True)
class Padding:
    """Only the first `real` of a sample's `length` positions hold data."""

    real: int
    length: int


@dataclass(frozen=True)
class Sample:
    """One call's inputs, read when needed. `digest` is a hash of the data that they come from.

    For a package with several functions, `parts` holds a sample for each one that is called.
    """

    name: str
    digest: str
    load: Callable[[], Mapping[str, np.ndarray]]
    padding: Padding | None = None
    parts: Mapping[str, "Sample"] = field(default_factory=dict, hash=False)

    @property
    def content(self) -> str:
        """A hash that also covers a label, if `digest` leaves one out."""
        return self.digest


class LazySamples(Sequence[Sample]):
    """Too many samples to hold. Each is made when it is asked for."""

    @abstractmethod
    def make(self, index: int) -> Sample: ...

    @abstractmethod
    def without(self, others: Sequence[Sample]) -> Sequence[Sample]:
        """Leave out all that have the digest of one of `others`, without making every sample."""

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        return list(map(self.make, chosen)) if isinstance(chosen, range) else self.make(chosen)


@dataclass(frozen=True)
class Dataset:
    """`name` and a table's `column` tell a reader where the samples came from, with no path.

    `identify` hashes one sample as a task uses it: the tensors that the model is fed, and all that
    its outputs are judged by. It runs only on the samples that are taken.
    """

    name: str
    samples: Sequence[Sample]
    column: str | None = None
    identify: Callable[[Sample], str] | None = None

    @cached_property
    def digest(self) -> str:
        """The key of all work that is done on these samples."""
        if self.identify is None:
            return self.content_digest
        is_few = len(self.samples) <= _FEW
        samples = self.samples if is_few else progress.track(self.samples, f"Hashing {self.name}")
        return fingerprint([self.identify(sample) for sample in samples])

    @property
    def content_digest(self) -> str:
        """Of the data and its labels. Results show this one, so that models can be compared."""
        return fingerprint([sample.content for sample in self.samples])

    @property
    def released_digest(self) -> str:
        """What the first release stored in runs and studies. It misses how the data is used."""
        return fingerprint([sample.digest for sample in self.samples])

    def take(self, count: int | None) -> "Dataset":
        """`count` evenly spaced samples; all of them for None."""
        total = len(self.samples)
        if count is not None and count > total:
            warn(f"{count} samples of {self.name} were asked for, but there are only {total}.")
        if count is None:
            return self
        chosen = np.rint(np.linspace(0, total - 1, min(count, total))).astype(int)
        return replace(self, samples=[self.samples[index] for index in chosen])

    def without(self, other: "Dataset") -> "Dataset":
        if isinstance(self.samples, LazySamples):
            return replace(self, samples=self.samples.without(other.samples))
        used = {sample.digest for sample in other.samples}
        return replace(self, samples=[s for s in self.samples if s.digest not in used])


def array_digest(arrays: Mapping[str, np.ndarray]) -> str:
    return fingerprint(
        {
            name: (array.dtype.name, array.shape, hashlib.sha256(array.tobytes()).hexdigest())
            for name, array in arrays.items()
        }
    )
