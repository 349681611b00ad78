"""Reading a decoder's `Interface` from its graphs."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from quantlab.mil.program import Function
from quantlab.runtime.graph import reads, upstream
from quantlab.runtime.model import Model
from quantlab.runtime.stateless import stateless
from quantlab.support.errors import InputError, warn
from quantlab.tasks.calls import input_shape, signature
from quantlab.tasks.decoding.caches import find_caches
from quantlab.tasks.decoding.chain import Member, find_chain, link
from quantlab.tasks.decoding.feeds import Constant, Extent, Feed, Given, Link, Tokens
from quantlab.tasks.decoding.flow import Flow
from quantlab.tasks.decoding.interface import DoubtError, Interface, Logits, Part, quoted
from quantlab.tasks.decoding.lengths import Fit, fit
from quantlab.tasks.decoding.logits import find_tokens_and_logits
from quantlab.tasks.decoding.meanings import Puzzle, UnsolvedError
from quantlab.tasks.decoding.sizes import extent, sizes, token_axis
from quantlab.tasks.decoding.sliding import with_windows
from quantlab.tasks.names import Names

FLEXIBLE_WINDOW = 512
"""The default window of a third-party package that takes many lengths, as far as it allows."""


def find_interface(
    model: Model, names: Names | None = None, given: Collection[str] = ()
) -> Interface:
    """`given` are inputs that the caller has values for. No weight is read."""
    names = names or Names()
    if model.parts:
        members = find_chain(model, names)
    elif names.parts:
        raise InputError("the model is one package; remove `interface.parts`.")
    else:
        names.check(model)
        members = [Member("", model, find_caches(model, names, given))]
    names.check(*(member.model for member in members))
    carriers, logits = _carriers(members, names, given)
    counts, takes_one = _counts(members, carriers, logits, names)
    results = [
        *([feed.output] for _, feed in carriers[1:] if isinstance(feed, Link)),
        logits.pieces,
    ]
    puzzles = [
        _puzzle(member, dict([carrier]), needed, counts, names, given)
        for member, carrier, needed in zip(members, carriers, results, strict=True)
    ]

    def parts(feeds: Sequence[Mapping[str, Feed]]) -> list[Part]:
        return [
            Part(m.name, m.model.function, {n: own[n] for n in m.model.inputs if n in own}, is_one)
            for m, own, is_one in zip(members, feeds, takes_one, strict=True)
        ]

    try:
        found = fit(puzzles, counts)
    except UnsolvedError as error:
        known = [error.feeds if own is error.puzzle else own.known for own in puzzles]
        raise _unsolved(error, names, parts(known)) from None
    for puzzle, solution in zip(puzzles, found.solutions, strict=True):
        if untraced := puzzle.untraced(solution):
            warn(
                f"quantlab cannot follow the caches and masks that lead to the "
                f"{untraced[0].attentions[0]} of {puzzle.model.package.path.name}, so how that "
                "is fed is tested only on a few logits."
            )
    plain = parts([solution.feeds for solution in found.solutions])
    return Interface(
        with_windows(model.package, plain, found, names),
        logits,
        found.counts,
        found.length,
        _window(model, found),
        found.resumes,
        found.kept,
    )


def _carriers(
    members: Sequence[Member], names: Names, given: Collection[str]
) -> tuple[list[tuple[str, Tokens | Link]], Logits]:
    """The input through which the tokens reach each part, and the logits."""
    first, last = members[0], members[-1]
    links = [(str(b.hidden), link(a, b, names)) for a, b in pairwise(members)]
    taken = [*given, *first.caches, *(cache.output for cache in last.caches.values())]
    count = _allowed(last.model, *links[-1])[-1] if links else None
    tokens, logits = find_tokens_and_logits(first.model, last.model, names, taken, count)
    own = extent(first.model, tokens, token_axis(first.model, tokens))
    if not own.shape or set(own.of(1)) != {1}:
        raise InputError(
            f"'{tokens}' of {first.model.package.path.name} takes several sequences at once, "
            "which quantlab cannot score; convert the model with a batch of one."
        )
    return [(tokens, Tokens(own)), *links], logits


def _allowed(model: Model, name: str, feed: Tokens | Link) -> Sequence[int]:
    return [1] if feed.extent.axis is None else sizes(model, name)[feed.extent.axis]


def _counts(
    members: Sequence[Member],
    carriers: Sequence[tuple[str, Tokens | Link]],
    logits: Logits,
    names: Names,
) -> tuple[Sequence[int], list[bool]]:
    """The tokens per call that all parts allow, and which parts are called for each token."""
    allowed = [_allowed(m.model, *carrier) for m, carrier in zip(members, carriers, strict=True)]
    last = members[-1].model
    where = f"{last.package.path.name} {signature(last)}"
    if None in logits.pieces.values():
        allowed[-1] = [1] * (1 in allowed[-1])
    has_caches = any(member.caches or member.model.states for member in members)
    if not allowed[-1] or (not has_caches and all(own[-1] == 1 for own in allowed)):
        if _allowed(last, *carriers[-1])[-1] == 1:
            problem = f"quantlab cannot tell which of its inputs are caches: {where}."
            floats = [name for name, kind in last.inputs.items() if kind.dtype.is_float]
            raise DoubtError(problem, {"caches": floats or ["?"]}, names)
        raise InputError(
            f"scoring needs logits for every token of a call, but {where}. If the package has a "
            "function that takes one token, choose that with `function` or --function."
        )
    layers = [
        own for own, member in zip(allowed, members, strict=True) if member.attends
    ] or allowed
    counts = (
        layers[0] if len(layers) == 1 else [n for n in layers[0] if all(n in o for o in layers)]
    )
    takes_one = [list(own[:2]) == [1] and bool(counts) and counts[-1] > 1 for own in allowed]
    rest = [own for own, is_one in zip(allowed, takes_one, strict=True) if not is_one]
    if len(members) > 1 and not (counts := [n for n in counts if all(n in own for own in rest)]):
        raise InputError(
            f"the parts {quoted([member.name for member in members])} take different numbers of "
            "tokens a call; name those that belong together under `interface.parts`."
        )
    return counts, takes_one


def _puzzle(
    member: Member,
    carrier: Mapping[str, Feed],
    results: Collection[str],
    counts: Sequence[int],
    names: Names,
    given: Collection[str],
) -> Puzzle:
    model = member.model
    known: dict[str, Feed] = {name: Given(input_shape(model, name)) for name in given}
    known |= {**carrier, **member.caches}
    renewing = {name: cache.output for name, cache in member.caches.items()}
    used, flows = {*results, *renewing.values()}, list[Flow]()
    for executor in reversed(model.executors):
        pure = stateless(executor.function)
        inputs = pure.function.inputs
        # In a pipeline, all that an earlier stage made counts as the tokens' values.
        fresh = [n for n in inputs if n in carrier or n not in {*model.inputs, *pure.carried}]
        carried = {n: o for n, o in renewing.items() if n in inputs and o in pure.function.types}
        flows.insert(0, Flow(pure.function, fresh, {**carried, **pure.carried}, given))
        used |= upstream(
            pure.function, [*used, *pure.carried.values(), *_state_reads(pure.function)]
        )
    for name in [name for name in model.inputs if name not in known]:
        allowed = sizes(model, name)
        axes = [axis for axis, own in enumerate(allowed) if len(own) > 1 and counts[-1] in own]
        if name in names.constants:
            known[name] = Constant(
                extent(model, name, max(axes, default=None)), names.constants[name]
            )
        elif name not in used:
            known[name] = Constant(
                Extent(input_shape(model, name)), 0, "as the logits do not use it"
            )
    return Puzzle(model, flows, known, names)


def _state_reads(function: Function) -> Iterator[str]:
    """What the ops that write a state, perhaps within a branch, read."""
    for op in function.block.ops:
        if any(inner.type == "write_state" for inner in op.walk()):
            yield from reads(op)


def _window(model: Model, found: Fit) -> int:
    is_whole = found.counts[-1] >= found.length and len(found.counts) > 1
    if not is_whole or "quantlab.task" in model.package.metadata:
        return found.length
    lengths = (count for count in found.counts if count > 1)
    return min(lengths, key=lambda count: abs(count - FLEXIBLE_WINDOW))


def _unsolved(error: UnsolvedError, names: Names, parts: Sequence[Part]) -> InputError:
    model, inputs = error.puzzle.model, list(error.inputs)
    title, reason = model.package.path.name, error.fault and error.fault.text
    if not inputs:
        return InputError(f"{title} cannot be scored as a language model: {reason}.")
    if all(map(names.says_what_fills, inputs)):
        why = reason or "it does not suit their shapes, or the tables that they look up"
        problem = f"what `interface` says of {quoted(inputs)} does not fit {title}: {why}."
    else:
        types = ", ".join(f"'{name}' ({model.inputs[name]})" for name in inputs)
        unknown = (
            "it is no position, mask or cache, and quantlab cannot supply values that an app "
            "computes, such as embeddings or rotary angles"
        )
        why = f"however it is fed, {reason}" if reason else unknown
        problem = f"quantlab cannot tell what {title} takes as {types}: {why}."
    wide = [name for name in inputs if token_axis(model, name) is not None]
    blanks: dict[str, Sequence[str]] = {"masks": wide} if wide else {}
    blanks |= {} if reason else {"constants": inputs}
    if not blanks or not all(model.inputs[name].dtype.is_float for name in inputs):
        blanks["positions"] = ()
    settled = [
        replace(p, feeds={n: f for n, f in p.feeds.items() if n not in inputs}) for p in parts
    ]
    return DoubtError(problem, blanks, names, settled)
