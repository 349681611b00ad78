"""How each kind of model is fed and scored."""

from typing import Protocol

from quantlab.data.source import DataSource
from quantlab.data.tensors import npz_files
from quantlab.runtime.model import Model
from quantlab.tasks.causal_lm import CausalLm
from quantlab.tasks.step_interface import Names
from quantlab.tasks.task import Task
from quantlab.tasks.tensors import Tensors


class TaskMaker(Protocol):
    def __call__(self, model: Model, tokenizer: str | None, names: Names | None = None) -> Task: ...


TASKS: dict[str, TaskMaker] = {
    "causal-lm": CausalLm,
    "tensors": Tensors,
}


def infer_task(source: DataSource) -> str:
    return "tensors" if npz_files(source) else "causal-lm"
