"""What was decided for a model's activations, and putting that into a package."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass

from quantlab.fitting.activations.eligible import Eligible
from quantlab.fitting.activations.placement import place
from quantlab.mil.insert import Readers, Variable
from quantlab.mil.package import Package
from quantlab.mil.pairs import Pair, op_name, record_reasons, with_pairs
from quantlab.mil.parts import joined


@dataclass(frozen=True)
class Choice:
    """A variable's `pair`, or the `reason` that it has none. `cost` is its estimated loss."""

    pair: Pair | None
    cost: float | None = None
    reason: str | None = None


@dataclass(frozen=True)
class ActivationPlan:
    """`loss` is what the pairs add on calibration samples, if that was measured."""

    ops: Sequence[Eligible]
    choices: Mapping[Variable, Choice]
    loss: float | None = None

    def reason(self, op: Eligible) -> str | None:
        """Why an op's inputs stay in float, if they do."""
        return op.reason or next(filter(None, (self.choices[v].reason for v in op.inputs)), None)

    def readers(self, package: Package) -> Readers:
        return place(package, self.ops, {v for v, own in self.choices.items() if not own.pair})

    def applied(self, package: Package) -> Package:
        """`package` may have other weights than the one that the plan was made for."""
        pairs = {variable: own.pair for variable, own in self.choices.items() if own.pair}
        paired, functions = with_pairs(package, self.readers(package), pairs), package.functions
        parts = {}
        for name, part in package.parts.items():
            own, reasons = part.functions, {}
            for op in self.ops:
                if (function := functions[op.key[0]]) in own and (reason := self.reason(op)):
                    reasons[op_name(own, function, function.producers[op.key[1]])] = reason
            parts[name] = Package(part.path, deepcopy(paired.parts[name].spec), part.blobs)
            record_reasons(parts[name], reasons)
        return joined(parts)
