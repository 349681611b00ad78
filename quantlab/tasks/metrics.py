"""How a task declares its metrics and limits, and the metrics that several tasks share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from quantlab.support.errors import InputError

Measures = Mapping[str, Any]
"""One sample's results: numbers and strings, which go to `samples.csv`, and small arrays."""

Metrics = dict[str, float | int | str | None]


class NonFiniteOutputError(InputError):
    """A model gave NaN or inf where the score needs a number."""


def other_reference(difference: str) -> InputError:
    return InputError(f"{difference}; give the float model that the model was made from.")


@dataclass(frozen=True)
class Metric:
    """A column of `results.csv`.

    Reports show it under `label` in the format `style`, or leave it out if it has no label. They
    list rank 0 (a task's own score) first, then 1 (distance from the float model), then 2.
    The terminal uses `terminal_style`, or else `style`. `is_loss` says that lower is better, and is
    None where nobody has said which is.

    `change` is the column that holds the paired difference from the float model. Reports multiply
    that by `scale` and show it in `steps`.
    """

    label: str
    style: str
    is_loss: bool | None = True
    change: str | None = None
    unit: str = ""
    steps: str = ""
    scale: int = 1
    rank: int = 0
    terminal_style: str = ""

    @property
    def title(self) -> str:
        return f"{self.label}, {self.unit}" if self.unit else self.label


@dataclass(frozen=True)
class LimitKind:
    """How a search enforces a limit on a metric.

    A metric that `is_paired` compares each sample with the float model. One that
    `needs_transcripts` is measured by decoding the samples with a written package.
    """

    description: str
    above: float = 0
    is_paired: bool = True
    needs_transcripts: bool = False


SCORE, CHANGE, BETTER = "score.", "score_change.", "score_better."
"""How the columns of a pipeline's own scores begin. The user's name for the score follows."""


def own_metric(column: str, better: object) -> Metric:
    """The metric of a column `score.NAME`. `better` is what `score_better.NAME` holds."""
    name, is_loss = column.removeprefix(SCORE), {"lower": True, "higher": False}.get(str(better))
    return Metric(name, "#.4g", is_loss, CHANGE + name)


KL = Metric("KL", "#.3g", unit="nats", rank=1, terminal_style=".4f")
SQNR = Metric("SQNR", ".1f", is_loss=False, unit="dB", rank=1)
COSINE = Metric("Cosine", ".5f", is_loss=False, rank=1)
TOP1 = Metric("Top-1 agreement", ".1%", is_loss=False, rank=2, terminal_style=".3f")
