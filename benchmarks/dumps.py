"""One dump at its full size, through `rebuild` and its shipped recipe, with the result checked.

    python benchmarks/dumps.py FOLDER/llm_step.mil [--set search.trials=20]

The file's name picks the run. Weights are stand-ins, so scores say nothing about quality.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from measuring import SMOLLM2, cost_of_call

import quantlab
from quantlab.mil.package import Package
from quantlab.mil.read import read_package
from quantlab.models.rebuild import rebuild
from quantlab.runs.recipe.document import parse_setting
from quantlab.support import progress
from quantlab.weights.sites import survey

Settings = dict[str, Any]


def timed(what: str, work: Callable[[], Any]) -> Any:
    results = []
    print(f"{what}: {cost_of_call(lambda: results.append(work()))}", flush=True)
    return results[0]


def check(claim: str, holds: object) -> None:
    if not holds:
        sys.exit(f"  FAILED: {claim}")
    print(f"  checked: {claim}", flush=True)


def inspect(dump: Path, option: str) -> str:
    command = [sys.executable, "-m", "quantlab", "inspect", str(dump), option]
    return subprocess.check_output(command, text=True)


def run(recipe: str | Path, model: Package, settings: Settings) -> tuple[Package, dict[str, Any]]:
    """The package that a recipe writes, and its row of results."""
    name = Path(recipe).stem
    overrides = {"model": str(model.path)} | settings
    out = model.path.with_name(name)
    result = timed(f"run {name}", lambda: quantlab.run(recipe, out, overrides=overrides))
    row = dict(result.rows["quantized"])
    shown = ("schemes", "weight_bytes", "bits_per_weight", "tokens", "kl", "sqnr_db")
    print("  " + ", ".join(f"{key} {row[key]}" for key in shown if row.get(key) is not None))
    return read_package(result.package), row


def quantized_constants(package: Package) -> dict[str, dict[str, str]]:
    """The types of each compressed constant's parameters."""
    return {
        op.output: {name: str(function.type_of(bound[0])) for name, bound in op.inputs.items()}
        for function in package.functions
        for op in function.ops
        if op.type.startswith("constexpr_")
    }


def embedder(dump: Path, folder: Path, settings: Settings) -> None:
    as_dumped = timed("rebuild", lambda: rebuild(dump, folder / "int8.mlpackage"))
    source = timed("rebuild --float", lambda: rebuild(dump, folder / "float.mlpackage", True))
    expected = quantized_constants(as_dumped)
    check("the dump has 175 quantized constants", len(expected) == 175)
    check("its float rebuild has none", not quantized_constants(source))

    (folder / "inferred.yaml").write_text(inspect(dump, "--recipe"))
    exact, _ = run(folder / "inferred.yaml", source, settings)
    check("all 175 have the dump's dtypes and shapes", quantized_constants(exact) == expected)
    proper, _ = run("embedder", source, settings)
    left = expected.keys() - quantized_constants(proper).keys()
    tables = {site.name for site in survey(proper).sites if site.roles == ("table",)}
    check("only the 4 rotary tables are left alone", left == tables and len(tables) == 4)

    shape = source.functions[0].inputs["input_ids"].fixed_shape
    ids = np.random.default_rng(0).integers(256, size=shape)
    inputs = {"input_ids": ids, "attention_mask": np.ones(shape)}
    a, b = timed(
        "embed a sentence with each",
        lambda: [
            quantlab.load(package.path, precision="fp16").predict(inputs)["embedding"][0]
            for package in (source, proper)
        ],
    )
    cosine = a.astype(float) @ b.astype(float)
    check(f"float and int8 agree under fp16 rounding, with cosine {cosine:.4f}", cosine > 0.98)


def tts_step(dump: Path, folder: Path, settings: Settings) -> None:
    """It has no types, so it can only be inspected."""
    found = json.loads(timed("inspect, in a process of its own", lambda: inspect(dump, "--json")))
    weights = [weight for weight in found["weights"] if "int8" in weight["scheme"]]
    shapes = Counter("x".join(map(str, weight["shape"] or ["?"])) for weight in weights)
    print("  " + ", ".join(f"{count} of {shape}" for shape, count in shapes.most_common()))
    check("74 weights are quantized", len(weights) == 74)
    check("each has a shape", all(weight["shape"] and all(weight["shape"]) for weight in weights))


def llm_step(dump: Path, folder: Path, settings: Settings) -> None:
    source = timed("rebuild", lambda: rebuild(dump, folder / "float.mlpackage"))
    package, row = run("llm-step", source, {"tokenizer": SMOLLM2} | settings)
    check("iOS 17 is upgraded to iOS 18", (source.os, package.os) == (17, 18))
    check("positions were batched", "cannot be batched" not in row["warnings"])
    check("it is calibrated and scored", row["calibration_samples"] and np.isfinite(row["kl"]))
    (tied,) = (site for site in survey(package).sites if "embedding" in site.roles)
    copies = {c.blob for c in package.literals() if c.type.shape == tied.layout.shape}
    check(f"the embedding is the head too, in {tied.scheme}", "head" in tied.roles)
    check("it is quantized and stored once", tied.is_compressed and len(copies) == 1)


def depth_decoder(dump: Path, folder: Path, settings: Settings) -> None:
    source = timed("rebuild", lambda: rebuild(dump, folder / "float.mlpackage"))
    shapes = {name: t.fixed_shape for f in source.functions for name, t in f.inputs.items()}
    generator = np.random.default_rng(0)
    data: Settings = {}
    for section, count in (("calibration", 256), ("evaluate", 8)):
        (folder / section).mkdir()
        for index in range(count):
            sample = {name: generator.standard_normal(shape) for name, shape in shapes.items()}
            np.savez(folder / section / f"{index}.npz", **sample)
        data |= {f"{section}.data": str(folder / section), f"{section}.samples": count}
    package, row = run("depth-decoder", source, data | settings)
    weights = [site for site in survey(package).sites if site.is_weight]
    functions = {use.function.name for site in weights for use in site.uses}
    check(f"all {len(weights)} weights are quantized", all(s.is_compressed for s in weights))
    check("both functions are in one package", functions == {"depth_in", "depth_pass"})
    check("one weight has rank 3", sum(len(site.layout.shape) == 3 for site in weights) == 1)
    scored = {key.split(".")[1] for key in row if key.startswith("sqnr_db.")}
    check("both functions are scored", scored == functions)


RUNS = {run.__name__: run for run in (embedder, tts_step, llm_step, depth_decoder)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dump", type=Path, help=f"one of {', '.join(f'{n}.mil' for n in RUNS)}")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    if arguments.dump.stem not in RUNS:
        parser.error(f"the dump must be named one of {', '.join(RUNS)}")
    settings = dict(map(parse_setting, arguments.set))
    with tempfile.TemporaryDirectory() as folder, progress.shown():
        # Codes cached by an earlier run would hide the time that calibration takes.
        os.environ["QUANTLAB_CACHE"] = str(Path(folder, "cache"))
        timed("in all", lambda: RUNS[arguments.dump.stem](arguments.dump, Path(folder), settings))


if __name__ == "__main__":
    main()
