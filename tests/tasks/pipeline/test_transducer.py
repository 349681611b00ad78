"""The transducer of docs/pipelines.md, against the same model in NumPy."""

import json
import shutil
from contextlib import chdir
from pathlib import Path

import jiwer
import numpy as np
import pytest
import transducer
from builders import decoded_by_coremltools
from doc_pages import ROOT, examples_of
from run_files import load_study, read_csv

import quantlab

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")]

PARTS, TEST = ("encoder", "decoder", "joint"), range(50, 58)
SMALL = {"calibration.samples": 6, "search.samples": 3, "search.trials": 2}
SMALL |= {"search.schemes": ["int4", "int8"], "search.budget.bits_per_weight": 7.5}
QUICK = {"search": None, "baselines": None, "calibration.samples": 4, "evaluate.samples": 2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("transducer")
    transducer.save_transducer(folder / "asr")
    transducer.save_speech(folder / "speech/train.csv", range(12))
    transducer.save_speech(folder / "speech/test.csv", TEST)
    for example in examples_of(ROOT / "docs/pipelines.md"):
        if example.file_name:
            (folder / example.file_name).write_text(example.text)
    with chdir(folder):
        quantlab.run("asr.yaml", "searched", overrides=SMALL)
    return folder


@pytest.fixture(autouse=True)
def in_copy(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "work"))


def edit(old, new):
    text = Path("transducer.py").read_text()
    assert old in text
    Path("transducer.py").write_text(text.replace(old, new))


def heard_by(folder):
    weights = {}
    for part in PARTS:
        weights |= decoded_by_coremltools(Path(folder, f"{part}.mlpackage"))
    weights = {
        name: next(v for n, v in weights.items() if name in n) for name in transducer.WEIGHTS
    }
    return [" ".join(transducer.heard_by(weights, transducer.sound(seed))) for seed in TEST]


def test_the_scores_are_those_of_the_written_packages():
    rows, said = read_csv(Path("searched/results.csv"), "variant"), map(transducer.said, TEST)
    said, samples = list(map(" ".join, said)), read_csv(Path("searched/samples.csv"))
    wer = {}
    for variant, folder in (("float", "asr"), ("quantized", "searched")):
        heard = heard_by(folder)
        wer[variant] = 100 * jiwer.wer(said, heard)
        assert [row["text.heard"] for row in samples if row["variant"] == variant] == heard
        assert float(rows[variant]["score.wer"]) == pytest.approx(wer[variant])
    ours = rows["quantized"]
    low, change, high = (float(ours[f"score_change{end}.wer"]) for end in ("_low", "", "_high"))
    assert 0 < wer["float"] != wer["quantized"]
    assert low < change < high
    assert change == pytest.approx(wer["quantized"] - wer["float"])
    assert float(rows["float"]["score_change_high.wer"]) == 0
    assert float(rows["int4"]["calls.joint"]) != float(rows["float"]["calls.joint"]) > 12
    assert (ours["task"], ours["pipeline"]) == ("pipeline", "transducer.py:transcribe")


def test_every_part_is_calibrated_under_one_budget():
    rows, layers = read_csv(Path("searched/results.csv"), "variant"), Path("searched/layers.csv")
    assert {row["part"] for row in read_csv(layers) if row["method"] == "gptq"} == set(PARTS)
    assert {row["scheme"] for row in read_csv(layers)} == {"int4", "int8"}
    assert 6 < float(rows["quantized"]["bits_per_weight"]) <= 7.5
    errors = [float(rows[name]["relative_error"]) for name in ("int8", "quantized", "uniform")]
    assert 0 < errors[0] < errors[1] < errors[2] < 0.8 * float(rows["int4"]["relative_error"])


def test_the_report_leads_with_the_users_score():
    page = Path("searched/report.html").read_text()
    assert page.index("wer change") < page.index("SQNR")
    assert "Lower is better" in page
    assert "got worse than float by wer" in page


def test_eval_agrees_with_the_run(cli):
    command = "eval", "searched", "--data", "speech/test.csv", "--pipeline"
    command += "transducer.py:transcribe", "--trust-remote-code"
    ours = read_csv(Path("searched/results.csv"), "variant")["quantized"]
    paired = json.loads(cli(*command, "--reference", "asr", "--json")[1])
    for column in ("score.wer", "score_change.wer", "score_change_low.wer"):
        assert paired[column] == pytest.approx(float(ours[column]))
    status, alone, _ = cli(*command)
    assert status == 0
    assert ["wer", f"{paired['score.wer']:#.4g}"] in map(str.split, alone.splitlines())
    assert "float's" not in alone


def test_a_recipe_runs_no_code_without_permission(cli):
    edit("import jiwer", "import jiwer; Path('ran').touch()")
    for flags in ([], ["--dry-run"]):
        status, _, errors = cli("run", "asr.yaml", "--set", "trust_remote_code=false", *flags)
        assert status == 2
        assert "--trust-remote-code" in errors
    assert not Path("ran").exists()


def test_a_dry_run_shows_the_samples_and_writes_nothing(cli):
    status, output, _ = cli("run", "asr.yaml", "--dry-run", "--set", "search.trials=1")
    assert status == 0
    assert "First sample of test.csv: \"line 2: {'audio': " in output
    assert not Path("runs").exists()


def test_a_fault_on_one_sample_loses_nothing(monkeypatch):
    before, bare = Path("searched/results.csv").read_bytes(), SMALL | {"baselines": None}
    edit("    found =", "    assert sample['audio'].stem != '53', 'no such word'\n    found =")
    with pytest.raises(quantlab.InputError, match=r"on line 5 \(transducer.py, line 27\)") as stop:
        quantlab.run("asr.yaml", "searched", overrides=bare)
    assert str(stop.value.__cause__) == "no such word"
    assert Path("searched/results.csv").read_bytes() == before

    # Another way to score changes no call, so nothing is fitted or tried again.
    edit("!= '53'", "!= ''")
    edit("100 * errors", "errors")
    monkeypatch.delattr("quantlab.fitting.chain.layers.site_statistics")
    monkeypatch.delattr("quantlab.search.sensitivity.estimate_losses")
    old = read_csv(Path("searched/results.csv"), "variant")["quantized"]
    new = quantlab.run("asr.yaml", "searched", overrides=bare).rows["quantized"]
    assert new["score.wer"] == pytest.approx(float(old["score.wer"]) / 100)
    assert new["pipeline_hash"] != old["pipeline_hash"]
    assert len(load_study("searched").trials) == 2


def test_a_change_to_what_is_fed_is_noticed():
    first = quantlab.run("asr.yaml", "first", overrides=QUICK)
    edit("audio[None]", "audio[None, ::-1]")
    with pytest.raises(quantlab.InputError, match="holds a run with another pipeline or"):
        quantlab.run("asr.yaml", "first", overrides=QUICK)
    second = quantlab.run("asr.yaml", "second", overrides=QUICK)
    one, other = (decoded_by_coremltools(r.folder / "encoder.mlpackage") for r in (first, second))
    assert not any(np.array_equal(one[name], other[name]) for name in one)
