"""How fast cached decoders are scored, as ratios within one run.

    python benchmarks/cached_decoders.py layouts HuggingFaceTB/SmolLM2-135M --data wikitext2-test
    python benchmarks/cached_decoders.py published HuggingFaceTB/SmolLM2-135M --keep packages
    python benchmarks/cached_decoders.py stepping llm_step.mlpackage

`layouts` scores one model in each layout that quantlab converts to. `published` scores a Llama-like
model in chunks and in parts, as ANEMLL lays them out, beside the prefill layout. `stepping` scores
a window of random tokens with batched positions, and steps through the first of them. Give it a
package that exists, such as one from `quantlab rebuild`, so that the peak memory is that of
scoring alone.
"""

import argparse
import resource
import sys
import time
import warnings
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
import torch

import quantlab
from quantlab.mil.package import Package
from quantlab.mil.parts import read_model
from quantlab.models.convert import DEFAULT_LENGTH, LAYOUTS, open_model
from quantlab.runtime.model import Model
from quantlab.support.files import staged
from quantlab.tasks.data.samples import Sample
from quantlab.tasks.data.source import DataSource
from quantlab.tasks.decoding.decoder import Decoder
from quantlab.tasks.decoding.find import find_interface
from quantlab.tasks.language.causal_lm import CausalLm
from quantlab.tasks.score import score


def layouts(options: argparse.Namespace) -> None:
    packages = {
        name: open_model(options.model, layout=name, length=options.length) for name in LAYOUTS
    }
    _compare(packages, options)


def published(options: argparse.Namespace) -> None:
    """The packages are converted once, into the folder `keep`."""
    from published_layouts import write_chunked, write_parts
    from transformers import AutoModelForCausalLM

    writers = {
        "chunks.mlpackage": partial(write_chunked, count=options.chunk),
        "parts": write_parts,
    }
    for name, write in writers.items():
        if not (options.keep / name).exists():
            lm = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
            with staged(options.keep / name) as draft:
                write(lm, draft, options.length)
    packages = {"prefill": open_model(options.model, length=options.length)}
    _compare(packages | {Path(n).stem: read_model(options.keep / n) for n in writers}, options)


def _compare(packages: Mapping[str, Package], options: argparse.Namespace) -> None:
    """The CPU time covers loading, all checks and scoring, but not tokenizing."""
    found = {}
    for layout, package in packages.items():
        start = time.process_time()
        model = Model(package, device="cpu")
        task = CausalLm(model, options.model)
        runner = task.runner(model)
        seconds = time.process_time() - start
        data = task.read(DataSource(options.data), "evaluation").take(options.samples)
        start = time.process_time()
        perplexity = score(task, {layout: runner}, None, data)[layout]["perplexity"]
        checking, seconds = seconds, seconds + time.process_time() - start
        assert isinstance(perplexity, float)
        found[layout] = perplexity, seconds
        change = perplexity / found["prefill"][0] - 1
        print(
            f"{layout:18} perplexity {perplexity:.4f} ({change:+.3%}), "
            f"{seconds:.1f} s ({seconds / found['prefill'][1]:.2f} times prefill), "
            f"of which {checking:.1f} s before scoring"
        )


def stepping(options: argparse.Namespace) -> None:
    model = quantlab.load(options.model, device="cpu")
    interface = find_interface(model)
    if interface.counts[-1] != 1:
        sys.exit(f"{options.model} does not take one token a call.")
    count = options.context or interface.length
    steps = min(options.steps, count)
    tokens = np.random.default_rng(0).integers(interface.vocabulary, size=count, dtype=np.int32)
    sample = Sample("random tokens", "", lambda: {interface.tokens: tokens})
    task = CausalLm(model, "no tokenizer is needed")
    runner = task.runner(model)
    warnings.filterwarnings("error", "the positions of this model cannot be batched")

    with torch.inference_mode():
        start = time.perf_counter()
        outputs = runner.run(sample)
        task.measure(sample, outputs, None)
        batched = (time.perf_counter() - start) / count
        # Linux counts in kibibytes, macOS in bytes.
        unit = 1 if sys.platform == "darwin" else 1024
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
        start = time.perf_counter()
        expected = Decoder(model, interface).logits(tokens[:steps])[:]
        stepped = (time.perf_counter() - start) / steps
        gap = (outputs["logits"][:steps] - expected).abs().max()
    print(f"batched  {1000 * batched:.2f} ms a token over {count}, peak {peak / 1e9:.2f} GB")
    print(f"stepped  {1000 * stepped:.2f} ms a token over {steps}: {stepped / batched:.1f} times")
    print(f"logits differ by at most {gap:.2g}; their standard deviation is {expected.std():.3g}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    first, other, second = (commands.add_parser(f.__name__) for f in (layouts, published, stepping))
    for command, run in ((first, layouts), (other, published)):
        command.set_defaults(run=run)
        command.add_argument("model", help="a hub id or a model folder")
        command.add_argument("--data", default="wikitext2-test")
        command.add_argument("--samples", type=int, default=4 if run is layouts else 8)
        command.add_argument("--length", type=int, default=DEFAULT_LENGTH)
    other.add_argument(
        "--keep", type=Path, required=True, help="a folder for this model's packages"
    )
    other.add_argument("--chunk", type=int, default=64, help="tokens a call")
    second.set_defaults(run=stepping)
    second.add_argument("model", help="a package that takes one token a call")
    second.add_argument("--context", type=int, help="tokens to batch; the whole cache by default")
    second.add_argument("--steps", type=int, default=24)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
