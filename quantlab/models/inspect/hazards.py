"""The warnings: things in a program that cost quality, size or speed, and were seldom meant."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from operator import attrgetter

import numpy as np

from quantlab.mil.program import Argument, Function, Op
from quantlab.models.inspect.report import Weight, named
from quantlab.support.amounts import counted, size_text
from quantlab.weights.schemes.palette import MIN_NEURAL_ENGINE_GROUP
from quantlab.weights.sites import Site
from quantlab.weights.sites.graph import MOVES, producer
from quantlab.weights.sites.stored import coding_op, known_value

LARGE = 2**20
"""A float weight of this many elements is worth a warning in any model."""

_LARGE_SHARE = 0.05
_FP16_MAX = 65504.0
_ADJUSTS = ("add", "cast", "clip", "maximum", "mul", "real_div", *MOVES)
_MAX_ADJUSTMENTS = 5
_SUMS = ("reduce_mean", "reduce_sum")
_GUIDANCE = "This is published guidance, not measured."
_uncast = partial(producer, through=["cast"])


def find_hazards(functions: Sequence[Function], weights: Sequence[Weight]) -> list[str]:
    return [
        *_quantized_tables(weights),
        *_multiplied_infinities(functions),
        *_unsafe_norms(functions),
        *_left_in_float(weights),
        *_stored_twice(weights),
        *_off_the_neural_engine(weights),
    ]


def _quantized_tables(weights: Sequence[Weight]) -> Iterator[str]:
    kinds = {
        "table": ("rotary table", "which blurs positions in every layer"),
        "fixed": ("fixed table", "which adds noise to an exact transform"),
        "router": ("router", "which sends tokens to other experts"),
        "mask": ("mask", "which can let hidden positions through"),
    }
    sites = [w.site for w in weights if w.site and w.site.is_compressed]
    for kind, (noun, harm) in kinds.items():
        if found := [site.name for site in sites if _kind(site) == kind]:
            yield (
                f"{counted(len(found), noun)} quantized like a weight ({named(found)}), {harm} "
                "and saves little. This is probably an accident; use float."
            )


def _kind(site: Site) -> str | None:
    if site.roles[0] == "router":
        return None if re.match(r"(u?int|lut)8|sparse", site.scheme) else "router"
    return "fixed" if site.reason else site.roles[0]


def _multiplied_infinities(functions: Sequence[Function]) -> Iterator[str]:
    found = [
        op.output
        for function in functions
        for op in function.ops
        if op.type == "mul"
        and any(
            _holds_infinity(function, op.argument(mask), function.types[op.output].dtype.name)
            and _can_be_zero(function, op.argument(factor))
            for mask, factor in ("xy", "yx")
        )
    ]
    if found:
        yield (
            f"an infinite mask is multiplied ({named(found)}): 0 times infinity is NaN, at the "
            "very positions that should pass. Use `select`, or a finite value such as -1e4."
        )


def _holds_infinity(function: Function, argument: Argument | None, dtype: str) -> bool:
    """Whether a value is made of constants alone, and one is infinite in the product's type."""
    pending, seen, largest = [argument], set(), 0.0
    while pending:
        source = pending.pop()
        op = producer(function, source)
        if op is None or op.is_constant:
            if op is None and isinstance(source, str):
                return False
            # Codes cannot hold an infinity, and decoding them is slow.
            is_plain = op is None or op.type in ("const", "constexpr_cast")
            values = known_value(function, source) if is_plain else None
            if values is not None and values.size and values.dtype.kind == "f":
                largest = max(largest, float(np.abs(values).max()))
        elif op not in seen:
            seen.add(op)
            parameters = {"select": "ab", "fill": ["value"], "fill_like": ["value"]}.get(op.type)
            if parameters is None and op.type not in (*MOVES, "band_part", "gather"):
                return False
            pending += [a for p in parameters or ("x", "values") for a in op.inputs.get(p, ())]
    return math.isinf(largest) or (dtype == "fp16" and largest > _FP16_MAX)


def _can_be_zero(function: Function, argument: Argument | None) -> bool:
    values = known_value(function, argument)
    return values is None or not values.all()


def find_norms(function: Function) -> dict[str, bool]:
    """Each norm that is spelt out in ops, by the name of its square, and whether it is unsafe."""
    norms = {}
    for op in function.ops:
        if op.type in ("rsqrt", "sqrt") or _exponent(function, op) in (0.5, -0.5):
            for total in _upstream(function, op, (*_SUMS, "reduce_sum_square")):
                square = _uncast(function, total.argument("x")) if total.type in _SUMS else total
                if square is not None and _is_square(function, square):
                    is_half = function.types[square.output].dtype.name == "fp16"
                    norms[square.output] = is_half and not _is_bounded(function, square)
    return norms


def _unsafe_norms(functions: Sequence[Function]) -> Iterator[str]:
    norms = [norm for function in functions for norm in find_norms(function).items()]
    if unsafe := [name for name, is_unsafe in norms if is_unsafe]:
        yield (
            f"{len(unsafe)} of {counted(len(norms), 'norm')} square{'s' * (len(unsafe) == 1)} in "
            f"fp16 ({named(unsafe)}), which overflows once a value passes 256. Divide by the "
            "largest magnitude first, as `quantlab convert` does."
        )


def _is_square(function: Function, op: Op) -> bool:
    is_own_product = op.type == "mul" and op.argument("x") == op.argument("y")
    return is_own_product or op.type.endswith("square") or _exponent(function, op) == 2


def _is_bounded(function: Function, square: Op) -> bool:
    """Whether what is squared was first divided by its own largest magnitude."""
    scaled = _uncast(function, square.argument("x"))
    if scaled is None:
        return False
    factors = [_uncast(function, scaled.argument(p)) for p in "xy" if scaled.type == "mul"]
    inverses = [op for op in factors if op is not None and op.type in ("inverse", "real_div")]
    for division in [scaled] if scaled.type == "real_div" else inverses:
        divisor = _uncast(function, division.argument("y") or division.argument("x"))
        maxima = [divisor, *_upstream(function, divisor, ["reduce_max"])] if divisor else []
        if any(op.type == "reduce_max" for op in maxima):
            return True
    return False


def _upstream(function: Function, op: Op, wanted: Sequence[str]) -> Iterator[Op]:
    """The ops of a `wanted` type that reach `op` through a few small adjustments."""
    level = {op: None}
    for _ in range(_MAX_ADJUSTMENTS):
        sources = (function.producers.get(name) for reader in level for name in reader.reads())
        found = dict.fromkeys(source for source in sources if source is not None)
        yield from (source for source in found if source.type in wanted)
        level = {source: None for source in found if source.type in _ADJUSTS}


def _exponent(function: Function, op: Op) -> float | None:
    value = known_value(function, op.argument("y")) if op.type == "pow" else None
    is_number = value is not None and value.size == 1 and value.dtype.kind in "fi"
    return float(value.item()) if value is not None and is_number else None


def _left_in_float(weights: Sequence[Weight]) -> Iterator[str]:
    sites = [w.site for w in weights if w.site and w.site.is_weight and w.bytes]
    total = sum(site.stored_bytes for site in sites)
    is_mixed = any(site.is_compressed for site in sites)
    found = [
        site
        for site in sorted(sites, key=lambda site: -site.stored_bytes)
        if not site.is_compressed
        and (site.layout.size >= LARGE or (is_mixed and site.stored_bytes >= _LARGE_SHARE * total))
    ]
    if found:
        size = sum(site.stored_bytes for site in found)
        yield (
            f"{counted(len(found), 'large weight')} left in float "
            f"({named([site.name for site in found])}): {size_text(size)}, or {size / total:.0%} "
            "of the weights. Eight bits would save half of that or more."
        )


def _stored_twice(weights: Sequence[Weight]) -> Iterator[str]:
    sites = [weight.site for weight in weights if weight.site]
    for site in sites:
        copies = {
            max(literals, key=lambda constant: constant.size).key: op.output
            for op in site.ops
            if (literals := list(op.literals()))
        }
        if len(copies) > 1:
            yield (
                f"a weight is stored {'twice' if len(copies) == 2 else f'{len(copies)} times'} "
                f"({named(list(copies.values()))}); quantlab writes it once when it quantizes it."
            )
    # With no values to compare, one name and type in two functions is the best evidence.
    unread = Counter(
        (site.ops[0].output, site.layout.shape, site.scheme)
        for site in sites
        if not all(constant.is_readable for constant in site.ops[0].literals())
    )
    if repeated := [name for (name, *_), count in unread.items() if count > 1]:
        yield (
            f"{counted(len(repeated), 'weight')} probably stored twice ({named(repeated)}): "
            "functions give the same name and shape to blobs at different offsets."
        )
    for embedding, head in lookalikes(weights):
        if _are_alike(embedding, head):
            yield (
                f"a tied weight is stored twice, as the embedding '{embedding.name}' and as the "
                f"head '{head.name}'; one copy would save {size_text(head.stored_bytes)}."
            )


def lookalikes(weights: Sequence[Weight]) -> list[tuple[Site, Site]]:
    """Each embedding with each head of the same rows and columns that is stored apart from it."""
    embeddings, heads = (
        [w.site for w in weights if w.site and w.shape and w.roles == (role,)]
        for role in ("embedding", "head")
    )
    size = attrgetter("layout.rows", "layout.columns")
    return [(a, b) for a, b in product(embeddings, heads) if size(a) == size(b)]


def _are_alike(first: Site, second: Site) -> bool:
    """Whether two matrices are the same but for rounding, going by a sample of their rows."""
    samples = []
    for site in (first, second):
        function, op = site.definitions[0]
        if (values := known_value(function, op.output)) is None:
            return False
        rows = site.layout.to_matrix(values)[:: max(1, site.layout.rows // 64)]
        samples.append(np.nan_to_num(rows, posinf=0, neginf=0).astype(np.float64).reshape(-1))
    a, b = samples
    return bool(a @ b > 0.95 * np.linalg.norm(a) * np.linalg.norm(b))


def _off_the_neural_engine(weights: Sequence[Weight]) -> Iterator[str]:
    reasons = {
        "with a scale per block, which is reported to leave the Neural Engine for the GPU": [
            w.name for w in weights if re.search(r"-b\d", w.scheme)
        ],
        "with a table followed by a scale, which is reported to abort on the Neural Engine": [
            w.name for w in weights if "-scaled" in w.scheme and _is_scaled_last(w.site)
        ],
        f"with a table for fewer than {MIN_NEURAL_ENGINE_GROUP} rows, which is reported to leave "
        "the Neural Engine": [w.name for w in weights if _group(w) < MIN_NEURAL_ENGINE_GROUP],
    }
    for reason, found in reasons.items():
        if found:
            yield f"{counted(len(found), 'weight')} ({named(found)}) {reason}. {_GUIDANCE}"


def _is_scaled_last(site: Site | None) -> bool:
    """Scaling the table itself, before the lookup, is the reported cure."""
    return site is not None and "scale" in coding_op(*site.definitions[0]).inputs


def _group(weight: Weight) -> float:
    return int(group[1]) if (group := re.search(r"-g(\d+)", weight.scheme)) else math.inf
