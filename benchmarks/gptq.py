"""GPTQ at int4-b32 on SmolLM2-135M from an empty cache: its time in forward passes, and its KL."""

import os
import tempfile
from pathlib import Path

import torch
from measuring import SMOLLM2, cost_of_call, wikitext
from transformers import AutoModelForCausalLM

from quantlab.convert import open_model
from quantlab.experiment import set_up
from quantlab.methods import METHODS
from quantlab.pipeline import run
from quantlab.recipe import load_recipe
from quantlab.schemes import parse_scheme
from quantlab.search.candidates import Candidates

SCHEME = "int4-b32"


def main() -> None:
    overrides = {
        "model": open_model(SMOLLM2).path,
        "device": "cpu",
        "calibration": {"data": wikitext("valid"), "samples": 32},
        "quantize": {"scheme": SCHEME, "method": "gptq"},
        "evaluate": {"data": wikitext("test"), "samples": 16},
    }
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["QUANTLAB_CACHE"] = scratch
        experiment = set_up(load_recipe("int8-per-channel", overrides))
        candidates = Candidates(METHODS["gptq"], experiment.reference, experiment.calibration)
        wanted = {site: [parse_scheme(SCHEME)] for site in experiment.prepared.free}
        gptq = cost_of_call(lambda: candidates.build(wanted))
        print(f"GPTQ: {gptq}")

        windows = [torch.tensor(s.load()["input_ids"]) for s in experiment.calibration.samples]
        forward = forward_seconds(windows)
        print(f"transformers over the same windows: {forward:.1f} s")
        print(f"GPTQ takes {gptq.wall_seconds / forward:.2f} forward passes")

        row = run("int8-per-channel", Path(scratch, "run"), overrides=overrides).rows["quantized"]
        print(
            {key: row[key] for key in ("bits_per_weight", "perplexity", "kl", "kl_low", "kl_high")}
        )


@torch.inference_mode()
def forward_seconds(windows: list[torch.Tensor]) -> float:
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    model(windows[0])
    return sum(cost_of_call(lambda w=w: model(w, use_cache=False)).wall_seconds for w in windows)


if __name__ == "__main__":
    main()
