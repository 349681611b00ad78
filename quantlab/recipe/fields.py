"""The kinds of value that a recipe's keys take, and what all its sections share."""

from collections.abc import Callable, Iterable
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from quantlab.errors import unknown
from quantlab.schemes import parse_scheme


def one_of(kind: str, choices: Iterable[str]) -> BeforeValidator:
    def check(value: object) -> str:
        if (name := str(value).strip().lower()) not in choices:
            raise unknown(kind, value, choices)
        return name

    return BeforeValidator(check)


def named(parse: Callable[[str], str]) -> BeforeValidator:
    return BeforeValidator(lambda value: parse(str(value)))


def not_a_flag(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number, not true or false")
    return value


SchemeName = Annotated[str, named(lambda name: parse_scheme(name).name)]
Count = Annotated[int, Field(ge=1), BeforeValidator(not_a_flag)]
Amount = Annotated[float, Field(gt=0, lt=1e12), BeforeValidator(not_a_flag)]
Text = Annotated[str, Field(min_length=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_means_absent(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {k: v for k, v in data.items() if v is not None or k not in cls.model_fields}
