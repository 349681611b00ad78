"""Draw KL against bits per weight: the packages of some runs as a line, and peers as points."""

import argparse
from pathlib import Path

from quantlab.runs.reports.charts import Chart, Series, standalone
from quantlab.runs.reports.metrics import differences, number
from quantlab.runs.reports.quality import BITS, point
from quantlab.runs.reports.reading import read_results, read_rows
from quantlab.support.errors import InputError
from quantlab.support.files import staged

ROOT = Path(__file__).resolve().parents[1]


def packages(paths: list[Path]) -> list[dict]:
    rows = []
    for path in paths:
        found = [row for row in read_results(path) if row["variant"] == "quantized"]
        if not found or any(number(row, "kl") is None for row in found):
            raise InputError(f"{path} has no `quantized` row with a `kl`; give a scored run.")
        for row in found:
            rows.append(row)
            if differing := differences(row, rows[0]):
                raise InputError(f"{path} differs from {paths[0]} in {', '.join(differing)}.")
    return sorted(rows, key=lambda row: row["bits_per_weight"])


def chart(ours: list[dict], peers: list[dict]) -> Chart:
    models = sorted({row["model"] for row in (*ours, *peers)})
    if len(models) > 1:
        raise InputError(f"the rows are of several models ({', '.join(models)}); give one's.")
    line = [point(row, "kl", row["schemes"]) for row in ours]
    series = [Series("quantlab, with 95% intervals", line, "curve")]
    for style, peer in enumerate(dict.fromkeys(row["peer"] for row in peers), 1):
        own = [row for row in peers if row["peer"] == peer]
        points = [point(row, "kl", peer, row["weights"]) for row in own]
        series.append(Series(f"{peer} ({own[0]['source']})", points, style=style))
    title = f"{models[0].rpartition('/')[2]}: KL from float, nats per token (lower is better)"
    first = ours[0]
    note = (
        f"{first['samples']} windows of {first['context']} tokens of {first['data']}. "
        "Only quantlab's bits include norms and masks, about 0.05."
    )
    return Chart(BITS, title, series, log=True, height=300, note=note)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="results.csv files")
    parser.add_argument("--peers", type=Path, default=ROOT / "results" / "peers.csv")
    parser.add_argument("--out", type=Path, default=ROOT / "docs" / "quality.svg")
    arguments = parser.parse_args()
    try:
        drawn = chart(packages(arguments.results), read_rows(arguments.peers, "peer"))
    except InputError as error:
        parser.error(str(error))
    with staged(arguments.out) as draft:
        draft.write_text(standalone(drawn), encoding="utf-8")
    print(f"Wrote {arguments.out}")


if __name__ == "__main__":
    main()
