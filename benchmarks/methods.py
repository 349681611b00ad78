"""What a run's methods cost, in forward passes of transformers over its calibration windows.

Run it on the folder of a language model's run, with the threads that the run had.
"""

import argparse
import csv
from pathlib import Path

import torch
from measuring import cost_of_call
from transformers import AutoModelForCausalLM

TIMED_WINDOWS = 6


@torch.inference_mode()
def window_seconds(name: str, length: int) -> float:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    windows = torch.randint(model.config.vocab_size, (TIMED_WINDOWS + 1, 1, length))
    costs = [cost_of_call(lambda w=w: model(w, use_cache=False)).cpu_seconds for w in windows]
    return sum(costs[1:]) / TIMED_WINDOWS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    timed: dict[tuple[str, int], float] = {}
    for folder in parser.parse_args().folders:
        with (folder / "results.csv").open(newline="") as file:
            rows = [row for row in csv.DictReader(file) if row["fit_cpu_seconds"]]
        for row in rows:
            key = row["model"], int(row["context"])
            if key not in timed:
                timed[key] = window_seconds(*key)
            seconds = float(row["fit_cpu_seconds"])
            forward = timed[key] * int(row["calibration_samples"])
            print(
                f"{folder.name}, {row['method']}: {seconds:.0f} CPU s against {forward:.0f}, "
                f"or {seconds / forward:.1f} forward passes"
            )


if __name__ == "__main__":
    main()
