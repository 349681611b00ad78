"""SmolLM2-1.7B-Instruct at 4.90 bits: quantlab's search against Apple's recipe.

    python benchmarks/apple.py OURS.mlpackage APPLE.mlpackage OUT.csv

The packages come from the recipes `smollm2-1.7b` and `smollm2-1.7b-apple`. Each row of ours also
has its loss as a share of Apple's, with a paired interval.
"""

import argparse
from pathlib import Path

import numpy as np
from measuring import wikitext

from quantlab.models.convert import open_model
from quantlab.runs.reports.tables import size_columns, write_csv
from quantlab.runtime import store
from quantlab.runtime.model import Model
from quantlab.tasks import TASKS
from quantlab.tasks.data.source import DataSource
from quantlab.tasks.intervals import with_interval
from quantlab.tasks.score import score
from quantlab.weights.sites.parts import survey_parts

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def shares(ours: list[dict], apple: list[dict]) -> dict:
    """Of Apple's KL, and of what Apple's recipe adds to the perplexity."""
    kl, added = (
        np.array([[own(m) for m in measures] for measures in (ours, apple)]).T.tolist()
        for own in (lambda m: m["kl"], lambda m: m["nll"] - m["float_nll"])
    )
    return with_interval("kl_share", kl, lambda mean: mean[..., 0] / mean[..., 1]) | with_interval(
        "added_perplexity_share",
        added,
        lambda mean: np.expm1(mean[..., 0]) / np.expm1(mean[..., 1]),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("ours", "apple", "out"):
        parser.add_argument(name)
    parser.add_argument("--wikitext", type=int, default=16, help="windows of WikiText-2")
    parser.add_argument("--others", type=int, default=4, help="windows of each other text")
    parser.add_argument("--store", type=float, default=4, metavar="GB")
    given = parser.parse_args()
    models = {name: Model(open_model(getattr(given, name))) for name in ("ours", "apple")}
    task = TASKS["causal-lm"](models["ours"], MODEL, None)
    models["float"] = Model(open_model(MODEL, length=task.input_length(models["ours"])))
    runners = {name: task.runner(model) for name, model in models.items()}
    weights = survey_parts(models["float"].package).weight_count
    others = sorted((wikitext("test").parents[1] / "texts").glob("*.txt"))
    rows = []
    for text, count in [("wikitext2-test", given.wikitext), *((p, given.others) for p in others)]:
        data = task.read(DataSource(str(text)), "evaluation").take(count)
        kept: dict[str, list] = {name: [] for name in runners}
        with store.bounded(given.store * 1e9):
            scores = score(
                task, runners, runners["float"], data, lambda n, _, m, to=kept: to[n].append(m)
            )
        scores["ours"] |= shares(kept["ours"], kept["apple"])
        for name, metrics in scores.items():
            sizes = size_columns(models[name].package, weights)
            rows.append({"text": Path(text).stem, "weights": name} | sizes | metrics)
            print(rows[-1]["text"], name, f"{metrics['perplexity']:.3f}", f"KL {metrics['kl']:.4f}")
        write_csv(Path(given.out), rows)


if __name__ == "__main__":
    main()
