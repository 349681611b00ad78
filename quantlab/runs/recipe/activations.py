"""The section `quantize.activations` of a recipe."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from quantlab.mil.pairs import SCHEMES
from quantlab.runs.recipe.fields import Section, not_a_flag, one_of

FLOAT = "float"

ActivationScheme = Annotated[str, one_of("scheme of activations", SCHEMES)]
RuledActivations = Annotated[str, one_of("kind of activations", (FLOAT, *SCHEMES))]

_DEFAULTS = {"smooth": True, "tolerance": 0.001, "max_float": 0.1}


class ActivationsConfig(Section):
    scheme: ActivationScheme = Field(
        default="int8", description="int8 is symmetric, and uint8 has a zero point."
    )
    ranges: Annotated[str, one_of("kind of range", ("error", "minmax"))] = Field(
        default="error",
        description="Choose each range by its error, or take the plain minimum and maximum.",
    )
    smooth: bool | None = Field(
        default=None, description="Move outlier channels into the weights; on, but for minmax."
    )
    tolerance: Annotated[float, Field(ge=0, lt=1e12), BeforeValidator(not_a_flag)] | None = Field(
        default=None,
        description="The loss that may be added before any op is left in float; 0.001 by default.",
    )
    max_float: Annotated[float, Field(ge=0, le=1), BeforeValidator(not_a_flag)] | None = Field(
        default=None,
        description="The share of conv and linear ops that may be left in float; 0.1 by default.",
    )

    @property
    def is_plain(self) -> bool:
        return self.ranges == "minmax"

    def value(self, key: str) -> Any:
        """One of the keys whose default depends on `ranges`."""
        given = getattr(self, key)
        return (False if self.is_plain else _DEFAULTS[key]) if given is None else given

    @model_validator(mode="after")
    def _measures(self) -> Self:
        if self.is_plain and (self.tolerance, self.max_float) != (None, None):
            raise ValueError(
                "`ranges: minmax` measures nothing; remove `tolerance` and `max_float`"
            )
        return self


def _a_name_is_a_scheme(data: Any) -> Any:
    if isinstance(data, bool):
        raise ValueError("give a scheme, as in `activations: int8`, or leave the key out")
    return {"scheme": data} if isinstance(data, str) else data


Activations = Annotated[
    ActivationsConfig, BeforeValidator(_a_name_is_a_scheme, ActivationsConfig | ActivationScheme)
]
