"""How a weight's codes are chosen. Matrices go in and codes come out; nothing here knows MIL.

A method is a function of a `Layer` or of a `Network` (see `interface`), and a line in `METHODS`.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Literal

from quantlab.weights.schemes import Scheme
from quantlab.weights.schemes.affine import Affine
from quantlab.weights.schemes.palette import Palette

Kind = Literal["rescales", "informs", "encodes", "tunes", "own"]
"""A method that `informs` prepares each layer for the one that `encodes` it, and a user's `own`
may do either. One that `rescales` the float model or `tunes` the encoded one takes a network."""

Need = Literal["weighted inputs", "lookups", "quantized inputs"]


@dataclass(frozen=True)
class Method:
    """`function` is a callable, or the name of one in the module of this package that has the
    method's name, which is imported on use because it needs torch.

    `need` is an extra statistic that calibration must gather for the method. `cost` is its rough
    time in forward passes over the calibration samples, as measured on language models. Raise
    `version` when the same input would give other codes.
    """

    name: str
    kind: Kind
    function: str | Callable[[Any], Any] | None
    need: Need | None = None
    needs_data: bool = True
    cost: float = 1 / 3
    version: int = 1

    def __call__(self, given: Any) -> Any:
        if not isinstance(self.function, str):
            return given if self.function is None else self.function(given)
        return getattr(import_module(f"{__name__}.{self.name}"), self.function)(given)


METHODS = {
    method.name: method
    for method in (
        Method("rtn", "encodes", None, needs_data=False, cost=0),
        Method("gptq", "encodes", "gptq", cost=2, version=2),
        Method("awq", "rescales", "scale_channels"),
        Method("fisher", "informs", "weigh_by_loss", "weighted inputs", cost=2),
        Method("tied", "informs", "fit_both_uses", "lookups"),
        Method("upstream", "informs", "correct", "quantized inputs"),
        Method("distill", "tunes", "distill", cost=1.5),
    )
}

BEST = "best"


def best_for(schemes: Iterable[Scheme]) -> list[str]:
    """The methods that pay for a plan with these schemes, as docs/benchmarks.md measures."""
    coarse = [s for s in schemes if isinstance(s, Affine | Palette) and s.bits < 8]
    if not coarse:
        return ["fisher", "tied", "gptq"]
    return ["awq", "fisher", "tied", "upstream", "gptq", "distill"]
