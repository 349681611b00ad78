"""Turn a recipe's `search` into a goal over the sites that a search can judge."""

from dataclasses import replace

from quantlab.runs.data import RunData
from quantlab.runs.recipe.search import SearchConfig
from quantlab.runtime.graph import differentiable_ops
from quantlab.search.goal import Goal, front_between, within_limit, within_size
from quantlab.search.space import Space
from quantlab.support.errors import InputError, warn
from quantlab.tasks.data.samples import Dataset
from quantlab.weights.prepare import SitePartition
from quantlab.weights.schemes import Scheme


def make_goal(config: SearchConfig, space: Space) -> Goal:
    if config.limit:
        return within_limit(space, config.limit)
    if config.budget:
        bits, megabytes = config.budget.bits_per_weight, config.budget.megabytes or 0
        return within_size(space, space.bytes_at(bits) if bits else int(megabytes * 1e6))
    assert config.pareto
    sizes = [space.bytes_at(bits) for bits in config.pareto.bits_per_weight or ()]
    sizes += [int(megabytes * 1e6) for megabytes in config.pareto.megabytes or ()]
    return front_between(space, *(sizes or (0, space.largest_bytes)))


def fix_unjudged(
    partition: SitePartition, scheme: Scheme, data: RunData, calibration: Dataset, search: Dataset
) -> SitePartition:
    """Give `scheme` to the weights that get no gradient, which a search would take as harmless."""
    if missing := _called(calibration) - _called(search):
        warn(
            f"there are no search samples for the function '{min(missing)}', so trials do not "
            "measure it; give it as many files as the others."
        )
    named = [partition.package.stages[0].functions[name] for name in _called(calibration)]
    functions = set(named or [executor.function for executor in data.reference.executors])
    for samples in (calibration, search):
        functions = functions.difference(*data.task.uncalled(samples).values())
    judged = {op for function in functions for op in differentiable_ops(function)}
    unseen = [site for site in partition.free if judged.isdisjoint(use.op for use in site.uses)]
    if not unseen:
        return partition
    reason = "are in functions with no data, or reach a float output only through integers"
    if len(unseen) == len(partition.free):
        raise InputError(
            f"the search cannot judge any weight, as all {reason}; remove `search` and choose "
            "one `quantize.scheme`."
        )
    warn(
        f"the search cannot judge the {len(unseen)} weight(s) that {reason}, so they take "
        f"`quantize.scheme`, {scheme.name}."
    )
    return replace(
        partition,
        fixed={**dict.fromkeys(unseen, scheme), **partition.fixed},
        free=tuple(site for site in partition.free if site not in unseen),
    )


def _called(data: Dataset) -> set[str]:
    return {function for sample in data.samples for function in sample.parts}
