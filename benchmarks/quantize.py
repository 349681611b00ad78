"""Data-free int8 of SmolLM2-135M as a whole process, beside coremltools; then their weights."""

import tempfile
from pathlib import Path
from statistics import median

from measuring import SMOLLM2, cost_of_python

ROUNDS = 3

COREMLTOOLS = """
import sys
import coremltools as ct
import coremltools.optimize.coreml as cto

model = ct.models.MLModel(sys.argv[1], skip_model_load=True)
config = cto.OptimizationConfig(cto.OpLinearQuantizerConfig(mode="linear_symmetric", dtype="int8"))
cto.linear_quantize_weights(model, config).save(sys.argv[2])
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        source, ours, theirs = (
            Path(scratch, f"{n}.mlpackage") for n in ("float", "ours", "theirs")
        )
        cost_of_python("-m", "quantlab", "convert", SMOLLM2, "--out", source)
        ratios = []
        for _ in range(ROUNDS):
            own = cost_of_python(
                "-m", "quantlab", "quantize", source, "--scheme", "int8", "--out", ours, "--force"
            )
            peer = cost_of_python("-c", COREMLTOOLS, source, theirs)
            print(f"quantlab: {own}; coremltools: {peer}")
            ratios.append(peer.cpu_seconds / own.cpu_seconds)
        print(f"coremltools takes {median(ratios):.1f} times the CPU time (median of {ROUNDS})")
        compare(ours, theirs)


def compare(ours: Path, theirs: Path) -> None:
    from quantlab.mil.read import read_package
    from quantlab.weights.sites import survey

    expected = {s.name.removesuffix("_quantized"): s for s in survey(read_package(theirs)).sites}
    weights = [site for site in survey(read_package(ours)).sites if site.is_weight]
    equal = sum(s.values().tobytes() == expected[s.name].values().tobytes() for s in weights)
    print(f"{equal} of {len(weights)} weights decode to the same bits")


if __name__ == "__main__":
    main()
