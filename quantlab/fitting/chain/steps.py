"""Check a recipe's list of methods, and split it into steps that are validated one by one."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from quantlab.fitting.methods import BEST, METHODS, Method, best_for
from quantlab.support.errors import InputError, unknown
from quantlab.weights.schemes import Scheme, grid_name

OwnMethods = Mapping[str, Callable[[Any], Any]]
"""A user's functions of a `Layer`, by the names that a recipe may list."""


@dataclass(frozen=True)
class Step:
    """One method of the whole model, or the methods that each layer goes through in one pass."""

    methods: tuple[Method, ...]

    @property
    def name(self) -> str:
        return "+".join(method.name for method in self.methods)

    @property
    def kind(self) -> str:
        return self.methods[-1].kind

    @property
    def needs(self) -> set[str]:
        return {method.need for method in self.methods if method.need}

    @property
    def needs_data(self) -> bool:
        return any(method.needs_data for method in self.methods)

    @property
    def cost(self) -> float:
        """The rough time of the step, in forward passes over the calibration samples."""
        return sum(method.cost for method in self.methods)

    @property
    def identity(self) -> list[tuple[str, int]] | None:
        """None if it holds a user's method, whose code may have changed under its name."""
        if any(method.kind == "own" for method in self.methods):
            return None
        return [(method.name, method.version) for method in self.methods]


ROUNDING = Step((METHODS["rtn"],))


def label(names: str | Sequence[str]) -> str:
    return names if isinstance(names, str) else "+".join(names)


def checked_methods(own: OwnMethods) -> OwnMethods:
    if not isinstance(own, Mapping) or not all(map(callable, own.values())):
        raise InputError("`methods` must map names to functions, as in {'clip': clip}.")
    if taken := [name for name in own if str(name).lower() in (*METHODS, BEST)]:
        raise InputError(f"quantlab has a method named '{taken[0]}'; give yours another name.")
    return own


def resolve(
    names: str | Sequence[str], schemes: Iterable[Scheme], own: OwnMethods | None = None
) -> list[Step]:
    """The steps of one method or a list of them, for a plan with these schemes."""
    known = METHODS | {name: Method(name, "own", f) for name, f in (own or {}).items()}
    listed, schemes = [names] if isinstance(names, str) else names, list(schemes)
    best = best_for(schemes)
    steps: list[Step] = []
    pending: list[Method] = []

    def close() -> None:
        if pending and (last := pending[-1]).kind == "informs":
            raise InputError(
                f"{last.name} must be followed by a method that chooses codes, as in "
                f"[{last.name}, gptq]."
            )
        steps.extend([Step(tuple(pending))] if pending else [])
        pending.clear()

    for name in (part for each in listed for part in (best if each == BEST else [each])):
        if name not in known:
            raise InputError(
                f"{unknown('method', name, [*known, BEST])} A method of your own is passed to "
                "quantlab.run, as `methods`."
            )
        method = known[name]
        if method.kind == "rescales":
            if steps:
                raise InputError(f"{name} changes the float weights, so list it first, and once.")
            steps.append(Step((method,)))
        elif method.kind == "tunes":
            close()
            steps.append(Step((method,)))
        else:
            pending.append(method)
            if method.kind == "encodes":
                close()
    close()
    for scheme in schemes:
        if scheme.has_codes and any(step.needs_data for step in steps):
            grid_name(scheme)  # Refuses a scheme that has no grid, before any long work.
    return steps


def candidate_step(steps: Sequence[Step]) -> Step:
    """The part of a chain whose codes for one site do not depend on any other site's."""
    for step in steps:
        local = tuple(m for m in step.methods if m.kind != "own" and m.need != "quantized inputs")
        if local and local[-1].kind == "encodes":
            return Step(local)
    return ROUNDING


def is_single_pass(steps: Sequence[Step]) -> bool:
    """Whether the chain is one method, such as `gptq`, whose candidates are its final codes."""
    return len(steps) == len(steps[0].methods) == 1 and candidate_step(steps) == steps[0]
