"""The Optuna samplers that a recipe may name. Optuna is imported only when one is made."""

from typing import Any

_RANDOM_TRIALS = 8

SAMPLERS: dict[str, tuple[str, dict[str, int]]] = {
    "tpe": ("TPESampler", {"n_startup_trials": _RANDOM_TRIALS}),
    "gp": ("GPSampler", {"n_startup_trials": _RANDOM_TRIALS}),
    "nsga2": ("NSGAIISampler", {"population_size": _RANDOM_TRIALS}),
    "random": ("RandomSampler", {}),
}


def make_sampler(name: str, seed: int) -> Any:
    from optuna import samplers

    kind, options = SAMPLERS[name]
    return getattr(samplers, kind)(seed=seed, **options)
