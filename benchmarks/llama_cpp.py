"""quantlab against real llama.cpp, on five kinds of text.

    micromamba create -y -p ~/llama-cpp -c conda-forge 'llama.cpp=*=cpu*' && pip install gguf
    python benchmarks/llama_cpp.py runs/yardstick --bin ~/llama-cpp/bin --half report \\
        --peer pure:IQ4_NL --quantize 'quick=--bits 4.55 --effort quick --data TEXT'

Both start from an fp16 file and get the same calibration text, FOLDER/calibration.raw, which `TEXT`
stands for. CPU times leave out conversion; quantlab's has an empty cache, and includes its own
scoring and report. llama.cpp's weights are decoded into the float package, so one executor scores
all, and llama.cpp's rounding of activations is not counted. No step that FOLDER holds is repeated.

Tune on the first half of each text, and report the second. FOLDER/HALF.csv gets the table.
"""

import argparse
import json
import math
import os
import re
import shlex
import shutil
import sys
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from gguf_files import bits_per_weight, decode_into, write_gguf
from measuring import SMOLLM2, cost_of_process

from quantlab.mil.package import Package
from quantlab.mil.read import read_package
from quantlab.models.convert import open_model
from quantlab.models.convert.source import find_source
from quantlab.runs.recipe.data import Calibration
from quantlab.runs.reports.tables import size_columns, write_csv
from quantlab.runs.samples import divide
from quantlab.runtime.model import Model
from quantlab.support.cache import fingerprint
from quantlab.support.files import staged
from quantlab.tasks import TASKS
from quantlab.tasks.data.source import DataSource
from quantlab.tasks.runner import whole
from quantlab.tasks.score import score
from quantlab.tasks.tokenizer import load_tokenizer
from quantlab.weights.sites import survey

TEXTS = {
    "wiki": "wikitext2/wiki.test.raw",
    "chat": "chat/mtbench101-test.jsonl",
    "code": "texts/code.txt",
    "english": "texts/fiction_en.txt",
    "french": "texts/fiction_fr.txt",
}
CALIBRATION = ("wikitext2/wiki.valid.raw", "chat/mtbench101-calibration.jsonl")
"""With `python-calibration`, in equal parts. All paths are under $QUANTLAB_DATA."""

HALVES = ("tune", "report")
LENGTH = 512
THREADS = os.environ.get("OMP_NUM_THREADS", "1")
"""llama.cpp's idle threads spin, which would count against it."""

Row = dict[str, Any]


class Yardstick:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.folder = options, options.folder
        self.source, self.data = find_source(options.model), Path(os.environ["QUANTLAB_DATA"])
        self.float = open_model(options.model, length=LENGTH)
        self.tokenizer, model = load_tokenizer(self.source.pinned), Model(self.float)
        self.task = TASKS["causal-lm"](model, None)
        self.reference, self.text = self.task.runner(model), self.folder / "calibration.raw"
        self.folder.mkdir(parents=True, exist_ok=True)
        inputs = [self.float.digest, options.calibration_windows]
        if self.once("calibration", lambda: self._write_calibration() or inputs) != inputs:
            sys.exit(f"{self.folder} is for another model or calibration; choose another folder.")

    def once(self, name: str, work: Callable[[], Any]) -> Any:
        """What `work` returned when it was first done."""
        if not (record := self.folder / f"{name}.json").exists():
            result = work()
            with staged(record) as draft:
                draft.write_text(json.dumps(result))
        return json.loads(record.read_text())

    def timed(self, name: str, *command: object, **variables: str) -> float:
        """The CPU seconds of a command, whose output goes to NAME.log."""
        run = partial(cost_of_process, *command, log=self.folder / f"{name}.log", **variables)
        return self.once(name, lambda: asdict(run()))["cpu_seconds"]

    def peer(self, name: str) -> tuple[Package, Row]:
        """`name` is a type of llama-quantize. After `pure:`, every weight gets that very type."""
        stem, tools = name.replace(":", "-"), self.options.bin
        plain, matrix, file = (self.folder / f"{own}.gguf" for own in ("f16", "imatrix", stem))
        self.once("f16", lambda: self._write_checked(plain))
        reading = "-m", plain, "-f", self.text, "-c", LENGTH, "-t", THREADS, "--parse-special"
        seconds = self.timed("imatrix", tools / "llama-imatrix", *reading, "--no-ppl", "-o", matrix)
        flags = ["--imatrix", matrix, *["--pure"] * name.startswith("pure:")]
        kind = name.removeprefix("pure:")
        seconds += self.timed(stem, tools / "llama-quantize", *flags, plain, file, kind, THREADS)
        if not (out := file.with_suffix(".mlpackage")).exists():
            decode_into(self.float, self.source.folder, file, out)
        return read_package(out), {"bits": bits_per_weight(file), "cpu_seconds": seconds}

    def quantized(self, name: str, flags: str) -> tuple[Package, Row]:
        if self.once(f"{name}-flags", lambda: flags) != flags:
            sys.exit(f"{self.folder} has a package '{name}' with other flags; give another name.")
        out, cache = self.folder / f"{name}.mlpackage", self.folder / f"{name}-cache"
        words = [self.text if word == "TEXT" else word for word in shlex.split(flags)]
        command = sys.executable, "-m", "quantlab", "quantize", self.float.path, *words
        shutil.rmtree(cache, ignore_errors=True)
        seconds = self.timed(name, *command, "--out", out, "--force", QUANTLAB_CACHE=str(cache))
        shutil.rmtree(cache, ignore_errors=True)
        return self.given(out, seconds)

    def given(self, path: Path, seconds: float | None = None) -> tuple[Package, Row]:
        package = read_package(path)
        bits = size_columns(package, survey(self.float).weight_count)["bits_per_weight"]
        return package, {"bits": bits, "cpu_seconds": seconds}

    def scores(self, packages: dict[str, Package], text: str) -> dict[str, Row]:
        """The packages that have no score yet share one pass of the float model."""
        data = self.task.read(DataSource(str(self._half(text))), "evaluation")
        data = data.take(self.options.windows)
        names = {n: f"scores/{fingerprint(p.digest, data.digest)}" for n, p in packages.items()}
        due = [name for name, own in names.items() if not (self.folder / f"{own}.json").exists()]
        runners = {name: self.task.runner(Model(packages[name])) for name in due}
        found = score(self.task, runners, self.reference, data) if due else {}
        return {name: self.once(own, partial(found.get, name)) for name, own in names.items()}

    def _half(self, text: str) -> Path:
        """A file of half of the text's lines."""
        path, half = self.data / TEXTS[text], self.options.half
        lines = path.read_bytes().splitlines(keepends=True)
        own = lines[: len(lines) // 2] if half == HALVES[0] else lines[len(lines) // 2 :]
        (out := self.folder / f"{text}-{half}{path.suffix}").write_bytes(b"".join(own))
        return out

    def _write_calibration(self) -> None:
        mix = [*(str(self.data / path) for path in CALIBRATION), "python-calibration"]
        section = Calibration(mix=mix, samples=self.options.calibration_windows)
        windows = divide(self.task, section, None, None).calibration.samples
        texts = (self.tokenizer.decode(sample.load()["input_ids"][0]) for sample in windows)
        # Tokens may merge where windows meet, and both tools drop a last window that is not full.
        self.text.write_text("".join(texts) + " and so on," * 50, encoding="utf-8")

    def _write_checked(self, out: Path) -> dict[str, float]:
        """llama.cpp must get quantlab's perplexity, or its importance matrix would be wrong. It
        scores the second half of a window."""
        write_gguf(self.source.folder, out, self.options.splitting)
        program, log = self.options.bin / "llama-perplexity", self.folder / "f16.log"
        flags = "-m", out, "-f", self.text, "-c", LENGTH, "-b", LENGTH, "--chunks", 1, "-t", THREADS
        cost_of_process(program, *flags, log=log)
        theirs = float(re.findall(r"PPL = ([\d.]+)", log.read_text(errors="replace"))[0])
        first = self.task.read(DataSource(str(self.text)), "calibration").samples[0]
        with torch.inference_mode():
            logits = whole(self.reference.run(first)["logits"]).reshape(LENGTH, -1).cpu()
        targets = torch.tensor(first.load()["input_ids"][0, LENGTH // 2 + 1 :]).long()
        ours = torch.nn.functional.cross_entropy(logits[LENGTH // 2 : -1], targets).exp().item()
        if not math.isclose(ours, theirs, rel_tol=0.005):
            sys.exit(f"llama.cpp's perplexity is {theirs:.4f}, and quantlab's {ours:.4f}.")
        return {"llama.cpp": theirs, "quantlab": ours}


def shares(row: Row, peer: Row) -> str:
    each = {text: row[text] / peer[text] for text in TEXTS}
    worst, seconds = max(each, key=each.__getitem__), row["cpu_seconds"]
    return (
        f"{row['name']} over {peer['name']}: KL {fmean(each.values()):.2f} as the mean of the five "
        f"shares ({row['mean'] / peer['mean']:.2f} as the share of the means), and at worst "
        f"{each[worst]:.2f}, on {worst}"
        + (f"; CPU time {seconds / peer['cpu_seconds']:.2f}" if seconds else "")
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("folder", type=Path)
    add("--bin", type=Path, required=True, help="the folder of llama.cpp's programs")
    add("--model", default=SMOLLM2)
    add("--splitting", default="smollm", help="llama.cpp's name for the model's pre-tokenizer")
    add("--half", choices=HALVES, default=HALVES[0])
    add("--windows", type=int, default=6, help="of each text")
    add("--calibration-windows", type=int, default=64)
    add("--peer", action="append", default=[], metavar="[pure:]TYPE")
    add("--quantize", action="append", default=[], metavar="NAME=FLAGS", help="run and time this")
    add("--package", action="append", default=[], metavar="NAME=PATH", help="only score this")
    options = parser.parse_args()

    bench = Yardstick(options)
    entries = {name: bench.peer(name) for name in options.peer}
    for name, flags in (own.split("=", 1) for own in options.quantize):
        entries[name] = bench.quantized(name, flags)
    for name, path in (own.split("=", 1) for own in options.package):
        entries[name] = bench.given(Path(path))
    rows = {name: {"name": name} | columns for name, (_, columns) in entries.items()}
    for text in TEXTS:
        for name, found in bench.scores({n: own for n, (own, _) in entries.items()}, text).items():
            rows[name] |= {text + end: found[f"kl{end}"] for end in ("", "_low", "_high")}
    print(f"KL on {options.windows} windows of each text, in the half to {options.half} on")
    print(f"{'':16}{'bits':>8}{'CPU s':>8}", *(f"{text:>8}" for text in (*TEXTS, "mean")), sep="")
    for name, row in rows.items():
        row |= {"mean": fmean(row[text] for text in TEXTS), "windows": options.windows}
        figures = (f"{row[text]:8.4f}" for text in (*TEXTS, "mean"))
        print(f"{name:16}{row['bits']:8.2f}{row['cpu_seconds'] or math.nan:8.0f}", *figures, sep="")
    for name in list(rows)[len(options.peer) :]:
        print(*(shares(rows[name], rows[peer]) for peer in options.peer), sep="\n")
    write_csv(options.folder / f"{options.half}.csv", list(rows.values()))


if __name__ == "__main__":
    main()
