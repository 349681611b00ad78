import numpy as np
import pytest
from data_files import fake_hub, write_csv, write_json_lines, write_repository
from hypothesis import given
from hypothesis import strategies as st

from quantlab.support.errors import InputError, QuantlabWarning
from quantlab.tasks.data.kinds import holds
from quantlab.tasks.data.pairs import read_sentences
from quantlab.tasks.data.source import DataSource

PAIRS = [("A café; a bar.", 'He said "no", twice.', 2.5), ("It rains.", "Stocks fell.", 0.25)]
HEADER = ["sentence1", "sentence2", "score"]


def read(path, purpose="evaluation", **options):
    return read_sentences(DataSource(str(path), **options), purpose)


def pairs(path, **options):
    found = read(path, **options)
    return list(zip(found.first, found.second, found.scores, strict=True))


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize("mark", [".", ","])
@pytest.mark.parametrize("title", [[], [["Our pairs"], []], [["Pairs, second draft"]]])
@pytest.mark.parametrize("header", [[], [["Sentence 1", "Sentence 2", "Score"]]])
def test_pairs_as_people_save_them(delimiter, mark, title, header, tmp_path):
    rows = [(first, second, str(score).replace(".", mark)) for first, second, score in PAIRS]
    path = write_csv(tmp_path / "a.csv", [*title, *header, *rows], "utf-16", delimiter=delimiter)
    assert pairs(path) == PAIRS
    assert holds(DataSource(str(path))) == "pairs"


SENTENCES = st.text('ab ,;"\n\té|', min_size=1).map(str.strip).filter(bool)


@pytest.mark.slow
@given(
    st.lists(st.tuples(SENTENCES, SENTENCES, st.floats(0, 5)), min_size=1, max_size=4),
    st.sampled_from(",;\t|"),
)
def test_any_pairs_round_trip(tmp_path_factory, rows, delimiter):
    path = tmp_path_factory.getbasetemp() / "pairs.csv"
    assert pairs(write_csv(path, [HEADER, *rows], delimiter=delimiter)) == rows


def test_json_parquet_and_the_hub(tmp_path, monkeypatch):
    columns = dict(zip(HEADER, zip(*PAIRS, strict=True), strict=True))
    lines = write_json_lines(
        tmp_path / "a.jsonl", [dict(zip(HEADER, p, strict=True)) for p in PAIRS]
    )
    shard = next(write_repository(tmp_path / "set", "test", columns).rglob("*.parquet"))
    fake_hub(monkeypatch, {"train": columns, "test": columns, "dev": columns})
    for source in (lines, shard, "some/pairs", "stsb-dev"):
        assert (pairs(source), holds(DataSource(str(source)))) == (PAIRS, "pairs")


def test_other_columns(tmp_path):
    path = write_csv(tmp_path / "a.csv", [["left", "right", "mark"], *PAIRS])
    with pytest.raises(InputError, match=r"set `columns` to \{first"):
        read(path)
    with pytest.raises(InputError, match=r"set `columns\.score`"):
        read(path, columns={"first": "left", "second": "right"})
    assert read(path, "calibration", columns={"first": "left", "second": "right"}).scores is None
    assert pairs(path, columns={"first": "left", "second": "right", "score": "mark"}) == PAIRS
    write_csv(path, [(score, "news", first, second) for first, second, score in PAIRS])
    assert pairs(path, columns={"score": 0, "first": 2, "second": 3}) == PAIRS
    assert read(path, column=3).first == [second for _, second, _ in PAIRS]
    write_csv(path, [["text", "other", "score"], *PAIRS])
    with pytest.warns(QuantlabWarning, match="has scores, but is read as plain sentences"):
        assert read(path).second is None


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ("a,b,high", {}, "line 2: the score 'high' is not a number"),
        ("a,b,NaN", {}, "line 2: the score 'NaN' is not a number"),
        ("a,b,", {}, "line 2: the pair has no score"),
        ("a,,1", {}, "line 2: the second sentence is empty"),
        ("a,b,2,5", {}, "line 2: the row has 4 cells, not 3"),
        ("", {}, "holds no sentences"),
        ("a,b,1", {"columns": {"frist": 0}}, "did you mean 'first'"),
        ("a,b,1", {"columns": {"first": 0, "second": "sentence2"}}, "mixes names and positions"),
        ("a,b,1", {"columns": {"first": 0, "second": 1, "score": 7}}, "has 3 cells, not 8"),
    ],
)
def test_bad_pairs_are_named(row, options, message, tmp_path):
    (tmp_path / "a.csv").write_text(f"{','.join(HEADER)}\n{row}\n")
    with pytest.raises(InputError, match=message):
        read(tmp_path / "a.csv", **options)


def test_plain_text_has_a_sentence_a_line(tmp_path):
    (tmp_path / "a.txt").write_text(" One.\n\nTwo, too.\nThree.\n")
    write_csv(tmp_path / "a.csv", [["text"], ["One."], ["Two, too."]])
    for source in (tmp_path / "a.txt", tmp_path / "a.csv"):
        found = read(source, rows=2)
        assert (found.first, found.second, found.scores) == (["One.", "Two, too."], None, None)
        assert holds(DataSource(str(source))) == "text"
    assert len(read("pydoc-test").first) > 1000


def test_code_with_a_path_is_text_and_archives_are_tensors(tmp_path):
    lines = write_json_lines(tmp_path / "a.jsonl", [{"path": "a.py", "content": "pass"}])
    np.savez(tmp_path / "0.npz", x=[1])
    assert (holds(DataSource(str(lines))), holds(DataSource(str(tmp_path)))) == ("text", "tensors")


@pytest.mark.parametrize(("split", "count"), [("dev", 1500), ("test", 1379)])
def test_the_sts_benchmark_by_name_and_by_path(split, count, shared, monkeypatch):
    monkeypatch.setenv("QUANTLAB_DATA", str(shared / "data"))
    found = pairs(shared / f"data/stsb/stsb-en-{split}.csv")
    assert len(found) == count
    assert found == pairs(f"stsb-{split}")


@pytest.mark.parametrize(
    ("first", "score", "message"),
    [
        ("cut \\ud83d", 1, "line 1: the text holds half of an escaped"),
        ("a", 10**400, "not a number"),
    ],
    ids=["surrogate", "huge"],
)
def test_json_values_that_no_model_can_take_are_refused(tmp_path, first, score, message):
    path = tmp_path / "pairs.jsonl"
    path.write_text(f'{{"sentence1": "{first}", "sentence2": "b", "score": {score}}}')
    with pytest.raises(InputError, match=message):
        read_sentences(DataSource(str(path)), "evaluation")
