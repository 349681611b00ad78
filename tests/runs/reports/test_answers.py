"""The verdict's plain words, the names on charts, and the order of the results."""

from xml.etree import ElementTree

import pytest
from report_folders import interval, language_tables, result, sections, speech_tables, write_run
from run_files import read_csv

from quantlab.runs.reports.blocks import places
from quantlab.runs.reports.charts import plot
from quantlab.runs.reports.layers import by_layer
from quantlab.runs.reports.page import Charts
from quantlab.runs.reports.reading import read_run
from quantlab.runs.reports.report import write_report
from quantlab.runs.reports.tables import write_results_csv

FLOAT = result("float", 16.0, 0.0)


def verdict(folder, **tables):
    return sections(write_report(write_run(folder, tables)))["verdict"]


def deep_tables():
    """40 blocks of two layers. Block 7's `down` loses 21 times what any other site does."""
    names = [
        f"model_layers_{block}_{layer}_weight" for block in range(40) for layer in ("q", "down")
    ]
    stored = {"scheme": "int4-b16", "bytes": 100, "bits_per_weight": 5.0}
    return language_tables() | {
        "layers": [{"name": name} | stored for name in names],
        "sensitivity": [
            {"name": name, "scheme": scheme, "bytes": size}
            | {"loss": (21 if "_7_down" in name else 1) * loss}
            for name in names
            for scheme, size, loss in [("int4-b32", 100, 0.001), ("lut2", 50, 9.0)]
        ],
    }


def test_the_report_opens_with_four_answers(tmp_path):
    text = verdict(tmp_path, **deep_tables())
    assert text.startswith(
        "Verdict How much smaller The weights are 4.0 times smaller than the float model's: "
        "20.0 MB, against 80.0 MB. How much worse Perplexity is 5.00% worse than the float "
        "model's: 21.00, against 20.00. Nothing is past"
    )
    assert "loss in model_layers_7 (22%), model_layers_0 (2%) and" in text
    assert "By kind of layer, they are in down (60%) and q (40%). What to try next" in text
    assert "Score on more than 4 samples" in text
    assert "quantize.method: best" in text


@pytest.mark.parametrize(
    ("rows", "said", "unsaid"),
    [
        (
            [result("quantized", 3.0, 0.5, method="rtn", samples=99)],
            ["poor: Perplexity is 50% worse", "method: gptq", "{bits_per_weight: 3.00}"],
            ["Score on more", "fewer bits"],
        ),
        (
            [result("quantized", 12.0, 0.001, **interval("perplexity_ratio", 0.999, 0.99, 1.01))],
            ["25.0% smaller", "0.10% better", "That may be chance", "try fewer bits"],
            ["method: best"],
        ),
        (
            [result("quantized", 4.0, 0.1), result("int8", 8.0, 0.01), result("lut4", 4.0, 0.05)],
            ["settings of the variant lut4: it is no larger, and its KL is 0.0500 against 0.100"],
            ["variant int8"],
        ),
        (
            [result("quantized", 4.0, 0.1), result("lut4", 4.0, 0.095)],
            [],
            ["settings of the variant"],
        ),
        (
            [{"variant": "quantized", "weight_bytes": 9 * 10**7}],
            ["no smaller", "Not known", "Measure the loss"],
            ["rules of thumb", "fewer bits"],
        ),
        ([result("quantized", 4.0, 0.5, rebuilt=True)], ["stand-ins", "real model"], ["poor"]),
        (
            [
                result("quantized", 4.0, 0.1, samples=20)
                | interval("perplexity_ratio", 1.2, 0.99, 1.4)
            ],
            ["too few to rule out a poor result", "Score on more than 20 samples"],
            ["Nothing is past", "fewer bits"],
        ),
        (
            [result("quantized", 8.0, 0.01) | interval("perplexity_ratio", 1.0, 0.99, 1.01)],
            ["is the same as the float model's: 20.20. That may be chance."],
            ["% better", "% worse"],
        ),
        (
            [
                result("quantized", 8.0, 0.02, set="a") | interval("perplexity_ratio", 1, 0.9, 1.1),
                result("quantized", 8.0, 0.01, set="b"),
            ],
            ["a shows the loss most"],
            ["fewer bits"],
        ),
        (
            [result("quantized", 8.0, 0.1, activations="9 of 9"), result("int8", 8.0, 0.01)],
            [],
            ["settings of the variant"],
        ),
    ],
    ids=[
        *("poor", "no loss", "beaten", "not beaten", "unscored", "rebuilt"),
        *("in doubt", "no change", "a loss on another set", "float activations"),
    ],
)
def test_the_answers_follow_the_figures(tmp_path, rows, said, unsaid):
    text = verdict(tmp_path, results=[FLOAT, *rows])
    assert [words for words in said if words not in text] == []
    assert [words for words in unsaid if words in text] == []


def test_each_kind_of_score_has_its_own_direction(tmp_path):
    assert "WER is 0.25 points worse than the float model's: 8.25%, against 8.00%." in verdict(
        tmp_path, **speech_tables()
    )
    for scores, words in [
        ({"accuracy": 0.5, "accuracy_change": -0.25}, "Accuracy is 25.00 points worse"),
        ({"spearman": 0.5, "spearman_change": 0.25}, "Spearman is 0.2500 better"),
        ({"sqnr_db": 31.0}, "SQNR against the float model is 31.0 dB"),
        ({"score.f": 2.0, "score_change.f": -1.0}, "f is 1 lower"),
        ({"score.f": 2.0, "score_change.f": -1.0, "score_better.f": "higher"}, "f is 1 worse"),
    ]:
        assert words in verdict(tmp_path, results=[{"variant": "quantized"} | scores])


def test_the_worst_set_is_named_and_without_a_search_the_noisiest_weights(tmp_path):
    sets = {"wiki": 0.01, "code": 0.3, "chat": 0.02}
    rows = [result("quantized", 4.0, kl, set=name) for name, kl in sets.items()]
    text = verdict(tmp_path, results=rows, layers=language_tables()["layers"])
    assert "Of the 3 sets, code shows the loss most. Perplexity is 30.00% worse" in text
    assert "the result on code is poor" in text
    assert "by their SQNR, are up (20.0 dB) and embed (40.0 dB)" in text


def test_charts_name_the_blocks_where_they_begin(tmp_path):
    blocks = by_layer(read_run(write_run(tmp_path, deep_tables())))
    chart = next(block for block in blocks if isinstance(block, Charts)).charts[0]
    drawn = ElementTree.fromstring(plot(chart))
    bars = {bar.findtext("title").partition(":")[0]: bar for bar in drawn.iter("rect")}
    ticks = {tick.findtext("text/title"): tick.get("x") for tick in drawn.iterfind("svg")}
    assert list(ticks) == [f"model_layers_{block}" for block in range(0, 40, 3)]
    for block, x in ticks.items():
        left, width = (float(bars[f"{block}_q_weight"].get(key)[:-1]) for key in ("x", "width"))
        assert float(x[:-1]) == pytest.approx(left + width / 2, abs=0.02)
    assert not any(text.text.isdecimal() for text in drawn.iterfind("text[@y='100%']"))


def test_blocks_are_read_from_names():
    expected = {
        "encoder/layers_0_fc1_weight": ("encoder/layers_0", "fc1"),
        "encoder/layers_0_fc2_weight_to_fp16": ("encoder/layers_0", "fc2"),
        "decoder/layers_0_fc1_weight": ("decoder/layers_0_fc1",) * 2,
        "h.10.mlp.weight": ("h.10", "mlp"),
        "h.10.experts.3.weight": ("h.10", "experts.3"),
        "linear_3_weight_0": ("linear_3",) * 2,
        "weight": ("weight",) * 2,
    }
    found = places([{"name": name} for name in expected])
    assert [(place.block, place.layer) for place in found] == list(expected.values())


def test_what_people_read_comes_first_and_no_column_is_lost(tmp_path):
    more = {"recipe": "{}", "warnings": "", "megabytes": 20.0, "set": "a", "harness.t.acc": 0.5}
    rows = [{"run": "x", "seed": 1} | result("quantized", 4.0, 0.1, **more), {"variant": "failed"}]
    write_results_csv(tmp_path / "results.csv", [rows[0], rows[1] | {"error": "no"}])
    columns = list(read_csv(tmp_path / "results.csv")[0])
    assert " ".join(columns[:16]) == (
        "run seed variant set error megabytes bits_per_weight perplexity perplexity_ratio kl "
        "harness.t.acc schemes method data samples warnings"
    )
    assert (columns[-1], set(columns)) == ("recipe", {*rows[0], "error"})


def test_a_comparison_of_old_runs_has_megabytes_and_names_the_smallest(cli, tmp_path):
    for name, (bits, kl) in {"a": (4.0, 0.1), "b": (3.0, 0.3), "c": (5.0, 0.2)}.items():
        write_run(tmp_path / name, {"results": [result("quantized", bits, kl)]})
    assert cli("report", tmp_path, "--out", tmp_path / "all.html")[0] == 0
    assert [row["megabytes"] for row in read_csv(tmp_path / "all.csv")] == ["20", "15", "25"]
    assert (
        "The smallest is b (15.0 MB, KL 0.300). The best by KL is a (20.0 MB, KL 0.100)."
        in sections(tmp_path / "all.html")["summary"]
    )
