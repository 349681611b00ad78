"""The defaults of format 1, which a run that was made with them keeps."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from pydantic import BaseModel

from quantlab.runs.recipe import RecipeFile
from quantlab.runs.recipe.schema import Convert
from quantlab.support.errors import warn

ADDED_KEYS = {
    "convert.fused_attention": True,
    "repair": False,
    "calibration.bos": False,
    "quantize.protect": False,
    "quantize.rotate": False,
    "quantize.shrinkage": False,
    "quantize.unsigned_codes": False,
}
"""Keys that format 1 lacked, and the values that give its behaviour. A run's record leaves out a
key at such a value, so that it equals the record of the same run in format 1."""

_FIRST_DEFAULTS = ADDED_KEYS | {"quantize.negative_scales": True}

FIRST_HEADERS = (
    "# Resolved by quantlab. Running this file repeats the run.",
    "# Written by quantlab. Running this file repeats the sweep.",
)
"""How the `recipe.yaml` of a run or a sweep began in format 1."""

_Section = TypeVar("_Section", bound=BaseModel)


def with_first_defaults(file: RecipeFile) -> RecipeFile:
    """The recipe with those values for the keys that it leaves out."""
    recipe = file.recipe
    if recipe.converts:
        recipe = recipe.model_copy(update={"convert": recipe.convert or Convert()})
    return replace(file, recipe=_filled(recipe, _FIRST_DEFAULTS), has_first_defaults=True)


def warn_of_first_defaults(file: RecipeFile) -> None:
    if file.has_first_defaults:
        warn(
            "this run was first made in format 1, so it keeps that format's defaults, which its "
            "recipe.yaml lists. For today's, run your own recipe in another folder."
        )


def _filled(section: _Section, values: Mapping[str, Any]) -> _Section:
    for key, value in values.items():
        name, _, rest = key.partition(".")
        if rest and (inner := getattr(section, name)) is not None:
            section = section.model_copy(update={name: _filled(inner, {rest: value})})
        elif not rest and name not in section.model_fields_set:
            section = section.model_copy(update={name: value})
    return section
