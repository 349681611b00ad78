"""Data-free quantization of a 270 MB and a 2.7 GB package: time, and private memory. Linux only.

Mapped weights count towards a process's resident size but are not its own memory, so this
samples the anonymous part alone.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from measuring import private_bytes

from quantlab.mil.blobs import BlobStore
from quantlab.mil.compiled import rebuild_model
from quantlab.mil.dtypes import DTYPES
from quantlab.mil.package import Package
from quantlab.mil.text import read_program
from quantlab.mil.write import Replacement, StoredConstant, write_package

WIDTH = 2048
LAYERS, VOCABULARY = 24, 17_344
"""Of the smaller package. The larger has ten times as many layers, and ten times the embedding."""


def write_model(out: Path, layers: int, vocabulary: int) -> None:
    """An embedding, then a chain of matrix products with random weights."""
    vector = f"tensor<fp16, [1, {WIDTH}]>"
    lines = [
        f'tensor<fp16, [{rows}, {WIDTH}]> w{i} = const()[name = string("w{i}"), val = fp16(0)];'
        for i, rows in enumerate([vocabulary, *[WIDTH] * layers])
    ]
    options = "axis = int32(0), batch_dims = int32(0), validate_indices = bool(false)"
    lines.append(f'{vector} x0 = gather(x = w0, indices = token, {options})[name = string("x0")];')
    options = "transpose_x = bool(false), transpose_y = bool(true)"
    lines += [
        f'{vector} x{i} = matmul(x = x{i - 1}, y = w{i}, {options})[name = string("x{i}")];'
        for i in range(1, layers + 1)
    ]
    body = "\n".join(lines)
    function = f"func main<ios18>(tensor<int32, [1]> token) {{ {body} }} -> (x{layers});"
    text = f"program(1.3) {{ {function} }}"
    spec = rebuild_model(read_program(text, "chain"), None, out.parent).spec
    package = Package(out.with_name("source"), spec, BlobStore(out.parent))
    generator = np.random.default_rng(0)
    pool = (0.02 * generator.standard_normal(2**16)).astype(np.float16)

    def weight(shape: tuple[int, ...]) -> StoredConstant:
        values = pool[generator.integers(2**16, size=shape, dtype=np.uint16)]
        return StoredConstant("const", {"val": (values, DTYPES["fp16"])})

    weights = [op for op in package.functions[0].ops if op.output.startswith("w")]
    shapes = [op.outputs[op.output].fixed_shape for op in weights]
    write_package(
        package,
        out,
        [Replacement([op], partial(weight, s)) for op, s in zip(weights, shapes, strict=True)],
    )


def quantize(source: Path, scheme: str) -> tuple[float, float]:
    """Seconds, and the peak of private memory in MB."""
    out = source.with_name(f"{source.stem}-{scheme}.mlpackage")
    command = [
        sys.executable,
        "-m",
        "quantlab",
        "quantize",
        source,
        "--scheme",
        scheme,
        "--out",
        out,
    ]
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, private_bytes(process.pid))
            time.sleep(0.005)
    if process.returncode:
        sys.exit(f"quantize failed with status {process.returncode}")
    return time.perf_counter() - start, peak / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("schemes", nargs="*", default=["int8", "int4-b32"])
    schemes, seconds = parser.parse_args().schemes, {}
    with tempfile.TemporaryDirectory() as scratch:
        for factor in (1, 10):
            source = Path(scratch, f"x{factor}.mlpackage")
            write_model(source, LAYERS * factor, VOCABULARY * factor)
            size = sum(file.stat().st_size for file in source.rglob("*.bin")) / 1e6
            for scheme in schemes:
                seconds[scheme, factor], private = quantize(source, scheme)
                largest = VOCABULARY * factor * WIDTH * 2 / 1e6
                print(
                    f"{scheme} of {size:,.0f} MB: {seconds[scheme, factor]:.1f} s, "
                    f"{private:,.0f} MB private; the largest tensor has {largest:,.0f} MB"
                )
    for scheme in schemes:
        ratio = seconds[scheme, 10] / seconds[scheme, 1]
        print(f"{scheme}: ten times the size takes {ratio:.1f} times as long")


if __name__ == "__main__":
    main()
