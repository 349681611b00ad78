"""Build the rows of a run's CSV files, and write them."""

import csv
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from quantlab.fitting.chain.steps import ROUNDING
from quantlab.mil.package import Package
from quantlab.runs.reports.metrics import reading_order
from quantlab.support.files import staged
from quantlab.tasks.data.samples import Sample
from quantlab.weights.plan import Plan, changes, note, site_bytes
from quantlab.weights.schemes import Codes, Scheme
from quantlab.weights.sites import Site
from quantlab.weights.sites.parts import part_name
from quantlab.weights.sites.stored import weight_bytes

if TYPE_CHECKING:
    from quantlab.fitting.chain.state import Record

FORMAT_VERSION = 1

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
"""A spreadsheet runs a cell that starts with one of these, unless an apostrophe comes first."""

Row = dict[str, Any]


def size_columns(package: Package, count: int) -> Row:
    """`count` is the number of weights, from a survey."""
    stored = sum(map(weight_bytes, package.parts.values()))
    bits = 8 * stored / count if count else None
    return {"megabytes": stored / 1e6, "bits_per_weight": bits, "weight_bytes": stored}


def version_columns() -> Row:
    libraries = ("quantlab", "torch", "coremltools", "transformers", "optuna")
    versions = {f"{name}_version": version(name) for name in libraries}
    return versions | {"format_version": FORMAT_VERSION}


def scheme_counts(names: Sequence[str]) -> str:
    """`int8` if all are alike, else `int4 x30, int8 x2`."""
    counts = Counter(names)
    if len(counts) == 1:
        return names[0]
    return ", ".join(f"{name} x{count}" for name, count in counts.most_common())


def layer_rows(
    sites: Sequence[Site],
    plan: Plan,
    codes: Callable[[Site, Scheme], Codes],
    method_of: Callable[[Site, Scheme], str],
    asked_method: str,
    matrix: Callable[[Site], np.ndarray],
) -> list[Row]:
    changed, rows = changes(plan), []
    for site in sites:
        scheme = changed.get(site)
        method = method_of(site, scheme) if scheme else ""
        size = site_bytes(site, scheme) if scheme else site.stored_bytes
        notes = [note(site, plan)]
        if scheme and scheme.has_codes and method == ROUNDING.name != asked_method:
            notes.append("rounded: calibration records no inputs for it, or its step was undone")
        rows.append(
            {
                "name": site.name,
                **({"part": part_name(site)} if part_name(site) else {}),
                "role": "+".join(site.roles),
                "shape": "x".join(map(str, site.layout.shape)),
                "scheme": scheme.name if scheme else site.scheme,
                "method": method,
                "bytes": size,
                "bits_per_weight": 8 * size / site.layout.size,
                "weight_sqnr_db": sqnr_db(matrix(site), codes(site, scheme)) if scheme else None,
                "note": "; ".join(filter(None, notes)),
            }
        )
    return rows


def sqnr_db(matrix: np.ndarray, encoded: Codes) -> float:
    signal, noise = 0.0, 0.0
    step = max(1, 2**18 // matrix.shape[1])
    for rows in (slice(start, start + step) for start in range(0, len(matrix), step)):
        weight = matrix[rows].astype(np.float64)
        signal += np.square(weight).sum()
        noise += np.square(encoded.decode(rows) - weight).sum()
    return float(10 * np.log10(signal / noise)) if signal and noise else float("inf")


def paired_columns(objective: str, losses: Sequence[float], winners: Sequence[float]) -> Row:
    """How far a variant's loss lies above the winner's, on the same samples."""
    from quantlab.tasks.intervals import with_interval

    return with_interval(f"{objective}_over_winner", np.subtract(losses, winners).tolist())


def step_rows(steps: Mapping[str, Sequence["Record"]], objective: str) -> list[Row]:
    return [
        {"variant": variant}
        | {objective if key == "loss" else key: value for key, value in vars(record).items()}
        for variant, records in steps.items()
        for record in records
    ]


def naming_columns(variant: str, set_name: str) -> Row:
    return {"variant": variant} | ({"set": set_name} if set_name else {})


def row_name(row: Mapping[str, Any]) -> str:
    return "/".join(filter(None, (row["variant"], row.get("set"))))


def sample_row(
    variant: str, sample: Sample, measures: Mapping[str, Any], set_name: str = ""
) -> Row:
    cells = {key: value for key, value in measures.items() if np.isscalar(value)}
    return naming_columns(variant, set_name) | {"sample": sample.name} | cells


def write_results_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    write_csv(path, rows, reading_order(rows))


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]], order: Sequence[str] = ()) -> None:
    """The columns are those of `order`, and then the others as they appear."""
    columns = dict.fromkeys([*order, *(column for row in rows for column in row)])
    with staged(path) as draft, draft.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(columns), lineterminator="\n")
        writer.writerow({column: _cell(column) for column in columns})
        for row in rows:
            writer.writerow({column: _cell(value) for column, value in row.items()})


def _cell(value: Any) -> Any:
    if isinstance(value, str) and value.startswith(_FORMULA_STARTS):
        return f"'{value}"
    return f"{value:.9g}" if isinstance(value, float | np.floating) else value
