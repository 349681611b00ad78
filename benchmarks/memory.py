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
from pathlib import Path

from measuring import SMOLLM2, private_bytes, save_wide_model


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


if __name__ == "__main__":
    if sys.argv[1:2] == ["wide"]:
        from transformers import AutoTokenizer

        save_wide_model(Path(sys.argv[2]), int(sys.argv[3]))
        AutoTokenizer.from_pretrained(SMOLLM2).save_pretrained(sys.argv[2])
    else:
        sys.exit(measure(sys.argv[1:]))
