"""Time and peak private memory of scoring 8 windows from a big file of each kind. Linux only.

python benchmarks/big_text.py [--megabytes 1000] [KIND ...]

The files repeat WikiText-2, and are made in a temporary folder. The model is tiny and has SmolLM2's
tokenizer. The first line, for WikiText-2 itself, shows what the command costs on any text.
"""

import argparse
import csv
import gzip
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow
import pyarrow.parquet
from measuring import SMOLLM2, Cost, private_bytes, wikitext

FILES = {
    "text": "a.txt",
    "gzip": "a.txt.gz",
    "jsonl": "a.jsonl",
    "array": "a.json",
    "chats": "chats.jsonl",
    "csv": "a.csv",
    "parquet": "a.parquet",
    "folder": "texts/train.txt",
    "jsonl-folder": "lines/train.jsonl",
    "parquet-folder": "shards/train.parquet",
}
MAKE_MODEL = """
import sys, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
tokenizer.save_pretrained(sys.argv[2])
config = transformers.LlamaConfig(
    vocab_size=len(tokenizer), hidden_size=32, intermediate_size=32, num_hidden_layers=1,
    num_attention_heads=2,
)
transformers.LlamaForCausalLM(config).save_pretrained(sys.argv[2])
"""


def write(path: Path, rows: list[str], repeats: int) -> None:
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".parquet":
        # One row group with no compression is the hardest case.
        table = pyarrow.concat_tables([pyarrow.table({"text": rows})] * repeats)
        options = {"compression": "none", "use_dictionary": False}
        pyarrow.parquet.write_table(table, path, len(table), **options)
        return
    head, tail, records = "", "", [json.dumps({"text": row}) for row in rows]
    if path.name == "chats.jsonl":
        messages = [
            {"role": ("user", "assistant")[n % 2], "content": row} for n, row in enumerate(rows)
        ]
        records = [json.dumps({"messages": messages[n : n + 4]}) for n in range(0, len(rows), 4)]
    if path.suffix == ".json":
        head, text, tail = "[", ",".join(records) + ",", records[0] + "]"
    elif path.suffix == ".csv":
        csv.writer(table := io.StringIO()).writerows(enumerate(rows))
        head, text = "id,text\n", table.getvalue()
    else:
        text = "\n".join(records if path.suffix == ".jsonl" else rows) + "\n"
    block = gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode()
    with path.open("wb") as file:
        file.writelines([head.encode(), *[block] * repeats, tail.encode()])


def cost_of_quantlab(*arguments: object) -> Cost:
    start, peak = time.perf_counter(), 0
    command = [sys.executable, "-m", "quantlab", *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            peak = max(peak, private_bytes(process.pid))
            time.sleep(0.02)
        process.returncode = os.waitstatus_to_exitcode(ended[1])
        if process.returncode:
            log.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{log.read()}")
    cpu = ended[2].ru_utime + ended[2].ru_stime
    return Cost(cpu, time.perf_counter() - start, peak / 1e6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(FILES), help=", ".join(FILES))
    parser.add_argument("--megabytes", type=int, default=1000)
    options, source = parser.parse_args(), wikitext("test")
    rows = [line for line in source.read_text("utf-8").split("\n") if line.strip()]
    repeats = -(-options.megabytes * 10**6 // len("\n".join(rows).encode()))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model, package = folder / "model", folder / "model.mlpackage"
        subprocess.run([sys.executable, "-c", MAKE_MODEL, f"{SMOLLM2}-Instruct", model], check=True)
        cost_of_quantlab("convert", model, "--length", 512, "--out", package)

        def report(label: str, data: Path) -> None:
            cost = cost_of_quantlab("eval", package, "--data", data, "--samples", 8)
            print(f"{label}: {cost}", flush=True)

        report("WikiText-2", source)
        for kind in options.kinds:
            write(path := folder / FILES[kind], rows, repeats)
            report(f"{kind}, {options.megabytes:,} MB", path.parent if "folder" in kind else path)
            path.unlink()


if __name__ == "__main__":
    main()
