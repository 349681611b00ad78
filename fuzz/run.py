"""Fuzz a reader with atheris: `python fuzz/run.py text|blobs FOLDER [libFuzzer's flags]`.

The corpus is FOLDER/READER/corpus. A finding is an error other than an `InputError`, a warning
other than quantlab's own, or an input that passes the limit on time or memory. The shortest input
for each kind is kept in FOLDER/READER/findings beside its traceback, and fuzzing goes on.
With `--replay`, the corpus and the findings run once, and the exit status says if any fails.
"""

import re
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from pathlib import Path
from random import Random

import atheris

with atheris.instrument_imports(include=["quantlab"]):
    from readers import READERS

    from quantlab.support.errors import InputError, QuantlabWarning

from mutators import MUTATORS

CPU_SECONDS = 2
EXTRA_BYTES = 500_000_000

_WORDS = [
    *("0", "-1", "?", "2147483648", "18446744073709551616", "1e999", "nan", "inf", "[]", "()"),
    *("tensor<fp16, []>", "tensor<int4, [0]>", "tensor<uint1, [65536, 65536]>", "state<", "list<"),
    *("dict<", "tuple<", "string", "bool", "true", "BLOBFILE", "const()", "cond", "while_loop"),
    *("constexpr_lut_to_sparse", "constexpr_sparse_to_dense", "constexpr_cast", "transpose"),
    *("matmul", "conv", "conv_transpose", "gather", "lstm", "layer_norm", "softmax", "reshape"),
]


class Hang(BaseException):
    """No `except Exception` in a reader can swallow it."""


def _stop(*_: object) -> None:
    raise Hang


def limit_resources() -> None:
    # A limit on address space makes a huge allocation an exception, which can be recorded.
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + EXTRA_BYTES, resource.RLIM_INFINITY))
    signal.signal(signal.SIGPROF, _stop)
    warnings.simplefilter("error")
    warnings.simplefilter("ignore", QuantlabWarning)


def failure(reader: str, data: bytes, scratch: Path) -> BaseException | None:
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        READERS[reader](data, scratch)
    except InputError:
        pass
    except (Exception, Hang) as error:
        return error
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return None


def kind_of(error: BaseException) -> str:
    """The error's type, and the last of our lines that it passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    last = [frames[0], *(f for f in frames if re.search(r"\bquantlab\b", f.filename))][-1]
    return f"{type(error).__name__}-{Path(last.filename).stem}-{last.lineno}"


def fuzz(reader: str, folder: Path, flags: list[str], scratch: Path) -> None:
    def run(data: bytes) -> None:
        if error := failure(reader, data, scratch):
            path = folder / "findings" / kind_of(error)
            if not path.exists() or len(data) < path.stat().st_size:
                path.write_bytes(data)
                path.with_suffix(".log").write_text("".join(traceback.format_exception(error)))

    def mutate(data: bytes, size: int, seed: int) -> bytes:
        random = Random(seed)
        if random.random() < 0.3:
            return atheris.Mutate(data, size)
        return MUTATORS[reader](data, random)[:size]

    (folder / "findings").mkdir(exist_ok=True)
    words = folder / "words"
    words.write_text("".join(f'"{word}"\n' for word in _WORDS))
    defaults = ["-max_len=16384", "-timeout=60", "-print_final_stats=1", f"-dict={words}"]
    crashes = f"-artifact_prefix={folder / 'findings'}/"
    arguments = [sys.argv[0], str(folder / "corpus"), *defaults, crashes, *flags]
    atheris.Setup(arguments, run, custom_mutator=mutate)
    limit_resources()
    atheris.Fuzz()


def replay(reader: str, folder: Path, scratch: Path) -> bool:
    limit_resources()
    found = [*folder.glob("corpus/*"), *folder.glob("findings/*")]
    paths = sorted(path for path in found if path.suffix != ".log")
    failed = 0
    for path in paths:
        if error := failure(reader, path.read_bytes(), scratch):
            failed += 1
            print(f"{path}: {kind_of(error)}: {error}")
    print(f"{failed} of {len(paths)} inputs fail")
    return failed > 0


if __name__ == "__main__":
    name, root, *rest = sys.argv[1:]
    if rest == ["--replay"]:
        with tempfile.TemporaryDirectory() as temporary:
            sys.exit(replay(name, Path(root) / name, Path(temporary)))
    # libFuzzer ends the process itself, so a temporary folder would never be removed.
    fuzz(name, Path(root) / name, rest, Path(root) / name)
