"""What a recipe may say about the user's own pipeline."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator, WithJsonSchema

from quantlab.runs.recipe.fields import Count, Section, Text, one_of
from quantlab.search.goal import Limit
from quantlab.tasks.pipeline.settings import CALLS, IN_PYTHON, name_of, split_place


def _checked(function: object) -> object:
    if not callable(function):
        split_place(str(function))
    return function


Function = Annotated[
    str | Callable[..., Any],
    PlainValidator(_checked),
    PlainSerializer(lambda given: given if isinstance(given, str) else IN_PYTHON + name_of(given)),
    WithJsonSchema({"type": "string"}),
]


class PipelineConfig(Section):
    function: Function = Field(description="FILE.py:FUNCTION or MODULE:FUNCTION.")
    better: dict[Text, Annotated[str, one_of("direction", ("lower", "higher"))]] = Field(
        default_factory=dict,
        description="Which way each score is better. Reports list these first.",
    )
    calls: Count = Field(
        default=CALLS, description="How many calls of each part are kept for each sample."
    )

    def check_limit(self, limit: Limit) -> None:
        if limit.own_score is None:
            raise ValueError(
                f"a pipeline has no {limit.metric} of quantlab's to limit; name one of its own "
                "scores, as in {score_change: wer, at_most: 0.5}"
            )
        better = self.better.get(limit.own_score)
        if better == ("lower" if limit.is_floor else "higher"):
            raise ValueError(
                f"{better} is better for '{limit.own_score}', so limit it by "
                f"`{'at_most' if limit.is_floor else 'at_least'}`"
            )


def _function_alone(given: Any) -> Any:
    return given if isinstance(given, dict) else {"function": given}


Pipeline = Annotated[PipelineConfig, BeforeValidator(_function_alone, PipelineConfig | Text)]
