"""A run says when its result is poor, and when a row does not suit its target."""

import pytest
from run_files import read_csv

import quantlab
from quantlab.runs.advice import warn_if_poor
from quantlab.runs.recipe.schema import Recipe
from quantlab.support.errors import recorded_warnings

pytestmark = pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")


def advice(row, **keys):
    with recorded_warnings() as said:
        warn_if_poor(row, Recipe(model="m", **keys))
    return " ".join(said)


def paired(column, value, low, high):
    return {column: value, f"{column}_low": low, f"{column}_high": high}


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"top1": 0.79, "kl": 0.05}, "Top-1 agreement against the float model is 79.0%"),
        ({"kl": 0.6, "perplexity": 40}, "KL against the float model is 0.600 nats"),
        (paired("perplexity_ratio", 1.5, 1.4, 1.6), "Perplexity is 50% worse"),
        (paired("wer_change", 7.5, 3, 12), "WER is 7.5 points worse"),
        (paired("accuracy_change", -0.1, -0.15, -0.05), "Accuracy is 10 points worse"),
        (paired("spearman_change", -0.05, -0.07, -0.03), "Spearman is 0.05 worse"),
        ({"cosine": 0.9}, "Cosine"),
        ({"sqnr_db": 6.0}, "6.0 dB"),
    ],
)
def test_a_poor_figure_is_quoted(row, words):
    assert words in advice(row)


@pytest.mark.parametrize(
    "row",
    [
        {"top1": 0.98, "kl": 0.01, "cosine": 0.999},
        {"top1": 0.85, "kl": 0.06, "perplexity": 20} | paired("perplexity_ratio", 1.06, 1.04, 1.08),
        paired("wer_change", 5, -1, 11),
        paired("accuracy_change", 0.1, 0.05, 0.15),
        {"sqnr_db": float("inf")},
    ],
)
def test_a_fair_or_doubtful_figure_draws_no_remark(row):
    assert advice(row) == ""


def test_what_to_try_is_what_the_recipe_has_not_tried():
    assert "`quantize.method: gptq` with `calibration`" in advice({"kl": 1})
    search = {"budget": {"bits_per_weight": 3}}
    text = advice({"kl": 1}, calibration={"data": "d"}, quantize={"method": "best"}, search=search)
    assert ("a larger size" in text, "quantize.method" in text) == (True, False)


@pytest.mark.parametrize(("scheme", "is_poor"), [("lut2", True), ("int8", False)])
def test_a_run_says_so_on_screen_and_in_its_files(scheme, is_poor, small_recipe, cli, tmp_path):
    recipe = small_recipe(evaluate=True, quantize={"scheme": scheme})
    _, _, errors = cli("run", recipe, "--out", tmp_path / "out")
    files = [(tmp_path / "out" / name).read_text() for name in ("results.csv", "report.html")]
    assert ["the result is poor" in text for text in (errors, *files)] == [is_poor] * 3


@pytest.mark.parametrize("compute", ["ane", "gpu"])
def test_a_baseline_that_leaves_the_neural_engine_is_marked(compute, small_recipe, tmp_path):
    baselines = ["int4-b32", "lut4-g4", "lut4-g16"]
    recipe = small_recipe(target={"compute": compute}, baselines=baselines)
    result = quantlab.run(recipe, tmp_path / "out")
    rows = read_csv(result.folder / "results.csv")
    expected = baselines[:2] if compute == "ane" else []
    assert [row["variant"] for row in rows if "Neural Engine" in row["unsuited"]] == expected
    assert [name for name in baselines if f"baseline {name} " in str(result.warnings)] == expected
    assert (result.folder / "report.html").read_text().count('class="flagged"') == len(expected)
