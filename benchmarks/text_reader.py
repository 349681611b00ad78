"""Time the model.mil reader against protobuf's own text parser on the same programs.

python benchmarks/text_reader.py [FILE.mil ...]

Without files, it reads a generated stack of linear layers of about a megabyte.
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path

from google.protobuf import text_format

from quantlab.mil.proto import mil_pb
from quantlab.mil.text import read_program

REPEATS = 3


def generated(layers: int = 1500) -> str:
    row, lines = "tensor<fp16, [1, 64]>", []
    for n in range(layers):
        blob = f'path = string("@model_path/weights/weight.bin"), offset = uint64({64 + n * 8256})'
        statements = [
            ("tensor<fp16, [64, 64]>", f"weight_{n}", "const()", f"BLOBFILE({blob})"),
            ("tensor<int32, [2]>", f"shape_{n}", "const()", "[1, 64]"),
            ("fp16", f"gain_{n}", "const()", (1 + n % 1024 / 1024).hex()),
            (row, f"linear_{n}", f"linear(weight = weight_{n}, x = x_{n})", None),
            (row, f"scaled_{n}", f"mul(x = linear_{n}, y = gain_{n})", None),
            (row, f"x_{n + 1}", f"reshape(shape = shape_{n}, x = scaled_{n})", None),
        ]
        for kind, name, call, value in statements:
            val = f", val = {kind}({value})" if value else ""
            lines.append(f'            {kind} {name} = {call}[name = string("{name}"){val}];\n')
    body = "".join(lines)
    return f"program(1.3)\n{{\n    func main<ios18>({row} x_0) {{\n{body}}} -> (x_{layers});\n}}"


def fastest(work: Callable[[], object]) -> float:
    """Processor time, which other work on the machine disturbs less than the clock."""
    times = []
    for _ in range(REPEATS):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def measure(name: str, text: bytes) -> None:
    megabytes = len(text) / 1e6
    peer_text = text_format.MessageToString(read_program(text, name), as_one_line=True)
    ours = fastest(lambda: read_program(text, name))
    peer = fastest(lambda: text_format.Parse(peer_text, mil_pb.Program()))
    print(
        f"{name}: {megabytes:.2f} MB in {ours:.3f} s, {ours / megabytes:.2f} s per MB; "
        f"text_format takes {peer:.2f} s for the same program ({len(peer_text) / 1e6:.2f} MB in "
        f"its syntax), {peer / ours:.1f} times as long"
    )


def main() -> None:
    for path in map(Path, sys.argv[1:]):
        measure(path.name, path.read_bytes())
    if len(sys.argv) == 1:
        measure("generated", generated().encode())


if __name__ == "__main__":
    main()
