"""Samples and data sets, and taking an evenly spaced subset."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from quantlab.support.cache import fingerprint
from quantlab.support.errors import warn


@dataclass(frozen=True)
class Padding:
    """Only the first `real` of a sample's `length` positions hold data."""

    real: int
    length: int


@dataclass(frozen=True)
class Sample:
    """One call's inputs, read when needed. `digest` is a hash of their content.

    For a package with several functions, `parts` holds a sample for each one that is called.
    """

    name: str
    digest: str
    load: Callable[[], Mapping[str, np.ndarray]]
    padding: Padding | None = None
    parts: Mapping[str, "Sample"] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class Dataset:
    """`name` and a table's `column` tell a reader where the samples came from, with no path."""

    name: str
    samples: Sequence[Sample]
    column: str | None = None

    @property
    def digest(self) -> str:
        return fingerprint([sample.digest for sample in self.samples])

    def take(self, count: int | None) -> "Dataset":
        """`count` evenly spaced samples; all of them for None."""
        total = len(self.samples)
        if count is not None and count > total:
            warn(f"{count} samples of {self.name} were asked for, but there are only {total}.")
        if count is None or count >= total:
            return self
        chosen = np.rint(np.linspace(0, total - 1, count)).astype(int)
        return replace(self, samples=[self.samples[index] for index in chosen])

    def without(self, other: "Dataset") -> "Dataset":
        used = {sample.digest for sample in other.samples}
        return replace(self, samples=[s for s in self.samples if s.digest not in used])
