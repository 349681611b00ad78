"""Several processes on one study in PostgreSQL, and keeping its password out of sight."""

import os
import secrets
import signal
import socket
import subprocess
import sys
import time
import traceback

import optuna
import pytest
from run_files import load_study, read_csv, weight_file
from sqlalchemy import make_url

import quantlab
from quantlab.search.study.address import parse_address
from quantlab.search.study.objective import Objective

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")]

WORKER = """
import os, pathlib, sys, time
from quantlab import cli
from quantlab.runs import pipeline
from quantlab.search.study.objective import Objective
signs, stalls = pathlib.Path(sys.argv.pop(1)), sys.argv.pop(1) == "stalls"
score, write = Objective.score, pipeline.write_packages
def meet_and_score(objective, trial):
    (signs / f"trial {trial.number} by {os.getpid()}").touch()
    while len({sign.name.split()[-1] for sign in signs.iterdir()}) < 3 or stalls:
        time.sleep(0.05)
    return score(objective, trial)
def count_and_write(*arguments):
    (signs / f"written by {os.getpid()}").touch()
    return write(*arguments)
Objective.score, pipeline.write_packages = meet_and_score, count_and_write
cli.main()
"""


@pytest.fixture
def shared_study(postgres):
    return {"search.storage": postgres, "search.study": secrets.token_hex(6)}


def holding(folder, secret):
    return [p for p in folder.rglob("*") if p.is_file() and secret.encode() in p.read_bytes()]


def test_workers_share_a_study_retry_a_dead_ones_trial_and_write_once(
    recipe, shared_study, tmp_path
):
    out, signs, cache = tmp_path / "run", tmp_path / "signs", tmp_path / "cache"
    signs.mkdir()
    settings = shared_study | {"search.trials": 14, "search.heartbeat": 2}

    def start(role):
        options = [f"--set={key}={value}" for key, value in settings.items()]
        return subprocess.Popen(
            [sys.executable, "-c", WORKER, signs, role, "run", recipe, "--out", out, *options],
            env=os.environ | {"QUANTLAB_CACHE": str(cache)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    doomed, *living = workers = [start("stalls"), start("works"), start("works")]
    try:
        deadline = time.monotonic() + 300
        while not (held := list(signs.glob(f"trial * by {doomed.pid}"))):
            assert time.monotonic() < deadline
            assert all(worker.poll() is None for worker in workers)
            time.sleep(0.1)
        with pytest.raises(quantlab.InputError, match="another run is writing"):
            quantlab.run(recipe, out, force=True)
        with pytest.raises(quantlab.InputError, match="another seed"):
            quantlab.run(recipe, out, overrides=settings | {"seed": 1})
        doomed.send_signal(signal.SIGKILL)
        logs = [worker.communicate(timeout=300)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in living] == [0, 0], logs

    trials, lost = load_study(out).trials, int(held[0].name.split()[1])
    assert [trial.number for trial in trials if trial.state.name == "FAIL"] == [lost]
    done = [trial for trial in trials if trial.number != lost]
    assert len({tuple(trial.params.values()) for trial in done}) == len(done) == 14
    assert [t.params for t in done if t.user_attrs.get("retry_of") == [lost]] == [
        trials[lost].params
    ]
    assert all(list(signs.glob(f"trial * by {worker.pid}")) for worker in living)
    assert len(list(signs.glob("written *"))) == 1
    assert sum("Calibrating with gptq" in log for log in logs) == 1
    assert len(read_csv(out / "trials.csv")) == 15
    assert float(read_csv(out / "results.csv", "variant")["quantized"]["bits_per_weight"]) <= 6.2

    password = make_url(shared_study["search.storage"]).password
    assert not any(password in log for log in logs)
    assert holding(tmp_path, password) == []


def test_a_late_worker_is_sent_to_the_package_and_more_trials_write_it_again(
    recipe, shared_study, tmp_path
):
    first = quantlab.run(recipe, tmp_path / "first", overrides=shared_study)
    late = quantlab.run(recipe, tmp_path / "late", overrides=shared_study)
    assert (late.package, late.rows) == (first.package, first.rows)
    assert not weight_file(tmp_path / "late").exists()
    quantlab.run(recipe, tmp_path / "late", overrides=shared_study | {"search.trials": 6})
    assert weight_file(tmp_path / "late").exists()
    url = parse_address(shared_study["search.storage"]).url.render_as_string(hide_password=False)
    assert len(optuna.load_study(study_name=shared_study["search.study"], storage=url).trials) == 6


def test_a_worker_that_is_taken_for_dead_goes_on(recipe, shared_study, tmp_path, monkeypatch):
    score = Objective.score

    def lose_the_first(objective, trial):
        if trial.number == 0:
            trial.study.tell(0, state=optuna.trial.TrialState.FAIL)
        return score(objective, trial)

    monkeypatch.setattr(Objective, "score", lose_the_first)
    overrides = shared_study | {"search.trials": 1, "evaluate": None}
    result = quantlab.run(recipe, tmp_path / "run", overrides=overrides)
    trials = read_csv(result.folder / "trials.csv")
    assert [(t["state"], t["origin"]) for t in trials] == [
        ("FAIL", "allocation"),
        ("COMPLETE", "allocation"),
    ]
    assert any("taken for dead" in warning for warning in result.warnings)


def test_another_recipe_cannot_join_a_study(recipe, shared_study, tmp_path):
    quantlab.run(recipe, tmp_path / "first", overrides=shared_study | {"search.trials": 1})
    other = shared_study | {"search.schemes": ["int4", "int8"], "calibration.samples": 8}
    with pytest.raises(
        quantlab.InputError, match=r"changed: the data, .*the schemes.*search.study"
    ):
        quantlab.run(recipe, tmp_path / "other", overrides=other, force=True)


def refusal(recipe, tmp_path, storage):
    with pytest.raises(quantlab.InputError) as refused:
        quantlab.run(recipe, tmp_path / "run", overrides={"search.storage": storage})
    return "".join(traceback.format_exception(refused.value))


def test_a_wrong_password_is_refused_and_never_shown(recipe, postgres, tmp_path):
    secret = secrets.token_hex(8)
    url = make_url(postgres).set(password=secret).render_as_string(hide_password=False)
    message = refusal(recipe, tmp_path, url)
    assert "password authentication failed" in message
    assert (secret in message, holding(tmp_path, secret)) == (False, [])


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ("postgresql://me:{}@127.0.0.1:{}/db", "cannot be used"),
        ("postgres://me@127.0.0.1:{1}/db?password={0}", "cannot be used"),
        ("mysql+pymysql://me:{}@127.0.0.1:{}/db", "needs its Python driver"),
        ("postgresql://me:a@{}@127.0.0.1:{}/db", "more than one @"),
        ("postgresql:me:{}", "not a database's URL"),
    ],
)
def test_a_database_out_of_reach_is_one_error_before_any_work(
    recipe, tmp_path, monkeypatch, form, cause
):
    monkeypatch.setattr("quantlab.fitting.chain.candidates.Candidates.build", None)
    secret = secrets.token_hex(8)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        message = refusal(recipe, tmp_path, form.format(secret, closed.getsockname()[1]))
    assert cause in message
    assert (secret in message, holding(tmp_path, secret)) == (False, [])
