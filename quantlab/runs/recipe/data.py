"""What a recipe may say about its data."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from quantlab.runs.recipe.document import Key
from quantlab.runs.recipe.fields import Amount, Count, Section, Text
from quantlab.tasks.data.source import DataSource

Column = Text | Annotated[int, Field(ge=0)]

_DATA = "A path, a named set, or a Hugging Face data set."


class _Reading(Section):
    """How one source is read."""

    data: Text | None = Field(default=None, description=_DATA)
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
    context: Annotated[Count, Field(ge=2)] | None = Field(
        default=None, description="A window of tokens shorter than the model's."
    )
    bos: bool = Field(
        default=True, description="Start each window with the tokenizer's beginning-of-text token."
    )

    @property
    def entries(self) -> dict[Key, _Reading]:
        """Each part that names a source, by its key within the section."""
        return {(): self}

    @property
    def sources(self) -> list[DataSource]:
        return [entry.source(self.bos) for entry in self.entries.values()]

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
    data: Text = Field(description=_DATA)
    share: Amount = Field(default=1, description="Its weight among the sources of the mix.")


def _a_name_is_data(entry: Any) -> Any:
    return {"data": entry} if isinstance(entry, str) else entry


Mix = list[Annotated[Share, BeforeValidator(_a_name_is_data, Share | Text)]]


class Calibration(Data):
    mix: Annotated[Mix, Field(min_length=1)] | None = Field(
        default=None, description="Several sources, in place of `data`."
    )

    @property
    def entries(self) -> dict[Key, _Reading]:
        return {("mix", i): entry for i, entry in enumerate(self.mix)} if self.mix else {(): self}

    @property
    def shares(self) -> list[float]:
        return [entry.share for entry in self.mix] if self.mix else [1]

    @model_validator(mode="after")
    def _has_data(self) -> Self:
        self._check_one_of("mix")
        if again := [s for i, s in enumerate(self.sources) if s in self.sources[:i]]:
            raise ValueError(f"the mix lists {again[0].data} twice; list it once, with a `share`")
        return self


class Evaluate(Data):
    data: Text = Field(description=_DATA)
