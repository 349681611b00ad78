"""Data-free `lut4-g16` on three blocks of SmolLM2-135M, beside coremltools' k-means."""

import time
from collections.abc import Callable
from statistics import median

import numpy as np
from coremltools.optimize.coreml._quantization_passes import palettize_weights
from measuring import SMOLLM2

from quantlab.models.convert import open_model
from quantlab.weights.schemes.palette import Palette, PaletteCodes
from quantlab.weights.sites import survey

BLOCKS = (0, 14, 29)
GROUP = 16
ROUNDS = 3


def ours(weight: np.ndarray, importance: np.ndarray | None = None) -> PaletteCodes:
    return Palette(4, GROUP).encode(weight, len(weight) // GROUP, importance)


def weighted(weight: np.ndarray) -> PaletteCodes:
    return ours(weight, np.random.default_rng(0).lognormal(size=weight.shape[1]))


def theirs(weight: np.ndarray) -> PaletteCodes:
    """What `palettize_weights` calls for each weight, without its loading and converting."""
    found = palettize_weights.blockwise_compress(weight, "KMEANS", 4, [GROUP, 0])
    return PaletteCodes(found.indices, found.lut.reshape(-1, 16))


def measure(
    encode: Callable[[np.ndarray], PaletteCodes], weights: list[np.ndarray]
) -> tuple[float, np.ndarray]:
    """CPU seconds, and each weight's squared error."""
    start = time.process_time()
    encoded = [encode(weight) for weight in weights]
    seconds = time.process_time() - start
    pairs = zip(encoded, weights, strict=True)
    return seconds, np.array([np.square(e.decode() - w, dtype=float).sum() for e, w in pairs])


def main() -> None:
    sites = survey(open_model(SMOLLM2)).sites
    weights = [
        np.array(s.matrix()) for s in sites if any(f"_layers_{b}_" in s.name for b in BLOCKS)
    ]
    print(f"{len(weights)} matrices, {sum(w.size for w in weights):,} weights")
    rounds = [measure(ours, weights) for _ in range(ROUNDS)]
    seconds, errors = median(cost for cost, _ in rounds), rounds[0][1]
    peer_seconds, peer_errors = measure(theirs, weights)
    print(f"quantlab: {seconds:.2f} CPU s (median of {ROUNDS}); coremltools: {peer_seconds:.2f}")
    print(f"quantlab with an importance for each input: {measure(weighted, weights)[0]:.2f} CPU s")
    print(f"coremltools takes {peer_seconds / seconds:.1f} times the CPU time")
    print(
        f"quantlab has {errors.sum() / peer_errors.sum():.4f} times its squared error, and "
        f"{(errors / peer_errors).max():.5f} times on its worst matrix"
    )


if __name__ == "__main__":
    main()
