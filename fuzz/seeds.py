"""Write the seed corpora, from the tests' own small programs:

PYTHONPATH=tests:tests/models/inspect python fuzz/seeds.py FOLDER
"""

import re
import sys
import tempfile
from pathlib import Path

import torch
from builders import linear_package, normal
from feature_packages import PROGRAMS, SPEC, WEIGHTS, package
from mil_printer import compile_package
from readers import SEPARATOR
from test_torch_graphs import Tiny

from quantlab.mil.read import read_package
from quantlab.weights.prepare import prepare
from quantlab.weights.schemes import parse_scheme
from quantlab.weights.write import write_plan

SCHEMES = ("int8", "uint4-b32", "lut4", "lut2-g16")


def packages(scratch: Path) -> list[Path]:
    paths = [package(*kind) for kind in PROGRAMS]
    for os, schemes in ((16, ("int8", "lut4")), (18, SCHEMES)):
        source = scratch / f"ios{os}.mlpackage"
        linear_package(source, normal(48, 64), os)
        for scheme in map(parse_scheme, schemes):
            prepared = prepare(read_package(source), [scheme], [], os)
            paths.append(scratch / f"ios{os}-{scheme.name}.mlpackage")
            write_plan(prepared.package, prepared.uniform(scheme), paths[-1])
    return paths


def pasted(text: str) -> list[str]:
    """As it is, cut off at either end, less its types, and out of a web page."""
    numbered = "\n".join(f"{n}: {line}" for n, line in enumerate(text.splitlines(), 1))
    escaped = text.replace("<", "&lt;").replace(">", "&gt;")
    untyped = re.sub(r"<[^<>]*>", "", text)
    half = len(text) // 2
    return [text, text[:half], text[half:], untyped, f"title\n```\n{numbered}\n```", escaped]


def torch_graphs() -> list[str]:
    program = torch.export.export(Tiny(), (torch.zeros(1, 5, dtype=torch.long),))
    traced = torch.fx.symbolic_trace(Tiny())
    readable = [module.print_readable(print_output=False) for module in (program.module(), traced)]
    graphs = [*map(str, (program, program.graph, traced, traced.graph)), *readable]
    # The comments give source lines, which the readers skip.
    return [re.sub(r"(?m)^\s*# File:.*\n", "", graph) for graph in graphs]


def main(out: Path, scratch: Path) -> None:
    texts, blobs = torch_graphs(), []
    for index, path in enumerate(packages(scratch)):
        text = (compile_package(path, scratch) / "model.mil").read_text("utf-8")
        texts += pasted(text) if index % 3 == 0 else [text]
        if (path / WEIGHTS).exists():
            blobs.append((path / SPEC).read_bytes() + SEPARATOR + (path / WEIGHTS).read_bytes())
    for reader, seeds in {"text": [text.encode() for text in texts], "blobs": blobs}.items():
        (out / reader / "corpus").mkdir(parents=True, exist_ok=True)
        for index, seed in enumerate(seeds):
            (out / reader / "corpus" / f"seed{index}").write_bytes(seed)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), Path(folder))
