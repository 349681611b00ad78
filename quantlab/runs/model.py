"""The first stage of a run: open the float model, and apply the recipe's rules to its weights."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from quantlab.fitting.activations.eligible import Eligible
from quantlab.fitting.chain.steps import Step, label, resolve
from quantlab.mil.dtypes import DTYPES
from quantlab.mil.package import Package
from quantlab.mil.repair import Repair, repair
from quantlab.models.convert import CONVERTERS, check_fusing, is_hugging_face, open_model
from quantlab.runs.activations import eligible_ops, raised_for_pairs
from quantlab.runs.given_plan import with_matched_plan
from quantlab.runs.goals import make_goal
from quantlab.runs.recipe import RecipeFile
from quantlab.runs.recipe.schema import Convert, Quantize, Recipe
from quantlab.search.goal import BudgetError
from quantlab.search.space import make_space
from quantlab.support.errors import warn
from quantlab.tasks import implied_task
from quantlab.weights.prepare import SitePartition, divide, prepare, with_rotation
from quantlab.weights.schemes import Scheme, parse_scheme
from quantlab.weights.schemes.targets import search_schemes


@dataclass(frozen=True)
class FloatModel:
    """`source` is the package as it was given, or as the options in `convert` made it.
    `quantize` is the recipe's section, with any plan spelt out by site.

    `repaired` is the same model after `repairs`, and all else is made from it. The free sites of
    `partition` may take `schemes`. `chains` holds the steps of each method, the recipe's own first,
    and `baselines` the partition for each baseline scheme. `eligible` are the ops that could take
    quantized activations, if the recipe asks for those.
    """

    source: Package
    convert: Convert | None
    quantize: Quantize
    repaired: Package
    repairs: Sequence[Repair]
    partition: SitePartition
    schemes: Sequence[Scheme]
    chains: Mapping[str, Sequence[Step]]
    baselines: Mapping[Scheme, SitePartition]
    eligible: Sequence[Eligible] = ()


def open_float_model(file: RecipeFile) -> FloatModel:
    recipe, os, protect = file.recipe, file.recipe.target.os_number, file.recipe.quantize.protect
    source, convert = open_source(recipe)
    if convert and not file.has_first_defaults:
        check_fusing(bool(convert.fused_attention), source.os)
    file.check_parts(source.parts)
    repaired, repairs = repair(source) if recipe.repairs else (source, [])
    file = with_matched_plan(file, repaired)
    raised = raised_for_pairs(repaired) if recipe.quantize.activations and not os else repaired
    schemes = _schemes(file, raised)
    partition = prepare(raised, schemes, file.rules, os, protect)
    if recipe.quantize.rotate:
        partition = with_rotation(partition, file.rules, protect)
    narrowed = (scheme for rule in partition.limits.values() for scheme in rule.schemes)
    used = [*schemes, *narrowed, *partition.fixed.values()]
    chains = {label(method): resolve(method, used, file.methods) for method in recipe.methods}
    baselines = {
        scheme: prepare(raised, [scheme], [], os, protect)
        for scheme in (parse_scheme(b.scheme) for b in recipe.baselines if b.scheme)
    }
    eligible = eligible_ops(file, partition) if recipe.quantize.activations else ()
    return FloatModel(
        source,
        convert,
        file.recipe.quantize,
        repaired,
        repairs,
        partition,
        schemes,
        chains,
        baselines,
        eligible,
    )


def conversion_options(recipe: Recipe) -> dict[str, Any]:
    """The arguments of `open_model` for a Hugging Face model."""
    task = recipe.task or (implied_task(recipe.sources[0]) if recipe.sources else None)
    given = (recipe.convert or Convert()).model_dump(exclude_none=True)
    return given | {"os": recipe.target.os_number, "task": task, "is_task_implied": not recipe.task}


def open_source(recipe: Recipe) -> tuple[Package, Convert | None]:
    """The model, and the options that it was converted with."""
    given, os = (recipe.convert or Convert()).model_dump(exclude_none=True), recipe.target.os_number
    options = {"fused_attention": given.get("fused_attention", False)} if recipe.converts else {}
    if not is_hugging_face(recipe.model):
        if ignored := ", ".join(given.keys() - options.keys()):
            warn(f"`convert` is ignored for {ignored}, as the model is not from Hugging Face.")
        return open_model(recipe.model, **options, os=os), Convert(**options) if options else None
    source = open_model(recipe.model, **conversion_options(recipe))
    converter = CONVERTERS.get(source.metadata.get("quantlab.task", ""))
    defaults = {k: v for k, v in converter.options.items() if v is not None} if converter else {}
    return source, Convert.model_validate(defaults | options | given)


def _schemes(file: RecipeFile, source: Package) -> list[Scheme]:
    recipe, search = file.recipe, file.recipe.search
    own = parse_scheme(recipe.quantize.scheme)
    if search is None:
        return [own]
    if search.schemes is not None:
        return [parse_scheme(name) for name in dict.fromkeys(search.schemes)]

    def suiting(os: int | None) -> list[Scheme]:
        return list(dict.fromkeys([*search_schemes(os, recipe.target.compute), own]))

    asked = [own, *(s for rule in file.rules for s in (rule.scheme, *rule.schemes) if s)]
    os = max(source.os, *(scheme.min_os(DTYPES["fp16"]) for scheme in asked))
    if recipe.target.os is None and os < 18:
        # The package keeps its OS unless the budget would force one table on a whole weight.
        with suppress(BudgetError):
            affine = [s for s in suiting(os) if s == own or not s.uses_tables]
            make_goal(
                search, make_space(divide(source, file.rules, recipe.quantize.protect), affine)
            )
            return suiting(os)
    return suiting(recipe.target.os_number)
