"""The peak of private memory (RssAnon) of a quantlab command and its children. For Linux.

python benchmarks/memory.py run RECIPE --set memory=3GB
python benchmarks/memory.py wide FOLDER BLOCKS

The first prints each line of the command's output with the peak since the line before. The second
saves a random model with Llama-3-8B's widths and vocabulary, for such a run.
"""

import resource
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from measuring import SMOLLM2


def private_bytes(process: int) -> int:
    total = 0
    with suppress(OSError):
        for line in Path(f"/proc/{process}/status").read_text().splitlines():
            total += int(line.split()[1]) * 1024 if line.startswith("RssAnon") else 0
        for children in Path(f"/proc/{process}/task").glob("*/children"):
            total += sum(private_bytes(int(child)) for child in children.read_text().split())
    return total


def measure(arguments: list[str]) -> int:
    command, start, peaks = [sys.executable, "-m", "quantlab", *arguments], time.monotonic(), [0]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    def watch() -> None:
        while process.returncode is None:
            peaks[-1] = max(peaks[-1], private_bytes(process.pid))
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()
    for line in process.stdout:
        print(
            f"{time.monotonic() - start:6.0f} s {peaks[-1] / 1e9:5.2f} GB  {line}",
            end="",
            flush=True,
        )
        peaks.append(0)
    process.wait()
    cpu, wall = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.monotonic() - start
    print(f"Peak {max(peaks) / 1e9:.2f} GB, {cpu:.0f} CPU s, {wall:.0f} s")
    return process.returncode


def save_wide_model(folder: str, blocks: int) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

    config = LlamaConfig(
        vocab_size=128256,
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=blocks,
        num_attention_heads=32,
        num_key_value_heads=8,
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="2GB")
    AutoTokenizer.from_pretrained(SMOLLM2).save_pretrained(folder)


if __name__ == "__main__":
    if sys.argv[1:2] == ["wide"]:
        save_wide_model(sys.argv[2], int(sys.argv[3]))
    else:
        sys.exit(measure(sys.argv[1:]))
