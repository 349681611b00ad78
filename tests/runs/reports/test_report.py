import math
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from report_folders import (
    PROTOCOL,
    interval,
    language_tables,
    result,
    sections,
    speech_tables,
    write_run,
)

from quantlab import InputError
from quantlab.runs.reports.charts import Chart, Point, Series, plot
from quantlab.runs.reports.report import write_report

ROOT = Path(__file__).resolve().parents[3]


def report(folder, tables):
    return sections(write_report(write_run(folder, tables)))


def test_the_verdict_comes_first(tmp_path):
    page = report(tmp_path, language_tables(warnings="data overlap | few rows"))
    assert next(iter(page)) == "verdict"
    for fact in [
        "20.0 MB 25.0% of float's 80.0 MB",
        "Perplexity change +5.00% 95%: +2.50 to +10.00 From 20.00 to 21.00",
        "KL, nats 0.0500 95%: 0.0450 to 0.0550",
        "2 warnings data overlap few rows",
        "measurably worse",
        "improved on the uniform plan: the winner's KL is 70.0% lower, by 0.140",
        "at 4.00 bits per weight against 4.50",
        "not a measurement on Apple hardware",
    ]:
        assert fact in page["verdict"]
    assert "3 of 4 windows (75.0%) got worse" in page["worst-samples"]
    assert f"Float's perplexity embed 0.120 {math.exp(3.5):.2f}" in page["worst-samples"]
    assert "Loss as stored embed int4 0.300 int8 0.00150 up" in page["layers"]
    assert "mlp 2 12.0 kB 100.0% 6.00" in page["layers"]
    assert "3 complete, 1 pruned" in page["search"]
    assert "distill 0.0700 undone" in page["fitting"]
    assert "3 (written)" in page["size-and-quality"]
    assert "data_hash 123e45" in page["provenance"]


@pytest.mark.parametrize(
    ("excess", "sentence"),
    [
        ((0.0, 0.0, 0.0), "added nothing over the allocation"),
        ((0.01, -0.01, 0.02), "added nothing measurable over the allocation"),
        ((-0.01, -0.02, 0.01), "added nothing measurable over the allocation"),
        ((0.02, 0.01, 0.03), "improved on the allocation: the winner's KL is 25.0% lower"),
        ((-0.02, -0.03, -0.01), "worse than the allocation: the winner's KL is 50.0% higher"),
    ],
)
def test_the_verdict_says_what_the_search_added(tmp_path, excess, sentence):
    assert sentence in report(tmp_path, language_tables(over_allocation=excess))["verdict"]


def test_a_run_with_no_scores_gives_sizes_and_the_gain_in_its_trials(tmp_path):
    rows = [{"variant": "quantized", "weight_bytes": 2500, "bits_per_weight": None}]
    trials = [trial for trial in language_tables()["trials"] if trial["kl"] != 0]
    verdict = report(tmp_path, {"results": rows, "trials": trials})["verdict"]
    assert "2.50 kB Quality was not measured" in verdict
    assert "0.0700 against 0.0800 for the allocation" in verdict


def test_speech_shows_the_utterance_that_collapsed(tmp_path):
    page = report(tmp_path, speech_tables())
    assert "+0.25 points 95%: -0.50 to +1.00" in page["verdict"]
    assert "not measurably different" in page["verdict"]
    assert "1 of 2 utterances (50.0%) got worse" in page["worst-samples"]
    assert "Reference the cat Float the cat Quantized the the the cat" in page["worst-samples"]
    assert "a.flac" not in page["worst-samples"]
    assert (tmp_path / "report.html").read_text(encoding="utf-8").count("<mark>the</mark>") == 2


@pytest.mark.parametrize(
    ("scores", "fine", "bad", "card", "worst"),
    [
        (
            {"spearman": 0.8} | interval("spearman_change", 0.002, 0.001, 0.003),
            {"cosine": 0.999, "text": "calm"},
            {"cosine": 0.9, "text": "odd"},
            "Spearman is measurably better",
            "bad odd 0.100",
        ),
        (
            {"accuracy": 0.5} | interval("accuracy_change", -0.5, -1.0, -0.25),
            {"kl": 0.01, "correct": 1.0, "float_correct": 1.0},
            {"kl": 2.0, "correct": 0.0, "float_correct": 1.0},
            "-50.00 points 95%: -100.00 to -25.00",
            "1 of 2 images (50.0%) got worse",
        ),
        (
            interval("sqnr_db", 31.0, 30.0, 33.0),
            {"signal.y": 4.0, "noise.y": 0.0, "signal.z": 1.0, "noise.z": 0.01},
            {"signal.y": 4.0, "noise.y": 1.0},
            "SQNR, dB 31.0 95%: 30.0 to 33.0",
            "bad 0.250 fine 0.0100",
        ),
    ],
    ids=["embedding", "image", "tensors"],
)
def test_each_task_has_its_own_measures(tmp_path, scores, fine, bad, card, worst):
    ours = {"variant": "quantized"}
    tables = {
        "results": [ours | {"bits_per_weight": 4.0} | scores | PROTOCOL],
        "samples": [ours | {"sample": "fine"} | fine, ours | {"sample": "bad"} | bad],
    }
    page = report(tmp_path, tables)
    assert card in page["verdict"]
    assert worst in page["worst-samples"]


def test_core_ml_measurements_are_shown(tmp_path):
    measured = {"coreml_cpu_sqnr_db": 61.5, "coreml_cpu_ms": 3.25, "coreml_ane_error": "no plan"}
    page = report(tmp_path, {"results": [result("quantized", 4.0, 0.1, **measured)]})
    assert "cpu 61.5 3.25 ane no plan" in page["core-ml"]


@pytest.mark.parametrize("absent", language_tables())
def test_any_file_may_be_absent(tmp_path, absent):
    tables = {name: rows for name, rows in language_tables().items() if name != absent}
    assert ("has not finished" in report(tmp_path, tables)["verdict"]) == (absent == "results")


@pytest.mark.slow
@settings(max_examples=30)
@given(data=st.data())
def test_a_spoilt_cell_gives_a_report_or_a_message(tmp_path_factory, data):
    tables = data.draw(st.sampled_from([language_tables, speech_tables]))()
    odd = st.sampled_from([None, 0, -1, 1e-320, 1.7e308, -1.7e308, math.inf, math.nan, True, "x"])
    for _ in range(6):
        row = data.draw(st.sampled_from([row for rows in tables.values() for row in rows]))
        row[data.draw(st.sampled_from(list(row)))] = data.draw(odd)
    folder = write_run(tmp_path_factory.mktemp("spoilt"), tables)
    try:
        outcome = write_report(folder).read_text(encoding="utf-8")
    except InputError as error:
        outcome = str(error)
    assert "</html>" in outcome or ", line " in outcome


@pytest.mark.parametrize(("log", "middle"), [(False, 50.5), (True, 10.0)])
def test_marks_lie_where_the_axis_says(log, middle):
    points = [Point(x, y) for x, y in enumerate([1.0, middle, 100.0])]
    drawn = ElementTree.fromstring(plot(Chart("x", "y", [Series("", points)], log=log)))
    low, half, high = (float(mark.get("y")[:-1]) for mark in drawn.iterfind(".//svg"))
    assert low > high
    assert half == pytest.approx((low + high) / 2, abs=0.01)
    labels = {text.text: text.get("y") for text in drawn.iterfind("text")}
    assert float(labels["100"][:-1]) == high


@pytest.mark.slow
def test_the_plot_of_the_readme_is_drawn_without_torch(tmp_path):
    model = {"model": "HuggingFaceTB/SmolLM2-135M"}
    for bits in (4, 6):
        write_run(tmp_path / str(bits), {"results": [result("quantized", bits, 1 / bits, **model)]})
    code = (
        "import runpy, sys; import quantlab.runs.reports.report; "
        f"runpy.run_path({str(ROOT / 'benchmarks/plot.py')!r}, run_name='__main__'); "
        "assert not {'torch', 'coremltools', 'optuna'} & set(sys.modules)"
    )
    arguments = ["4/results.csv", "6/results.csv", "--out", "plot.svg"]
    subprocess.run([sys.executable, "-c", code, *arguments], cwd=tmp_path, check=True)
    text = " ".join(ElementTree.parse(tmp_path / "plot.svg").getroot().itertext())
    assert "0.25 at 4.00 bits" in text
    assert "llama.cpp (reference figures, not measured here)" in text
