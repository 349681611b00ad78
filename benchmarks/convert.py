"""Peak private memory and time of `quantlab convert`, against its forecast. Linux only.

    python benchmarks/convert.py HuggingFaceTB/SmolLM2-1.7B-Instruct [--layout step] [--length 512]
    python benchmarks/convert.py --random 2

`--random BLOCKS` makes a bfloat16 model with Llama-3-8B's widths and untied vocabulary.
Set QUANTLAB_CACHE to an empty folder, or a conversion that is in the cache will be reused.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import private_bytes, save_wide_model

from quantlab.models.convert import forecast_conversion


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
            save_wide_model(Path(model), given.random)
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
