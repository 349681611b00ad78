"""Forecast a run's memory, refuse one that cannot fit, and give the store the rest.

A run holds its libraries, the working set of one layer, and the store. Only the store can shrink.
The factors below count the copies that each stage holds; `benchmarks/memory.py` checks them.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from quantlab.fitting.chain.steps import Step, resolve
from quantlab.fitting.methods.interface import LARGEST_PART
from quantlab.fitting.statistics.taps import MAX_INPUTS, find_taps
from quantlab.models.convert import DEFAULT_LENGTH, tensor_shapes
from quantlab.runs.recipe import RecipeFile
from quantlab.runs.recipe.schema import Recipe
from quantlab.runtime import store
from quantlab.runtime.recompute import LARGEST_BLOCK
from quantlab.runtime.tensors import free_gpu_bytes
from quantlab.support import memory
from quantlab.support.heap import releasing_freed
from quantlab.weights.schemes import parse_scheme
from quantlab.weights.sites import Survey

_LIBRARIES = 0.6e9
_STORE_OVERHEAD = 1.15
"""The allocator holds this much for each byte in the store."""

_RELEASE_FROM = 0.8
USUAL_SAMPLES = 32
_USUAL_SCHEMES = 6
_MOST_OUTPUTS = 2**18
"""Beyond the largest vocabulary, a layer is not run on a window of positions."""

Shape = tuple[int, int]


@dataclass(frozen=True)
class Extents:
    """In elements: all `weights`, the `largest` matrix, the most `inputs` and `outputs` of any, the
    sum of all `channels` in and out, and the `positions` of one sample."""

    weights: int
    largest: int
    inputs: int
    outputs: int
    channels: int
    positions: int

    @classmethod
    def of(cls, matrices: Sequence[Shape], products: Sequence[Shape], positions: int) -> "Extents":
        """`products` are the matrices that get a Hessian, and whose outputs are computed whole."""
        sizes, (rows, columns) = list(map(math.prod, matrices)), zip((1, 1), *products, strict=True)
        inputs, outputs = max(n for n in columns if n <= MAX_INPUTS), min(max(rows), _MOST_OUTPUTS)
        return cls(
            sum(sizes), max(sizes, default=1), inputs, outputs, sum(rows + columns), positions
        )


@dataclass(frozen=True)
class Needs:
    """In bytes: what is `fixed`, the `least` store that works, the `most` that is of use, and
    what the run adds to the `disk`. `chains` are the steps of its methods."""

    sizes: Extents
    chains: Sequence[Sequence[Step]]
    fixed: float
    least: float
    most: float
    disk: float
    device: str

    @property
    def room(self) -> float:
        return (memory.allowed_bytes(self.fixed + self.least) - self.fixed) / _STORE_OVERHEAD

    @property
    def peak(self) -> float:
        return self.fixed + min(self.most, self.room * _STORE_OVERHEAD)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """A GPU holds the working set and the store, so its free memory bounds the store too."""
        on_gpu = (free_gpu_bytes(self.device) - self.fixed) / _STORE_OVERHEAD
        room = min(self.room, max(on_gpu, self.least / _STORE_OVERHEAD))
        with store.bounded(room), releasing_freed(_RELEASE_FROM * self.peak):
            yield


def sizes_of(survey: Survey) -> Extents:
    """A sample has as many positions as the largest result of a weight has rows. A decoder that
    takes one token a call runs a window of them at once, so there are at least the usual number."""
    shapes = {s: (s.layout.rows, s.layout.columns) for s in survey.sites if s.is_weight}
    products, positions = [site for site in shapes if find_taps(site)], DEFAULT_LENGTH
    if widest := max(products, key=lambda site: site.layout.rows, default=None):
        for use in widest.uses:
            elements = math.prod(
                size or 1 for size in use.function.types[use.op.output].shape or ()
            )
            positions = max(positions, elements // widest.layout.rows)
    return Extents.of(list(shapes.values()), [shapes[site] for site in products], positions)


def needs_before_converting(file: RecipeFile) -> Needs:
    """`checked_needs` for a Hugging Face model, from the headers of its files."""
    recipe = file.recipe
    shapes = [shape for shape in tensor_shapes(str(recipe.model)).values() if len(shape) > 1]
    matrices = [(shape[0], math.prod(shape[1:])) for shape in shapes]
    products = [(shape[0], shape[1]) for shape in shapes if len(shape) == 2]
    schemes = [parse_scheme("int4" if recipe.search else recipe.quantize.scheme)]
    chains = [resolve(method, schemes, file.methods) for method in recipe.methods]
    # A `length` may count audio samples, which are no positions, so the usual one is taken.
    return checked_needs(recipe, Extents.of(matrices, products, DEFAULT_LENGTH), chains)


def checked_needs(recipe: Recipe, sizes: Extents, chains: Iterable[Sequence[Step]]) -> Needs:
    """Refuses a run that cannot fit, and names a lighter method if one would."""
    needs, remedy = _needs(recipe, sizes, list(chains)), ""
    for method in ("rtn", "gptq"):
        other = _needs(recipe.model_copy(update={"search": None}), sizes, [resolve(method, [])])
        if other.room * _STORE_OVERHEAD >= other.least and other.fixed < needs.fixed:
            remedy = f"use `quantize.method: {method}`{' with no search' * bool(recipe.search)}"
    memory.require(needs.fixed + needs.least, "this run", remedy)
    return needs


def _needs(recipe: Recipe, sizes: Extents, chains: Sequence[Sequence[Step]]) -> Needs:
    methods = {method.name for steps in chains for step in steps for method in step.methods}
    has_gradients = bool(recipe.search or methods & {"fisher", "tied", "awq", "distill"})
    has_gradients |= recipe.quantize.activations is not None
    weights, largest, hessian = sizes.weights, sizes.largest, sizes.inputs**2
    names = [recipe.quantize.scheme, *((recipe.search and recipe.search.schemes) or ())]
    # Rows that all share one table cannot be encoded in parts.
    is_whole = any(scheme.uses_tables and not scheme.group for scheme in map(parse_scheme, names))
    outputs, part = (
        4 * sizes.positions * sizes.outputs,
        min(largest, largest if is_whole else LARGEST_PART),
    )
    samples = (recipe.calibration and recipe.calibration.samples) or USUAL_SAMPLES
    live = 5 * samples * sizes.positions * sizes.inputs
    variants = 2 + len(recipe.baselines) + 3 * bool(recipe.search)
    # Each stage's working set, and all that it would keep if it could. The largest matrix is the
    # vocabulary's, whose Hessian is small, so the two do not add up.
    stages = [(10 * largest, 0)]
    if recipe.evaluate or recipe.calibration:
        stages.append((6 * largest + 3 * outputs, 4 * weights * variants))
    if methods - {"rtn"}:
        stages.append((max(14 * hessian, 8 * largest) + 24 * part, live + 2 * weights))
    if "upstream" in methods:
        stages.append((max(22 * hessian, 14 * largest) + 24 * part, 2 * live + 8 * weights))
    if has_gradients:
        saved = 6 * sizes.positions * sizes.channels
        stages.append((14 * largest + 4 * outputs + LARGEST_BLOCK, 8 * weights + saved))
    working = max(working for working, _ in stages)
    most = max(working + kept for working, kept in stages) - working
    least = min(most, 8 * min(largest, 2 * LARGEST_PART))
    # Codes take a byte a weight: those of each step, of each candidate, and of each package.
    copies = sum(len(steps) + 1 for steps in chains if methods - {"rtn"}) + variants
    copies += (len(recipe.search.schemes or ()) or _USUAL_SCHEMES) if recipe.search else 0
    return Needs(sizes, chains, _LIBRARIES + working, least, most, copies * weights, recipe.device)
