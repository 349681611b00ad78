"""What a recipe may say about its search."""

from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    WithJsonSchema,
    create_model,
    model_validator,
)

from quantlab.runs.recipe.fields import Amount, Count, SchemeName, Section, Text, not_a_flag, one_of
from quantlab.search.goal import LIMITS, Limit
from quantlab.search.study.address import Address, parse_address
from quantlab.search.study.parameters import SPACES
from quantlab.search.study.samplers import SAMPLERS
from quantlab.tasks.metrics import CHANGE, SCORE

Storage = Annotated[
    Address,
    PlainValidator(lambda value: parse_address(str(value))),
    PlainSerializer(str),
    WithJsonSchema({"type": "string"}),
]
Bound = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(not_a_flag)]
Range = Annotated[list[Amount], Field(min_length=2, max_length=2)]


class _Sizes(Section):
    bits_per_weight: Amount | None = Field(None, description="The most stored bits per weight.")
    megabytes: Amount | None = Field(None, description="The most stored weights, in 10^6 bytes.")


_LIMIT_FIELDS: dict[str, Any] = {
    name: (Annotated[Amount, Field(gt=own.above)] | None, Field(None, description=own.description))
    for name, own in LIMITS.items()
}
_SizesAndLimits: Any = create_model("SizesAndLimits", __base__=_Sizes, **_LIMIT_FIELDS)


class Budget(_SizesAndLimits):
    score: Text | None = Field(None, description="A score of the `pipeline` to limit.")
    score_change: Text | None = Field(
        None, description="A score of the `pipeline` whose change from float is limited."
    )
    at_most: Bound | None = Field(None, description="The most that the score or change may be.")
    at_least: Bound | None = Field(None, description="The least that the score or change may be.")

    @property
    def limit(self) -> Limit | None:
        if (bound := self.at_least if self.at_most is None else self.at_most) is not None:
            column = SCORE + self.score if self.score else f"{CHANGE}{self.score_change}"
            return Limit(column, bound, is_floor=self.at_most is None)
        given = self.model_dump(exclude_none=True)
        return next((Limit(name, given[name]) for name in LIMITS if name in given), None)

    @model_validator(mode="after")
    def _has_one(self) -> Self:
        given = self.model_dump(exclude_none=True).keys()
        bounds = given & {"at_most", "at_least"}
        if len(bounds) != bool(given & {"score", "score_change"}):
            raise ValueError(
                "limit a pipeline's `score` or `score_change` by one of `at_most` and `at_least`, "
                "as in {score_change: wer, at_most: 0.5}"
            )
        if len(given - bounds) != 1:
            raise ValueError(
                "give either `bits_per_weight` or `megabytes`, or one limit on quality: "
                f"{', '.join(LIMITS)}. To swap them, write --set 'search.budget={{kl: 0.05}}'"
            )
        return self


class Pareto(Section):
    bits_per_weight: Range | None = Field(None, description="The sizes to span: [low, high].")
    megabytes: Range | None = Field(None, description="The sizes to span: [low, high].")

    @model_validator(mode="after")
    def _has_one_range(self) -> Self:
        if self.bits_per_weight and self.megabytes:
            raise ValueError("give either `bits_per_weight` or `megabytes`")
        if (sizes := self.bits_per_weight or self.megabytes) and sizes[0] >= sizes[1]:
            raise ValueError("give the smaller size first, as in [4, 7]")
        return self


def _flag_or_section(value: object) -> object:
    return {} if value is True else None if value is False else value


class SearchConfig(Section):
    budget: Budget | None = Field(None, description="A size, or a limit on quality.")
    pareto: Annotated[
        Pareto | None, BeforeValidator(_flag_or_section, json_schema_input_type=Pareto | bool)
    ] = Field(None, description="Search size against quality: true, or a range of sizes.")
    point: Annotated[int, Field(ge=0), BeforeValidator(not_a_flag)] | None = Field(
        None, description="The point of pareto.csv to write as the package."
    )
    trials: Count = Field(20, description="How many complete and pruned trials to reach.")
    finals: Annotated[int, Field(ge=0), BeforeValidator(not_a_flag)] = Field(
        0, description="How many more packages to build by the full method, with other settings."
    )
    schemes: Annotated[list[SchemeName], Field(min_length=1)] | None = Field(
        None, description="The schemes to choose among; those that suit the target by default."
    )
    samples: Count | None = Field(None, description="How many samples a trial is scored on.")
    sampler: Annotated[str, one_of("sampler", SAMPLERS)] = Field(
        "tpe", description="Optuna's sampler."
    )
    space: Annotated[str, one_of("space", SPACES)] = Field(
        "knobs", description="Multipliers around the exact allocation, or a parameter per site."
    )
    pruning: bool = Field(True, description="Stop trials that fall behind the best one.")
    probes: bool = Field(True, description="Measure sensitivity where its estimate is doubtful.")
    storage: Storage | None = Field(None, description="The URL of a database that workers share.")
    study: Text = Field("quantlab", description="The study's name.")
    heartbeat: Count = Field(20, description="Seconds between a worker's signs of life.")

    @property
    def limit(self) -> Limit | None:
        return self.budget.limit if self.budget else None

    @model_validator(mode="after")
    def _has_one_goal(self) -> Self:
        if (self.budget is None) == (self.pareto is None):
            raise ValueError(
                "a search needs either a `budget`, such as {bits_per_weight: 5}, or `pareto`, "
                "and not both; --set search.budget=null removes a budget"
            )
        if self.finals and (self.pareto or self.limit):
            raise ValueError("`finals` need a budget of `bits_per_weight` or `megabytes`")
        if self.point is not None and self.pareto is None:
            raise ValueError("`point` chooses from a Pareto front, so it needs `pareto`")
        return self
