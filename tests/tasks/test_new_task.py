"""A new task is one class and one entry in `TASKS`."""

import numpy as np
import pytest
from builders import build, mb, normal
from run_files import read_csv, write_recipe

import quantlab
from quantlab.runs.reports.summary import print_summary
from quantlab.search.goal import LIMITS, Limit
from quantlab.tasks import TASKS, TaskEntry
from quantlab.tasks.data.tensors import read_tensors
from quantlab.tasks.intervals import with_interval
from quantlab.tasks.metrics import KL, LimitKind, Metric
from quantlab.tasks.objectives import KlDivergence
from quantlab.tasks.task import Task

pytestmark = pytest.mark.filterwarnings("ignore::quantlab.QuantlabWarning")


class Margin(Task):
    """Scores a classifier by how far its top logit leads the second."""

    name = "margin"
    criterion = KlDivergence()
    needs_reference = True

    def samples(self, source, purpose):
        return read_tensors(source, [])

    def measure(self, sample, outputs, reference):
        first, second = outputs["logits"].topk(2).values.T
        lead = (first - second).mean().item()
        return {**super().measure(sample, outputs, reference), "lead": lead}

    def summarize(self, measures):
        return with_interval("lead", [m["lead"] for m in measures]) | super().summarize(measures)


ENTRY = TaskEntry(
    f"{__name__}:Margin",
    reads=("tensors",),
    metrics={"lead": Metric("Top logit lead", ".3f", is_loss=False), "kl": KL},
    limits={"kl": LimitKind("The most KL."), "lead": LimitKind("The lead.", is_paired=False)},
)


def classifier(x):
    x = mb.relu(x=mb.linear(x=x, weight=normal(64, 64, scale=0.2, dtype=np.float32)))
    return mb.linear(x=x, weight=normal(48, 64, seed=1, scale=0.2, dtype=np.float32), name="logits")


def save_samples(folder, seeds):
    folder.mkdir()
    for seed in seeds:
        np.savez(folder / f"{seed}.npz", x=normal(16, 64, seed=seed, scale=1, dtype=np.float32))
    return folder


@pytest.mark.slow
def test_a_new_task_is_calibrated_searched_and_reported(monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(TASKS, "margin", ENTRY)
    test = save_samples(tmp_path / "test", range(50, 54))
    recipe = write_recipe(
        tmp_path / "recipe.yaml",
        model=build(tmp_path / "float.mlpackage", classifier, [((16, 64), "fp32")]),
        task="margin",
        calibration={"data": save_samples(tmp_path / "calibration", range(10, 22))},
        evaluate={"data": test},
        quantize={"method": "gptq"},
        search={"budget": {"bits_per_weight": 7.5}, "trials": 2, "schemes": ["int4", "int8"]},
    )
    result = quantlab.run(recipe, tmp_path / "out")

    model = quantlab.load(result.package)
    logits = np.sort([model.predict(np.load(file))["logits"] for file in test.iterdir()])
    lead = (logits[..., -1] - logits[..., -2]).mean()
    row = read_csv(result.folder / "results.csv", "variant")["quantized"]
    assert float(row["lead"]) == pytest.approx(lead, rel=1e-4)
    assert float(row["lead_low"]) < lead < float(row["lead_high"])
    assert (row["task"], row["method"]) == ("margin", "gptq")
    assert 0 < float(row["kl"]) <= result.rows["uniform"]["kl"]

    page = (result.folder / "report.html").read_text()
    assert "Top logit lead" in page
    assert f"{float(row['lead']):.3f}" in page
    capsys.readouterr()
    print_summary([result.rows["quantized"]])
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["lead", f"{result.rows['quantized']['lead']:.3f}"] in lines


def test_a_new_task_brings_its_limits(monkeypatch):
    assert "lead" not in LIMITS
    monkeypatch.setitem(TASKS, "margin", ENTRY)
    task, scores = Margin(None, None), {"kl": 1.0, "kl_high": 2.0, "lead": 3.0, "lead_high": 4.0}
    assert "lead" in LIMITS
    assert [Limit(name, 9).judged(scores) for name in ("kl", "lead")] == [2.0, 3.0]
    Limit("lead", 9).check(task)
    with pytest.raises(quantlab.InputError, match="no wer; limit one of kl, lead"):
        Limit("wer", 9).check(task)
