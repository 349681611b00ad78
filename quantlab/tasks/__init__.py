"""How each kind of model is fed and scored."""

from __future__ import annotations

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from quantlab.mil.package import Package
from quantlab.support.errors import InputError
from quantlab.tasks.data.kinds import holds
from quantlab.tasks.data.source import DataSource

if TYPE_CHECKING:
    from quantlab.runtime.model import Model
    from quantlab.tasks.step_interface import Names
    from quantlab.tasks.task import Task


@dataclass(frozen=True)
class TaskMaker:
    """`place` is the task's class, imported on use. `reads` are the kinds of data that it takes."""

    place: str
    reads: tuple[str, ...]
    takes_parts: bool = False
    takes_language: bool = False

    def __call__(
        self,
        model: Model,
        tokenizer: str | None,
        names: Names | None = None,
        language: str | None = None,
    ) -> Task:
        if model.parts and not self.takes_parts:
            raise InputError(
                f"the model has several packages ({', '.join(model.parts)}), which only the speech "
                "task runs together; give audio as the data, or one package as the model."
            )
        if language is not None and not self.takes_language:
            raise InputError("`language` applies only to the speech task; remove it.")
        options = {"language": language} if self.takes_language else {}
        return resolve_name(f"{__name__}.{self.place}")(model, tokenizer, names, **options)


TASKS = {
    "causal-lm": TaskMaker("language.causal_lm:CausalLm", ("text", "pairs")),
    "tensors": TaskMaker("tensors.tensors:Tensors", ("tensors",)),
    "speech": TaskMaker("speech.speech:Speech", ("audio",), takes_parts=True, takes_language=True),
    "embedding": TaskMaker("embedding.embedding:Embedding", ("pairs", "text")),
    "image": TaskMaker("image.image:Image", ("images",)),
}


def infer_task(source: DataSource, package: Package | None = None) -> str:
    """The task that the package was converted for, or else the first that is made for the data."""
    kind = holds(source)
    declared = package.metadata.get("quantlab.task", "") if package else ""
    if package is None or declared not in TASKS or kind == "tensors":
        return next(name for name, maker in TASKS.items() if maker.reads[0] == kind)
    if kind not in TASKS[declared].reads:
        raise InputError(
            f"the model is for the {declared} task, which reads {TASKS[declared].reads[0]}, but "
            f"the data {source.data} holds {kind}; give other data, or set `task` or --task."
        )
    return declared


def implied_task(source: DataSource) -> str | None:
    """The task to convert a model for, if no other takes this data."""
    kind = holds(source)
    takers = [name for name, maker in TASKS.items() if kind in maker.reads]
    return takers[0] if len(takers) == 1 else None
