"""Peak private memory and time of `quantlab convert`, against its forecast. Linux only.

    python benchmarks/convert.py HuggingFaceTB/SmolLM2-1.7B-Instruct [--layout step] [--length 512]
    python benchmarks/convert.py --random 2

`--random BLOCKS` makes a bfloat16 model with Llama-3-8B's widths and untied vocabulary.
Set QUANTLAB_CACHE to an empty folder, or a conversion that is in the cache will be reused.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from quantlab.models.convert import forecast_conversion


def private_bytes(pid: int) -> int:
    """`RssAnon` of a process and all its descendants."""
    with suppress(OSError, IndexError):
        own = re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]
        lists = Path(f"/proc/{pid}/task").glob("*/children")
        children = [int(child) for file in lists for child in file.read_text().split()]
        return int(own) * 1024 + sum(map(private_bytes, children))
    return 0


def save_random(folder: Path, blocks: int) -> None:
    """A shard for each tensor, so that making the model takes little memory too."""
    import json

    import torch
    import transformers
    from safetensors.torch import save_file

    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=blocks,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=8192,
    )
    with torch.device("meta"):
        weights = transformers.LlamaForCausalLM(config).state_dict()
    files = {name: f"model-{index:05}.safetensors" for index, name in enumerate(weights)}
    config.save_pretrained(folder)
    for name, weight in weights.items():
        values = torch.empty(weight.shape, dtype=torch.bfloat16).uniform_(-0.03, 0.03)
        save_file({name: values.add_(weight.ndim == 1)}, folder / files[name])
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--random", type=int, metavar="BLOCKS")
    parser.add_argument("--layout")
    parser.add_argument("--length", type=int)
    parser.add_argument("--stop-at", type=float, default=6, metavar="GB")
    given = parser.parse_args()
    options = {key: getattr(given, key) for key in ("layout", "length") if getattr(given, key)}
    with tempfile.TemporaryDirectory() as scratch:
        model = given.model or f"{scratch}/model"
        if given.random:
            save_random(Path(model), given.random)
        command = [sys.executable, "-m", "quantlab", "convert", model]
        command += [f"--out={scratch}/m.mlpackage", *(f"--{k}={v}" for k, v in options.items())]
        process, start, peak = subprocess.Popen(command), time.perf_counter(), 0
        while process.poll() is None:
            peak = max(peak, private_bytes(process.pid))
            if peak > given.stop_at * 1e9:
                process.kill()
            time.sleep(0.01)
        cpu, wall = sum(os.times()[2:4]), time.perf_counter() - start
        forecast = forecast_conversion(model, **options).memory
    print(f"peak {peak / 1e9:.2f} GB, forecast {forecast / 1e9:.2f} GB")
    print(f"{cpu:.0f} CPU s, {wall:.0f} s, status {process.returncode}")


if __name__ == "__main__":
    main()
