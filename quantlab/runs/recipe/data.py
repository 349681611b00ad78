"""What a recipe may say about its data."""

from dataclasses import replace
from os.path import isfile
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, WrapValidator, model_validator

from quantlab.runs.recipe.document import Key
from quantlab.runs.recipe.fields import Amount, Count, Section, Text, not_a_flag
from quantlab.tasks.data.in_memory import InMemory
from quantlab.tasks.data.source import GENERATED, HELD_OUT, DataSource

Column = Text | Annotated[int, Field(ge=0)]
Number = Annotated[int, Field(ge=0), BeforeValidator(not_a_flag)]
Context = Annotated[Count, Field(ge=2)]
Source = Annotated[
    Text, WrapValidator(lambda data, check: data if isinstance(data, InMemory) else check(data))
]

_DATA = "A path, a named set, or a Hugging Face data set; also `generated`, or `held-out`."


class _Reading(Section):
    """How one source is read."""

    data: Source | None = Field(default=None, description=_DATA)
    split: Text | None = Field(default=None, description="A Hugging Face data set's split.")
    config: Text | None = Field(
        default=None, description="A Hugging Face data set's configuration."
    )
    column: Column | None = Field(
        default=None, description="The text's column: a name, or a position from 0."
    )
    streaming: bool = Field(default=False, description="Stream a Hugging Face data set.")
    rows: Count | None = Field(default=None, description="Read only this many rows.")
    columns: dict[Text, Column] | None = Field(
        default=None, description="The column for each field, as in {audio: path}."
    )

    def source(self, bos: bool) -> DataSource:
        return DataSource(**self.model_dump(include=set(_Reading.model_fields)), bos=bos)


class Data(_Reading):
    samples: Count | None = Field(
        default=None, description="How many evenly spaced samples to take."
    )
    context: Context | None = Field(
        default=None, description="A window of tokens shorter than the model's."
    )
    bos: bool = Field(
        default=True, description="Start each window with the tokenizer's beginning-of-text token."
    )

    @property
    def sources(self) -> dict[Key, DataSource]:
        """By the key, within the section, of the part that names each."""
        return {(): self.source(self.bos)}

    def _check_one_of(self, several: str) -> None:
        if getattr(self, several) is None:
            if self.data is None:
                raise ValueError(f"the key 'data' is required, unless there is `{several}`; add it")
            return
        if self.data is not None:
            raise ValueError(f"give either `data` or `{several}`; in --set, null removes a key")
        for name, field in _Reading.model_fields.items():
            if getattr(self, name) != field.default:
                raise ValueError(f"`{name}` applies to one source; move it into `{several}`")


class Share(_Reading):
    data: Source = Field(description=_DATA)
    share: Amount = Field(default=1, description="Its weight among the sources of the mix.")


def _a_name_is_data(entry: Any) -> Any:
    return {"data": entry} if isinstance(entry, str) else entry


Mix = list[Annotated[Share, BeforeValidator(_a_name_is_data, Share | Text)]]


class Calibration(Data):
    mix: Annotated[Mix, Field(min_length=1)] | None = Field(
        default=None, description="Several sources, in place of `data`."
    )

    @property
    def sources(self) -> dict[Key, DataSource]:
        mixed: dict[Key, DataSource] = {
            ("mix", i): e.source(self.bos) for i, e in enumerate(self.mix or ())
        }
        sources = (mixed or super().sources).items()
        return {key: replace(own, is_reserved=own.data == GENERATED) for key, own in sources}

    @property
    def shares(self) -> list[float]:
        return [entry.share for entry in self.mix] if self.mix else [1]

    @model_validator(mode="after")
    def _has_data(self) -> Self:
        self._check_one_of("mix")
        sources = list(self.sources.values())
        if again := [s for i, s in enumerate(sources) if s in sources[:i]]:
            raise ValueError(f"the mix lists {again[0].data} twice; list it once, with a `share`")
        return self


class EvaluationSet(_Reading):
    data: Source = Field(description=_DATA)
    samples: Count | None = Field(default=None, description="In place of `evaluate.samples`.")
    context: Context | None = Field(default=None, description="In place of `evaluate.context`.")
    bos: bool | None = Field(default=None, description="In place of `evaluate.bos`.")


Sets = dict[Text, Annotated[EvaluationSet, BeforeValidator(_a_name_is_data, EvaluationSet | Text)]]


def _split_at_commas(tasks: Any) -> Any:
    if not isinstance(tasks, str):
        return tasks
    return [tasks] if isfile(tasks) else [name.strip() for name in tasks.split(",")]  # noqa: PTH113


_Tasks = Annotated[list[Text], Field(min_length=1)]
Tasks = Annotated[_Tasks, BeforeValidator(_split_at_commas, _Tasks | Text)]


class HarnessConfig(Section):
    tasks: Tasks = Field(description="lm-eval's names of tasks, or the paths of their YAML files.")
    samples: Count | None = Field(default=None, description="Score each task's first so many.")
    fewshot: Number | None = Field(
        default=None, description="How many solved examples go first; the task's own by default."
    )


def _tasks_alone(given: Any) -> Any:
    return {"tasks": given} if isinstance(given, str | list) else given


class Evaluate(Data):
    sets: Annotated[Sets, Field(min_length=1)] | None = Field(
        default=None, description="Several sets by name, in place of `data`; each is scored alone."
    )
    harness: (
        Annotated[HarnessConfig, BeforeValidator(_tasks_alone, HarnessConfig | _Tasks | Text)]
        | None
    ) = Field(default=None, description="Tasks of lm-eval, beside the data or in place of it.")
    examples: Number | None = Field(
        default=None,
        description="Texts that a language model writes for the report; up to 3 by default.",
    )

    @property
    def harness_config(self) -> HarnessConfig | None:
        """Where there is no data to count the samples of, `samples` is for the tasks."""
        if self.harness is None or self.each or self.harness.samples:
            return self.harness
        return self.harness.model_copy(update={"samples": self.samples})

    @property
    def each(self) -> dict[str, Data]:
        """The sets, with the keys that they share filled in. Plain `data` has the empty name."""
        if self.sets is None:
            return {} if self.data is None else {"": self}
        shared = self.model_dump(include={"samples", "context", "bos"})
        return {
            n: Data(**shared | own.model_dump(exclude_none=True)) for n, own in self.sets.items()
        }

    @property
    def sources(self) -> dict[Key, DataSource]:
        return {
            ("sets", name) if name else (): replace(
                own.source(own.bos), is_reserved=own.data == HELD_OUT
            )
            for name, own in self.each.items()
        }

    @model_validator(mode="after")
    def _has_data(self) -> Self:
        if self.harness is None or self.each:
            self._check_one_of("sets")
        elif unused := self.model_dump(exclude_defaults=True).keys() - {"harness", "samples"}:
            raise ValueError(f"`{min(unused)}` applies to data, and there is none; remove it")
        if sum(own.data == HELD_OUT for own in self.each.values()) > 1:
            raise ValueError(f"all sets of `{HELD_OUT}` would share their samples; keep one")
        if blank := [name for name in self.sets or () if name != name.strip()]:
            raise ValueError(f"the set's name {blank[0]!r} starts or ends with a space; remove it")
        return self
