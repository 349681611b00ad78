import csv
import io
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from report_folders import language_tables, result, sections, write_run
from run_files import read_csv

from quantlab.runs.reports.reading import read_rows
from quantlab.runs.reports.tables import write_csv
from quantlab.support.errors import InputError


@pytest.fixture(autouse=True)
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "runs/a", language_tables())
    write_run(tmp_path / "runs/b", language_tables(data="renamed.txt"))


def test_one_folder_gets_its_report(cli, tmp_path):
    assert cli("report", "runs/a") == (0, "Wrote runs/a/report.html\n", "")
    assert "+5.00%" in sections(tmp_path / "runs/a/report.html")["verdict"]
    assert cli("report", "runs/a")[0] == 0


def test_runs_of_one_protocol_are_not_flagged(cli, tmp_path):
    assert cli("report", "runs/a", "runs/b") == (
        0,
        "Wrote comparison.html and comparison.csv\n",
        "",
    )
    rows = read_csv(tmp_path / "comparison.csv")
    assert [row["run"] for row in rows] == ["a"] * 5 + ["b"] * 5
    assert {(row["protocol"], row["protocol_differs"]) for row in rows} == {("1", "")}
    for row, original in zip(rows, read_csv(tmp_path / "runs/a/results.csv"), strict=False):
        assert original.items() <= row.items()
    assert "share one protocol" in sections(tmp_path / "comparison.html")["summary"]
    assert cli("report", "runs")[0] == 0
    assert read_csv(tmp_path / "comparison.csv") == rows


@pytest.mark.parametrize(
    "other",
    [
        {"data_hash": "ff"},
        {"samples": 5, "stride": 16},
        {"context": 64},
        {"unit": "word"},
        {"normalizer": "basic"},
        {"precision": "fp16"},
        {"backend": "coreml-ane"},
    ],
    ids="+".join,
)
def test_another_protocol_is_flagged_by_name(cli, tmp_path, other):
    write_run(tmp_path / "runs/c", language_tables(**other))
    write_run(tmp_path / "runs/d", {"results": [{"variant": "quantized", "weight_bytes": 9}]})
    status, _, errors = cli("report", "runs", "--out", "out/all.html")
    flags = {row["run"]: row["protocol_differs"] for row in read_csv(tmp_path / "out/all.csv")}
    assert (status, flags) == (0, {"a": "", "b": "", "c": ", ".join(other), "d": ""})
    page = sections(tmp_path / "out/all.html")
    assert list(page) == ["summary", "protocol-1", "protocol-2", "not-scored"]
    for key, value in other.items():
        assert f"{key} ({value}, not" in page["summary"]
        assert key in errors


def test_folders_of_one_name_are_told_apart(cli, tmp_path):
    write_run(tmp_path / "older/a", language_tables())
    cli("report", "runs/a", "older/a/results.csv", "runs/../runs/a", "--out", "both")
    assert {row["run"] for row in read_csv(tmp_path / "both/comparison.csv")} == {
        "runs/a",
        "older/a",
    }


def test_a_sweep_is_compared_alone_or_with_runs(cli, tmp_path):
    rows = [
        {"run": "x", "quantize.scheme": "lut3"} | result("quantized", 3.0, 0.3),
        {"run": "y", "quantize.scheme": "lut9", "variant": "failed", "error": "no such scheme"},
    ]
    write_run(tmp_path / "grid", {"results": rows})
    assert cli("report", "grid")[0] == 0
    summary = sections(tmp_path / "grid/report.html")["summary"]
    assert "y: no such scheme" in summary
    assert "1 lut3 15.0 MB" in summary
    cli("report", "grid", "runs/a")
    assert {row["run"] for row in read_csv(tmp_path / "comparison.csv")} == {
        "grid/x",
        "grid/y",
        "a",
    }


def test_an_unfinished_run_is_left_out_with_a_warning(cli, tmp_path):
    (tmp_path / "runs/b/results.csv").unlink()
    status, _, errors = cli("report", "runs")
    assert status == 0
    assert "runs/b has not finished" in errors


@pytest.mark.parametrize(
    ("arguments", "mine"),
    [("runs", "comparison.csv"), ("runs", "comparison.html"), ("runs/a", "runs/a/report.html")],
)
def test_a_file_from_elsewhere_is_replaced_only_by_force(cli, tmp_path, arguments, mine):
    (tmp_path / mine).write_text("mine")
    before = set(tmp_path.rglob("*"))
    status, _, errors = cli("report", arguments)
    assert (status, (tmp_path / mine).read_text(), set(tmp_path.rglob("*"))) == (2, "mine", before)
    assert "--force" in errors
    assert cli("report", arguments, "--force")[0] == 0
    assert (tmp_path / mine).read_text(encoding="utf-8") != "mine"


@pytest.mark.parametrize("out", ["runs/a/results.html", "runs/b/layers.csv", "runs/a/report.html"])
def test_an_input_is_never_replaced(cli, out):
    status, _, errors = cli("report", "runs", "--out", out, "--force")
    assert status == 2
    assert "belongs to a run" in errors


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("variant,kl,format_version\nfloat,n/a,2\n", "format_version is 2.*upgrade quantlab"),
        ("variant,kl\nfloat,0\nquantized,#REF!\n", "line 3: `kl` is '#REF!'"),
        ("variant,kl\nfloat,0,5\n", "line 2: the row has 3 cells"),
        ('variant,note\nfloat,"open\nquantized,x\n', "line 3: bad quoting"),
        ("name,age\nAda,36\n", "no column 'variant'"),
        ("variant,kl\n", "no rows"),
    ],
)
def test_bad_results_get_one_message(cli, tmp_path, content, cause):
    (tmp_path / "runs/b/results.csv").write_text(content)
    for given_ in ("runs/b", "runs"):
        status, _, errors = cli("report", given_)
        assert status == 2
        assert re.fullmatch(f"error: .*{cause}.*\n", errors)


def test_a_path_that_is_no_run_gets_one_message(cli, tmp_path):
    (tmp_path / "empty").mkdir()
    for path, cause in [("nowhere", "does not exist"), ("empty", "holds no results.csv")]:
        status, _, errors = cli("report", "runs/a", path)
        assert status == 2
        assert cause in errors


@pytest.mark.parametrize(
    ("delimiter", "decimal", "encoding", "opening"),
    [
        (",", ".", "utf-8-sig", "My results\r\n\r\n"),
        (";", ",", "utf-8", "sep=;\r\n"),
        ("\t", ".", "utf-16", ""),
        (",", ",", "utf-8", ""),
    ],
)
def test_tables_that_a_spreadsheet_saved_give_the_same_report(
    cli, tmp_path, delimiter, decimal, encoding, opening
):
    def saved(cell):
        if re.fullmatch(r"-?\d+\.\d+", cell) and cell != "9.0":
            return cell.replace(".", decimal)
        return {"True": "TRUE", "False": "FALSE", "80000000": "8E+07"}.get(cell, cell)

    cli("report", "runs/a")
    before = sections(tmp_path / "runs/a/report.html")
    for path in (tmp_path / "runs/a").glob("*.csv"):
        rows = [[*map(saved, row), ""] for row in csv.reader(path.read_text().splitlines())]
        csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([*rows, ["", ""]])
        path.write_bytes((opening + text.getvalue()).encode(encoding))
    assert cli("report", "runs/a")[0] == 0
    assert sections(tmp_path / "runs/a/report.html") == before
    assert cli("report", "runs")[2] == ""


@pytest.mark.parametrize(
    ("column", "cell", "value"),
    [
        ("weight_bytes", "1,000", 1000),
        ("tokens", "16.352", 16_352),
        ("weight_bytes", "1.000.000", 10**6),
        ("weight_bytes", "8E+07", 8e7),
        ("samples", "32,00", 32),
        ("kl", "1,250", 1.25),
        ("perplexity", "16.352", 16.352),
        ("perplexity", "1,000,000", 10**6),
        ("sqnr_db", "inf", float("inf")),
        ("data_hash", "1e5", "1e5"),
        ("evaluate.split", "2024_01", "2024_01"),
        ("evaluate.language", "no", "no"),
    ],
)
def test_the_column_decides_what_a_separator_means(tmp_path, column, cell, value):
    (tmp_path / "a.csv").write_text(f"variant;{column}\nfloat;{cell}\n")
    assert read_rows(tmp_path / "a.csv", "variant") == [{"variant": "float", column: value}]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ("32,000;1,250;0,125", [32, 1.25, 0.125]),
        ("32,000;1,250;2,000.5", [32_000, 1250, 2000.5]),
        ("32.000;1.250;2.000,5", [32_000, 1250, 2000.5]),
        ("32;1,250;0.125", None),
        ("32;1.250;0,125", None),
    ],
)
def test_other_figures_show_what_a_separator_means(tmp_path, cells, expected):
    (path := tmp_path / "a.csv").write_text(f"variant;tokens;perplexity;kl\nfloat;{cells}\n")
    if expected:
        assert list(read_rows(path, "variant")[0].values()) == ["float", *expected]
    else:
        with pytest.raises(InputError, match=r"line 2: `perplexity` '1.250' could mean 1250 or"):
            read_rows(path, "variant")


def test_names_stay_text_in_the_comparison(cli, tmp_path):
    write_run(tmp_path / "=1+1", language_tables(model="@SUM(1)", **{"=2+2": "-x"}))
    cli("report", "=1+1", "runs/a")
    row = read_csv(tmp_path / "comparison.csv")[0]
    assert (row["run"], row["model"], row["'=2+2"]) == ("'=1+1", "'@SUM(1)", "'-x")
    assert "=1+1 @SUM(1)" in sections(tmp_path / "comparison.html")["summary"]


@pytest.mark.slow
@given(
    text=st.text('=+-@\t\n",;1.e aé', min_size=1).filter(str.strip),
    value=st.floats(allow_nan=False, width=32),
)
def test_cells_come_back_as_written(tmp_path_factory, text, value):
    path = tmp_path_factory.getbasetemp() / "cells.csv"
    write_csv(path, [{"sample": "a", "transcript": text, "kl": value}])
    (row,) = read_rows(path, "sample")
    assert row == {"sample": "a", "transcript": text, "kl": pytest.approx(value, rel=1e-8)}
