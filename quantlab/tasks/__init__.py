"""How each kind of model is fed and scored."""

from collections.abc import Callable

from quantlab.data.source import DataSource
from quantlab.data.tensors import npz_files
from quantlab.runtime.model import Model
from quantlab.tasks.causal_lm import CausalLm
from quantlab.tasks.task import Task
from quantlab.tasks.tensors import Tensors

TASKS: dict[str, Callable[[Model, str | None], Task]] = {
    "causal-lm": CausalLm,
    "tensors": Tensors,
}


def infer_task(source: DataSource) -> str:
    return "tensors" if npz_files(source) else "causal-lm"
