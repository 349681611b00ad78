"""The state of a model between the steps of a chain, and how the cache stores it."""

import json
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from quantlab.fitting.chain.layers import Seen
from quantlab.fitting.statistics.matrices import decoded_weight
from quantlab.fitting.statistics.vectors import Vector
from quantlab.runtime.lazy_weights import LazyWeights
from quantlab.runtime.store import kept
from quantlab.runtime.tensors import to_tensor
from quantlab.weights.schemes import Codes, Scheme
from quantlab.weights.sites import Site


@dataclass(frozen=True)
class Record:
    """A step as `steps.csv` reports it. `loss` is None if there were no validation samples."""

    step: str
    loss: float | None
    kept: bool
    seconds: float
    cpu_seconds: float


@dataclass(frozen=True)
class ChainState:
    """`rows` and `columns` are the factors on a site's float matrix, and `vectors` the gains and
    biases that differ from the package's. `methods` names what made each site's `codes`."""

    codes: dict[Site, Codes] = field(default_factory=dict)
    rows: dict[Site, np.ndarray] = field(default_factory=dict)
    columns: dict[Site, np.ndarray] = field(default_factory=dict)
    vectors: dict[Vector, np.ndarray] = field(default_factory=dict)
    methods: dict[Site, str] = field(default_factory=dict)
    seen: dict[Site, Seen] = field(default_factory=dict)
    records: tuple[Record, ...] = ()

    @property
    def loss(self) -> float | None:
        return next((record.loss for record in reversed(self.records) if record.kept), None)

    def weights(self, device: torch.device) -> LazyWeights:
        """What the written package will compute with."""
        vectors = self.vector_weights(device)
        return vectors.of(self.codes, lambda site: decoded_weight(site, self.codes[site], device))

    def vector_weights(self, device: torch.device) -> LazyWeights:
        return LazyWeights().of(self.vectors, lambda v: to_tensor(self.vectors[v], device))

    def copy(self) -> "ChainState":
        """A copy with its own mappings. The arrays are shared, and are never changed."""
        return ChainState(**{name: copy(value) for name, value in vars(self).items()})


_ARRAYS = ("rows", "columns", "vectors")


def save_state(state: ChainState, out: Path) -> None:
    arrays: dict[str, Any] = {
        f"{kind} {key.name}": values
        for kind in _ARRAYS
        for key, values in vars(state)[kind].items()
    }
    for site, codes in state.codes.items():
        arrays |= {f"codes.{part} {site.name}": values for part, values in vars(codes).items()}
    notes = {
        kind: {s.name: v for s, v in vars(state)[kind].items()} for kind in ("methods", "seen")
    }
    text = json.dumps(notes | {"records": [vars(record) for record in state.records]})
    np.savez(out, notes=np.frombuffer(text.encode(), np.uint8), **arrays)


def load_state(path: Path, schemes: Mapping[Site, Scheme], vectors: Sequence[Vector]) -> ChainState:
    site_of, vector_of = ({item.name: item for item in items} for items in (schemes, vectors))
    found: dict[str, dict[Any, Any]] = {kind: {} for kind in (*_ARRAYS, "codes")}
    with np.load(path) as stored:
        notes = json.loads(stored["notes"].tobytes())
        for entry in (entry for entry in stored if entry != "notes"):
            kind, _, name = entry.partition(" ")
            if kind in _ARRAYS:
                found[kind][(vector_of if kind == "vectors" else site_of)[name]] = stored[entry]
            else:
                found["codes"].setdefault(site_of[name], {})[kind.partition(".")[2]] = kept(
                    stored[entry], True
                )
    found["codes"] = {s: schemes[s].codes_type(**arrays) for s, arrays in found["codes"].items()}
    for kind in ("methods", "seen"):
        found[kind] = {site_of[name]: value for name, value in notes[kind].items()}
    return ChainState(**found, records=tuple(Record(**record) for record in notes["records"]))
