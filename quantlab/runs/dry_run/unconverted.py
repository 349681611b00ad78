"""A forecast for a large model that is not converted yet, from the shapes of its tensors."""

import time

import torch

from quantlab.models.convert import forecast_conversion, is_converted, is_hugging_face
from quantlab.runs.dry_run.costs import passes
from quantlab.runs.memory import Needs, needs_before_converting
from quantlab.runs.model import conversion_options
from quantlab.runs.recipe import RecipeFile
from quantlab.support.amounts import duration, size_text

LARGE = 3e8
"""A dry run converts a model with fewer weights, which takes under a minute, to check more."""


def forecast(file: RecipeFile) -> tuple[list[tuple[str, str]], float] | None:
    """The lines of a preview and the run's seconds, or None if the model should be opened."""
    recipe = file.recipe
    if not isinstance(recipe.model, str) or not is_hugging_face(recipe.model):
        return None
    needs, options = needs_before_converting(file), conversion_options(recipe)
    if needs.sizes.weights < LARGE or is_converted(recipe.model, **options):
        return None
    conversion, sizes = forecast_conversion(recipe.model, **options), needs.sizes
    seconds = passes(recipe, needs) * 2 * sizes.weights * sizes.positions / _operations_a_second()
    return [
        ("model", f"{recipe.model}, {sizes.weights:,} weights, not converted yet"),
        (
            "",
            "its rules, budget and data are checked once `quantlab convert` or the run converts it",
        ),
        *resources(needs, conversion.memory, conversion.disk),
        ("stages", f"all but the conversion: {duration(seconds)}"),
    ], seconds


def resources(needs: Needs, converting: int = 0, conversion: int = 0) -> list[tuple[str, str]]:
    peak, least = (size_text(max(n, converting)) for n in (needs.peak, needs.fixed + needs.least))
    return [
        ("memory", f"about {peak} at its peak; it needs at least {least}"),
        ("disk", f"about {size_text(needs.disk + conversion)} more, most of it in the cache"),
    ]


def _operations_a_second() -> float:
    x, weight = torch.ones(512, 2048), torch.ones(2048, 2048)
    times = []
    for _ in range(3):
        start = time.perf_counter()
        torch.nn.functional.linear(x, weight)
        times.append(time.perf_counter() - start)
    return 2 * x.numel() * len(weight) / min(times)
