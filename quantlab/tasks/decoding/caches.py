"""Finding the inputs that are caches, and the output that renews each."""

from collections.abc import Collection, Iterable

from quantlab.mil.program import Function, Op
from quantlab.runtime.graph import MIXERS, PRODUCTS, downstream
from quantlab.runtime.model import Model
from quantlab.support.errors import InputError
from quantlab.tasks.calls import input_shape, signature
from quantlab.tasks.decoding.feeds import Cache
from quantlab.tasks.decoding.flow import weighted_ops
from quantlab.tasks.decoding.interface import DoubtError
from quantlab.tasks.names import Names


def find_caches(model: Model, names: Names, given: Collection[str] = ()) -> dict[str, Cache]:
    """A cache's elements reach its output unmixed. An output that is only the new slots comes
    from the same weights as what the graph itself joins to the cache. Inputs that are `given`
    have their values from elsewhere."""
    pairs = {name: output for name, output in names.caches.items() if name in model.inputs}
    for name, kind in model.inputs.items():
        is_taken = name in (*pairs, *given, names.tokens) or names.says_what_fills(name)
        is_flat = sum(size != 1 for size in kind.shape or ()) < 2
        if is_taken or is_flat or not kind.dtype.is_float:
            continue
        function = next(e.function for e in model.executors if name in e.function.inputs)
        if output := _renewing(model, function, name, pairs.values()):
            pairs[name] = output
    return {name: _cache(model, name, output, names) for name, output in pairs.items()}


def _renewing(model: Model, function: Function, name: str, taken: Collection[str]) -> str | None:
    holders = downstream(function, [name], stop=MIXERS)
    outputs = [o for o in model.outputs if o not in taken and o in function.block.outputs]
    shape, weighted = model.inputs[name].shape, set(weighted_ops(function))
    found = [o for o in outputs if o in holders and model.outputs[o].shape == shape]

    def makers(names: Iterable[str]) -> set[Op]:
        """The nearest products with a weight."""
        reached, nearest = set(names), set()
        for op in reversed(function.block.ops):
            if op.type != "shape" and not reached.isdisjoint(op.outputs):
                nearest |= {op} & weighted
                reached.update(() if op in weighted else op.reads())
        return nearest

    def attended_beside() -> set[Op]:
        """For a cache that is attended to alone: what its results are first joined with."""
        readers = [op for op in function.block.ops if not holders.isdisjoint(op.reads())]
        op = next((op for op in readers if op.type in PRODUCTS), None)
        own = makers(op.outputs if op else ())
        while op and op not in weighted and makers(op.outputs) == own:
            op = next((reader for reader, _ in function.consumers(op.output)), None)
        return makers(op.outputs) - own if op and op.type in ("add", "concat") else set()

    if not found and (joined := makers(holders) or attended_beside()):
        slots = [o for o in outputs if _slot_axis(model, name, o) is not None]
        found = [output for output in slots if makers([output]) == joined]
    return found[0] if len(found) == 1 else None


def _slot_axis(model: Model, cache: str, output: str) -> int | None:
    """The one axis along which an output differs from a cache, if there is one."""
    full, part = model.inputs[cache].shape or (), model.outputs[output].shape or ()
    axes = [axis for axis, pair in enumerate(zip(full, part, strict=False)) if pair[0] != pair[1]]
    return axes[0] if len(axes) == 1 and len(full) == len(part) else None


def _cache(model: Model, name: str, output: str, names: Names) -> Cache:
    if not model.inputs[name].is_fixed:
        raise InputError(
            f"the cache '{name}' of {model.package.path.name} grows from call to call, which "
            "quantlab cannot run; convert the model with caches of a fixed size."
        )
    axis = _slot_axis(model, name, output) if output in model.outputs else None
    if (
        axis is None
        and getattr(model.outputs.get(output), "shape", None) != model.inputs[name].shape
    ):
        problem = f"quantlab cannot tell how the output '{output}' fits the cache '{name}'"
        where = f"{model.package.path.name} {signature(model)}"
        raise DoubtError(f"{problem}: {where}.", {"caches": [name]}, names)
    return Cache(input_shape(model, name), output, axis)
