"""How fast cached decoders are scored, as ratios within one run.

    python benchmarks/cached_decoders.py layouts HuggingFaceTB/SmolLM2-135M --data wikitext2-test
    python benchmarks/cached_decoders.py stepping llm_step.mlpackage

`layouts` scores one model in all three layouts. `stepping` scores a window of random tokens with
batched positions, and steps through the first of them. Give it a package that exists, such as
one from `quantlab rebuild`, so that the peak memory is that of scoring alone.
"""

import argparse
import resource
import sys
import time

import numpy as np
import torch

import quantlab
from quantlab.models.convert import DEFAULT_LENGTH, LAYOUTS, open_model
from quantlab.runtime.model import Model
from quantlab.tasks.data.samples import Sample
from quantlab.tasks.data.source import DataSource
from quantlab.tasks.decoding.decoder import BatchedDecoder, SteppedDecoder
from quantlab.tasks.language.causal_lm import CausalLm
from quantlab.tasks.language.inputs import find_interface
from quantlab.tasks.score import score
from quantlab.tasks.step_interface import StepInterface


def layouts(options: argparse.Namespace) -> None:
    """The time covers loading, the check against real steps and scoring, but not tokenizing."""
    packages = {
        name: open_model(options.model, layout=name, length=options.length) for name in LAYOUTS
    }
    found = {}
    for layout, package in packages.items():
        start = time.perf_counter()
        model = Model(package, device="cpu")
        task = CausalLm(model, None)
        runner = task.runner(model)
        seconds = time.perf_counter() - start
        data = task.read(DataSource(options.data), "evaluation").take(options.samples)
        start = time.perf_counter()
        perplexity = score(task, {layout: runner}, None, data)[layout]["perplexity"]
        seconds += time.perf_counter() - start
        assert isinstance(perplexity, float)
        found[layout] = perplexity, seconds
        change = perplexity / found["prefill"][0] - 1
        print(
            f"{layout:9} perplexity {perplexity:.4f} ({change:+.3%}), "
            f"{seconds:.1f} s ({seconds / found['prefill'][1]:.2f} times prefill)"
        )


def stepping(options: argparse.Namespace) -> None:
    model = quantlab.load(options.model, device="cpu")
    interface = find_interface(model)
    if not isinstance(interface, StepInterface):
        sys.exit(f"{options.model} does not take one token a call.")
    count = options.context or interface.length
    steps = min(options.steps, count)
    tokens = np.random.default_rng(0).integers(interface.vocabulary, size=count, dtype=np.int32)
    sample = Sample("random tokens", "", lambda: interface.inputs(tokens))
    task = CausalLm(model, "no tokenizer is needed")
    runner = task.runner(model)
    if not isinstance(runner, BatchedDecoder):
        sys.exit("The positions of this model cannot be batched.")

    with torch.inference_mode():
        start = time.perf_counter()
        outputs = runner.run(sample)
        task.measure(sample, outputs, None)
        batched = (time.perf_counter() - start) / count
        # Linux counts in kibibytes, macOS in bytes.
        unit = 1 if sys.platform == "darwin" else 1024
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
        start = time.perf_counter()
        expected = SteppedDecoder(model, interface, lambda _: tokens[:steps]).run(sample)["logits"][
            :
        ]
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
    first, second = (commands.add_parser(run.__name__) for run in (layouts, stepping))
    first.set_defaults(run=layouts)
    first.add_argument("model", help="a hub id or a model folder")
    first.add_argument("--data", default="wikitext2-test")
    first.add_argument("--samples", type=int, default=4)
    first.add_argument("--length", type=int, default=DEFAULT_LENGTH)
    second.set_defaults(run=stepping)
    second.add_argument("model", help="a package that takes one token a call")
    second.add_argument("--context", type=int, help="tokens to batch; the whole cache by default")
    second.add_argument("--steps", type=int, default=24)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
