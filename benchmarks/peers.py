"""coremltools' own packages of a language model, scored by `quantlab eval`.

    python benchmarks/peers.py MODEL FOLDER results/ablation/peers.csv

Every package starts from quantlab's float conversion, and has the same sites quantized as
quantlab's would. So masks, rotary tables and folded position embeddings stay in fp16, though
coremltools would by default quantize them too. A package or a row that exists is not made again.
`cpu_seconds` covers loading, compressing and saving, but not conversion or scoring.
"""

import argparse
import csv
import json
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path

import coremltools as ct
import coremltools.optimize.coreml as cto
import numpy as np
import torch
import transformers
from coremltools.optimize.torch import layerwise_compression as layerwise
from measuring import wikitext

from quantlab.mil.read import read_package
from quantlab.models.convert import open_model
from quantlab.support.files import staged
from quantlab.weights.schemes import Codes, Scheme, parse_scheme
from quantlab.weights.schemes.affine import AffineCodes
from quantlab.weights.sites import Site, survey
from quantlab.weights.write import rounded, write_plan

CALIBRATION_WINDOWS = 32
EVALUATION_WINDOWS = 16
BLOCK = 32


@dataclass(frozen=True)
class Subject:
    model: str
    package: Path
    length: int


@dataclass(frozen=True)
class Peer:
    """`write` takes the subject, the embedding's scheme and a path, and returns CPU seconds."""

    name: str
    scheme: str
    embedding: str
    write: Callable[[Subject, str, Path], float]
    note: str


def weights_of(package: Path) -> list[Site]:
    return [site for site in survey(read_package(package)).sites if site.is_weight]


def data_free(layers: object, subject: Subject, embedding: str, out: Path) -> float:
    """coremltools' passes over the package: `layers` is their config for all but the embedding."""
    configs = {
        site.name: LINEAR[embedding] if "embedding" in site.roles else layers
        for site in weights_of(subject.package)
    }
    start = time.process_time()
    model = ct.models.MLModel(str(subject.package), skip_model_load=True)
    for kind, compress in (
        (cto.OpPalettizerConfig, cto.palettize_weights),
        (cto.OpLinearQuantizerConfig, cto.linear_quantize_weights),
    ):
        if chosen := {name: c for name, c in configs.items() if isinstance(c, kind)}:
            model = compress(model, cto.OptimizationConfig(op_name_configs=chosen))
    model.save(str(out))
    return time.process_time() - start


def gptq(subject: Subject, embedding: str, out: Path) -> float:
    """coremltools' GPTQ codes and scales, stored as they are in the float package's graph.

    Its GPTQ reaches only the linear layers of the blocks. The embedding, which is also the head,
    is rounded by its data-free rule, which quantlab's rounding equals bit for bit.
    """
    solved, seconds = solve_gptq(subject)
    start, package = time.process_time(), read_package(subject.package)
    plan = {
        site: parse_scheme(embedding if "embedding" in site.roles else f"int4-b{BLOCK}")
        for site in survey(package).sites
        if site.is_weight
    }

    def codes(site: Site, scheme: Scheme) -> Codes:
        return rounded(site, scheme) if "embedding" in site.roles else solved[site.name]

    write_plan(package, plan, out, codes)
    return seconds + time.process_time() - start


@cache
def solve_gptq(subject: Subject) -> tuple[dict[str, AffineCodes], float]:
    start = time.process_time()
    lm = transformers.AutoModelForCausalLM.from_pretrained(subject.model, dtype=torch.float32)
    lm.config.use_cache = False
    use_linear_layers(lm)
    config = layerwise.LayerwiseCompressorConfig(
        layers=[r"(model\.layers|transformer\.h)\.\d+"],
        global_config=layerwise.ModuleGPTQConfig(
            weight_dtype="uint4",
            granularity="per_block",
            block_size=BLOCK,
            use_activation_order_heuristic=True,
        ),
        input_cacher="gpt",
        calibration_nsamples=CALIBRATION_WINDOWS,
    )
    compressor = layerwise.LayerwiseCompressor(lm.eval(), config)
    lm = compressor.compress(calibration_windows(subject), device="cpu", inplace=True)
    solved = {}
    for key, scale in lm.state_dict().items():
        layer, found, _ = key.partition("._COREML_/weight/quantization_scale")
        if found:
            weight = lm.get_submodule(layer).weight.detach()
            steps = weight / scale.repeat_interleave(BLOCK, dim=1)
            codes = steps.round()
            assert (steps - codes).abs().max() < 1e-3
            assert -8 <= codes.min() <= codes.max() <= 7
            solved[f"{layer}.weight".replace(".", "_")] = AffineCodes(
                codes.to(torch.int8).numpy(), scale.half().numpy(), np.zeros(scale.shape, np.int8)
            )
    return solved, time.process_time() - start


def use_linear_layers(lm: torch.nn.Module) -> None:
    """gpt2's `Conv1D` is a transposed `Linear`, which coremltools would pass over."""
    for name, module in list(lm.named_modules()):
        if isinstance(module, transformers.Conv1D):
            linear = torch.nn.Linear(*module.weight.shape)
            linear.weight.data, linear.bias = module.weight.data.T.contiguous(), module.bias
            lm.set_submodule(name, linear)


def calibration_windows(subject: Subject) -> list[torch.Tensor]:
    """The windows that a recipe's `calibration` takes from the same file."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(subject.model)
    text = wikitext("valid").read_text(encoding="utf-8")
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    windows = tokens[: len(tokens) // subject.length * subject.length].view(-1, 1, subject.length)
    return [windows[round(i)] for i in np.linspace(0, len(windows) - 1, CALIBRATION_WINDOWS)]


LINEAR = {
    "int4-b32": cto.OpLinearQuantizerConfig(dtype="int4", granularity="per_block", block_size=32),
    "int8": cto.OpLinearQuantizerConfig(dtype="int8"),
}
_KMEANS = cto.OpPalettizerConfig("kmeans", 4, granularity="per_grouped_channel", group_size=16)
_GPTQ_NOTE = "symmetric, activation order, 1% damping; the embedding is rounded to nearest"

PEERS = (
    Peer("linear", "int4-b32", "int4-b32", partial(data_free, LINEAR["int4-b32"]), "no data"),
    Peer("gptq", "int4-b32", "int4-b32", gptq, _GPTQ_NOTE),
    Peer("kmeans", "lut4-g16", "int8", partial(data_free, _KMEANS), "no data"),
    Peer("gptq", "int4-b32", "int8", gptq, _GPTQ_NOTE),
)


def made(peer: Peer, subject: Subject, folder: Path) -> tuple[Path, float]:
    """The peer's package and its cost. coremltools skips weights silently, so that is checked."""
    home = folder / f"{peer.name}-{peer.scheme}-{peer.embedding}"
    if not home.exists():
        with staged(home) as draft:
            draft.mkdir(exist_ok=True)
            seconds = peer.write(subject, peer.embedding, draft / "model.mlpackage")
            (draft / "cpu_seconds").write_text(f"{seconds:.1f}")
    package = home / "model.mlpackage"
    for site in survey(read_package(package)).sites:
        scheme = peer.embedding if "embedding" in site.roles else peer.scheme
        if site.scheme != (scheme if site.is_weight else "fp16"):
            sys.exit(f"{package} stores {site.name} as {site.scheme}.")
    return package, float((home / "cpu_seconds").read_text())


def scored(package: Path, subject: Subject) -> dict[str, object]:
    command = [sys.executable, "-m", "quantlab", "eval", package, "--json"]
    command += ["--data", wikitext("test"), "--samples", str(EVALUATION_WINDOWS)]
    command += ["--reference", subject.package, "--tokenizer", subject.model]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a hub id or a model folder")
    parser.add_argument("folder", type=Path, help="where the packages go")
    parser.add_argument("csv", type=Path, help="the table that rows are added to")
    parser.add_argument("--length", type=int, default=512)
    options = parser.parse_args()
    package = open_model(options.model, length=options.length).path
    subject = Subject(options.model, package, options.length)
    folder = options.folder / Path(options.model).name
    folder.mkdir(parents=True, exist_ok=True)
    options.csv.parent.mkdir(parents=True, exist_ok=True)
    for peer in PEERS:
        row = {"model": subject.model, "peer": f"coremltools {peer.name}"}
        row |= {"scheme": peer.scheme, "embedding": peer.embedding}
        lines = options.csv.read_text().splitlines() if options.csv.exists() else []
        if any(row.items() <= done.items() for done in csv.DictReader(lines)):
            continue
        package, seconds = made(peer, subject, folder)
        windows = CALIBRATION_WINDOWS if peer.write is gptq else 0
        row |= {"cpu_seconds": seconds, "calibration_windows": windows}
        row |= scored(package, subject) | {"note": peer.note}
        row |= {"scikit_learn_version": version("scikit-learn")}  # Its k-means of small groups.
        with options.csv.open("a", newline="") as file:
            columns = next(csv.reader(lines), list(row))
            writer = csv.DictWriter(file, columns, extrasaction="ignore", lineterminator="\n")
            if not lines:
                writer.writeheader()
            writer.writerow(row)
        print(f"{peer.name} {peer.scheme}, {peer.embedding} embedding: KL {row['kl']}", flush=True)


if __name__ == "__main__":
    main()
