"""The algorithms that choose a weight's codes. They take matrices and do not depend on MIL.

To add a method, write a function of a `Layer` or a `Network` (see `interface`) and list it in
`METHODS`.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Literal

from quantlab.weights.schemes import Scheme

Kind = Literal["informs", "adjusts", "encodes", "own", "rescales", "prepares", "tunes"]
"""The first four take a layer. A method that `informs` adds statistics for a later one, one that
`adjusts` changes the matrix to encode, one that `encodes` chooses the codes, and a user's `own` may
do any of these. The last three take a network: one `rescales` the float model, one `prepares` it
for quantized activations and so is never undone for its weights' loss, and one `tunes` the encoded
model."""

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
    cost: float = 1 / 3
    version: int = 1

    @property
    def needs_data(self) -> bool:
        """True for all but plain rounding, which has no function."""
        return self.function is not None

    def __call__(self, given: Any) -> Any:
        if not isinstance(self.function, str):
            return given if self.function is None else self.function(given)
        return getattr(import_module(f"{__name__}.{self.name}"), self.function)(given)


METHODS = {
    method.name: method
    for method in (
        Method("rtn", "encodes", None, cost=0),
        Method("gptq", "encodes", "gptq", cost=2, version=2),
        Method("awq", "rescales", "scale_channels", version=2),
        Method("fisher", "informs", "weigh_by_loss", "weighted inputs", cost=2),
        Method("tied", "informs", "fit_both_uses", "lookups"),
        Method("upstream", "adjusts", "correct", "quantized inputs", version=2),
        Method("distill", "tunes", "distill", cost=1.5),
    )
}

BEST = "best"


def best_for(schemes: Iterable[Scheme]) -> list[str]:
    """The methods that are worth their time for these schemes; see docs/benchmarks.md."""
    if all(scheme.bits >= 8 for scheme in schemes):
        return ["fisher", "tied", "gptq"]
    return ["awq", "fisher", "tied", "upstream", "gptq", "distill"]
