"""Draw KL against bits per weight: the packages of some runs as a line, and peers as points."""

import argparse
from importlib.resources import files
from pathlib import Path

from jinja2 import Template

from quantlab.runs.reports.charts import Chart, Series, plot, swatch
from quantlab.runs.reports.metrics import differences, number
from quantlab.runs.reports.quality import BITS, point
from quantlab.runs.reports.reading import read_results, read_rows
from quantlab.support.errors import InputError
from quantlab.support.files import staged

ROOT = Path(__file__).resolve().parents[1]

# The title, legend and note that a report puts around a chart, in an SVG file of their own.
FILE = """\
{% set top = chart.height + 112 %}
{% set bottom = top + 20 * chart.series | length %}
<svg xmlns="http://www.w3.org/2000/svg" class="plot"
 width="720" height="{{ bottom + 34 }}" viewBox="0 0 720 {{ bottom + 34 }}">
<title>{{ chart.y }}</title>
<style>{{ styles | safe }}</style>
<rect width="100%" height="100%" rx="8" style="fill: var(--paper)"/>
<text x="20" y="28" class="label" style="font-size: 14px; font-weight: 600">{{ chart.y }}</text>
<svg x="64" y="48" width="632">{{ plot(chart) }}</svg>
{% for series in chart.series %}
<g transform="translate(64 {{ top + 20 * loop.index0 }})">
{{ swatch(series) }}<text x="26" y="11" class="label">{{ series.name }}</text></g>
{% endfor %}
<text x="64" y="{{ bottom + 16 }}">{{ chart.note }}</text>
</svg>
"""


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
        raise InputError(f"the rows mix models ({', '.join(models)}); give only one.")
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
    styles = files("quantlab.runs.reports").joinpath("chart.css").read_text("utf-8")
    template = Template(FILE, autoescape=True, trim_blocks=True, keep_trailing_newline=True)
    with staged(arguments.out) as draft:
        text = template.render(chart=drawn, styles=styles, plot=plot, swatch=swatch)
        draft.write_text(text, encoding="utf-8")
    print(f"Wrote {arguments.out}")


if __name__ == "__main__":
    main()
