"""The field types and the base class that a recipe's sections share."""

from collections.abc import Callable, Iterable
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema, model_validator

from quantlab.support.errors import unknown
from quantlab.weights.schemes import SCHEMES, parse_scheme


def one_of(kind: str, choices: Iterable[str]) -> BeforeValidator:
    def check(value: object) -> str:
        if (name := str(value).strip().lower()) not in choices:
            raise unknown(kind, value, choices)
        return name

    return BeforeValidator(check, json_schema_input_type=shown_as(enum=list(choices)))


def named(parse: Callable[[str], str], **schema: Any) -> BeforeValidator:
    return BeforeValidator(lambda value: parse(str(value)), shown_as(**schema))


def shown_as(**schema: Any) -> Any:
    """The type of a name that a validator checks, as the JSON Schema gives it."""
    return Annotated[str, WithJsonSchema({"type": "string", **schema})]


def not_a_flag(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number, not true or false")
    return value


SchemeName = Annotated[
    str,
    named(
        lambda name: parse_scheme(name).name,
        pattern=f"^({'|'.join(scheme.pattern for scheme in SCHEMES)})$",
        examples=["int8", "uint8", "int4", "int4-b32", "uint4-b32", "lut4-g16", "lut6", "fp16"],
    ),
]
Count = Annotated[int, Field(ge=1), BeforeValidator(not_a_flag)]
Amount = Annotated[float, Field(gt=0, lt=1e12), BeforeValidator(not_a_flag)]
Text = Annotated[str, Field(min_length=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_means_absent(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {k: v for k, v in data.items() if v is not None or k not in cls.model_fields}
