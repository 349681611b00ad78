"""The constants of the built-in methods that a search's finals may vary."""

from dataclasses import dataclass, field, fields


def _setting(method: str, low: float, high: float) -> float:
    return field(default=1.0, metadata={"method": method, "range": (low, high)})


@dataclass(frozen=True)
class Settings:
    """Each is a factor on a method's own value.

    `damping` scales what `fisher` adds to a Hessian's diagonal, and `coupling` its trust in the
    correlation of rows. `correction` scales the change that `upstream` makes to a weight, and
    `rate` the learning rates of `distill`.
    """

    damping: float = _setting("fisher", 0.25, 4)
    coupling: float = _setting("fisher", 0.3, 1.2)
    correction: float = _setting("upstream", 0.6, 1.4)
    rate: float = _setting("distill", 0.25, 4)


def ranges(methods: set[str]) -> dict[str, tuple[float, float]]:
    """Those of the settings that these methods read."""
    return {
        f.name: f.metadata["range"] for f in fields(Settings) if f.metadata["method"] in methods
    }
