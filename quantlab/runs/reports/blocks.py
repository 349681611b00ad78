"""Group sites into the blocks and kinds of layer that their names show, for people to read."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from quantlab.runs.reports.metrics import Cells, number, plain
from quantlab.runs.reports.reading import Run

_STORAGE = re.compile(r"(?<=.)([_.]weight(_0)?)?(_(to|cast)_fp16|_quantized|_palettized)*$")
_NUMBERED = re.compile(r"(.*?[^\W\d_][_.]\d+)[_.](\D.*)")


@dataclass(frozen=True)
class Place:
    """`model_layers_3_mlp_up_proj_weight` is the `layer` `mlp_up_proj` in the `block`
    `model_layers_3`. A site that shares no block is its own block, and its own layer."""

    name: str
    block: str
    layer: str


def places(layers: Sequence[Cells]) -> list[Place]:
    names = [_STORAGE.sub("", row["name"], count=1) for row in layers]
    matches = [_NUMBERED.fullmatch(name) for name in names]
    sizes = Counter(match[1] for match in matches if match)
    return [
        Place(name, *(match.groups() if match and sizes[match[1]] > 1 else (name, name)))
        for name, match in zip(names, matches, strict=True)
    ]


def has_blocks(layers: Sequence[Cells]) -> bool:
    return any(place.block != place.layer for place in places(layers))


def stored_losses(run: Run) -> list[float | None]:
    """For each row of `layers.csv`, the loss that the search expected of it as it is stored.

    A scheme that does not divide a weight is stored under another name, and is known by its bytes.
    """
    by_name: dict[tuple[str, str], float | None] = {}
    by_size: dict[tuple[str, float], list[float | None]] = {}
    for row in run.sensitivity:
        by_name[row["name"], plain(row.get("scheme"))] = number(row, "loss")
        if size := number(row, "bytes"):
            by_size.setdefault((row["name"], size), []).append(number(row, "loss"))

    def loss(row: Cells) -> float | None:
        alike = by_size.get((row["name"], number(row, "bytes") or 0), [])
        only = alike[0] if len(set(alike)) == 1 else None
        return by_name.get((row["name"], plain(row.get("scheme"))), only)

    return list(map(loss, run.layers))


def loss_shares(run: Run, by: str) -> list[tuple[str, float]]:
    """Each `block` or `layer` with its share of the expected loss, the largest first."""
    losses = [max(loss or 0, 0) for loss in stored_losses(run)]
    totals: dict[str, float] = {}
    whole = sum(losses)
    for place, loss in zip(places(run.layers), losses, strict=True):
        if loss:
            totals[getattr(place, by)] = totals.get(getattr(place, by), 0) + loss / whole
    return sorted(totals.items(), key=lambda pair: -pair[1])


def noisiest(layers: Sequence[Cells]) -> list[tuple[str, float]]:
    """Each quantized site with its weight SQNR, the lowest first."""
    found = [(row["name"], number(row, "weight_sqnr_db")) for row in layers]
    return sorted(((name, db) for name, db in found if db is not None), key=lambda pair: pair[1])
