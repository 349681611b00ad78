"""What a recipe may say about its search."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from quantlab.recipe.fields import Amount, Count, SchemeName, Section


class Budget(Section):
    bits_per_weight: Amount | None = None
    megabytes: Amount | None = None

    @model_validator(mode="after")
    def _has_one(self) -> Self:
        if (self.bits_per_weight is None) == (self.megabytes is None):
            raise ValueError("give either `bits_per_weight` or `megabytes`")
        return self


class Search(Section):
    budget: Budget
    trials: Count = 20
    schemes: Annotated[list[SchemeName], Field(min_length=1)] | None = None
    samples: Count | None = None
