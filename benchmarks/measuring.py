"""What the benchmarks share: the model, the data, and ways to time work."""

import json
import os
import re
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"


@dataclass(frozen=True)
class Cost:
    cpu_seconds: float
    wall_seconds: float
    peak_megabytes: float

    def __str__(self) -> str:
        return (
            f"{self.cpu_seconds:.2f} CPU s, {self.wall_seconds:.2f} s, "
            f"peak {self.peak_megabytes:,.0f} MB"
        )


def wikitext(split: str) -> Path:
    """The raw file of the split `test` or `valid`."""
    if "QUANTLAB_DATA" not in os.environ:
        sys.exit("Set QUANTLAB_DATA to a folder that holds wikitext2/wiki.{test,valid}.raw.")
    return Path(os.environ["QUANTLAB_DATA"], "wikitext2", f"wiki.{split}.raw")


def megabytes(usage: resource.struct_rusage) -> float:
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def private_bytes(pid: int) -> int:
    """`RssAnon` of a process and all its descendants."""
    with suppress(OSError, IndexError):
        own = re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]
        lists = Path(f"/proc/{pid}/task").glob("*/children")
        children = [int(child) for file in lists for child in file.read_text().split()]
        return int(own) * 1024 + sum(map(private_bytes, children))
    return 0


def save_wide_model(folder: Path, blocks: int) -> None:
    """A random bfloat16 model with Llama-3-8B's widths and vocabulary. It has a shard for each
    tensor, so that making it takes little memory too."""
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


def cost_of_call(work: Callable[[], object]) -> Cost:
    """The peak is this process's so far."""
    cpu, wall = time.process_time(), time.perf_counter()
    work()
    peak = megabytes(resource.getrusage(resource.RUSAGE_SELF))
    return Cost(time.process_time() - cpu, time.perf_counter() - wall, peak)


def cost_of_python(*arguments: object) -> Cost:
    return cost_of_process(sys.executable, *arguments)


def cost_of_process(*words: object, log: Path = Path(os.devnull), **variables: str) -> Cost:
    """A whole process. Its peak starts from this one's, so call it before loading much."""
    start, command = time.perf_counter(), list(map(str, words))
    with log.open("w") as out:
        process = subprocess.Popen(command, stdout=out, stderr=out, env=os.environ | variables)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"This failed with status {process.returncode}: {' '.join(command)}")
    return Cost(usage.ru_utime + usage.ru_stime, time.perf_counter() - start, megabytes(usage))
