from run_files import read_csv

from quantlab.runs.reports.summary import print_summary
from quantlab.runs.reports.tables import write_csv


def test_text_cannot_become_a_formula(tmp_path):
    cells = ["=1+1", "+1", "- so he said", "@home", "a=b", -1.5, -2]
    write_csv(tmp_path / "a.csv", [{"cell": cell} for cell in cells])
    written = [row["cell"] for row in read_csv(tmp_path / "a.csv")]
    assert written == ["'=1+1", "'+1", "'- so he said", "'@home", "a=b", "-1.5", "-2"]


def test_the_summary_shows_the_utterance_that_collapsed(capsys):
    common = {"variant": "quantized", "substitutions": 9, "deletions": 0, "insertions": 0}
    samples = [
        common | {"sample": name, "extra_errors": extra, "reference": "a b", "transcript": "a a a"}
        for name, extra in {"hard": 0, "slipped": 1, "collapsed": 8}.items()
    ]
    print_summary([{"variant": "quantized", "weight_bytes": 1, "worse_share": 2 / 3}], samples)
    printed = capsys.readouterr().out
    assert "66.7%" in printed
    assert "hard" not in printed
    assert printed.index("collapsed: 8") < printed.index("slipped: 1")
