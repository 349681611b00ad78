"""The stored calls of a run's packages: a zip of `.npy` arrays that a JSON index ties together."""

import json
import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from quantlab.mil.provenance import check_version
from quantlab.mil.values import check_size
from quantlab.support.cache import file_digest
from quantlab.support.errors import InputError, first_line
from quantlab.support.files import staged

FORMAT_VERSION = 1

_INPUT_BYTES = 2**19
"""What one call's inputs may take once compressed."""

_OUTPUT_VALUES = 8192
_LEAST_VALUES = 256
"""How many values are kept of all the outputs of a call, and the least kept of any one."""

_INDEX = "index"


@dataclass(frozen=True)
class Input:
    """`values` repeat until they fill `shape`, so that a large input needs few."""

    shape: tuple[int, ...]
    values: np.ndarray

    def array(self) -> np.ndarray:
        count = math.prod(self.shape)
        repeats = -(-count // max(self.values.size, 1))
        return np.tile(self.values, repeats)[:count].reshape(self.shape)


@dataclass(frozen=True)
class Output:
    """The `values` at some `positions` of a flattened output that has `size` of them."""

    size: int
    positions: np.ndarray
    values: np.ndarray


@dataclass(frozen=True)
class Call:
    inputs: Mapping[str, Input]
    outputs: Mapping[str, Output]


@dataclass(frozen=True)
class Case:
    """Calls of one function of the package named `package`, in order, on a state that starts at
    zero. Where there are none, `reason` says why, and a `deferred` case can be made later."""

    package: str
    function: str
    origin: Literal["data", "synthetic", "deferred", "none"]
    calls: Sequence[Call] = ()
    reason: str = ""


@dataclass(frozen=True)
class Cases:
    """`digests` holds the SHA-256 of each file, by the name of its package and its path in it."""

    digests: Mapping[str, Mapping[str, str]]
    cases: Sequence[Case]


def file_digests(package: Path) -> dict[str, str]:
    files = sorted(path for path in package.rglob("[!.]*") if path.is_file())
    return {path.relative_to(package).as_posix(): file_digest(path) for path in files}


def small_inputs(arrays: Mapping[str, np.ndarray]) -> dict[str, Input]:
    """If the inputs do not fit in `_INPUT_BYTES`, the largest float ones keep only their first
    rows. Masks and empty caches compress to almost nothing, so they stay whole."""
    inputs = {name: Input(array.shape, array.reshape(-1)) for name, array in arrays.items()}
    floats = {n: i.values for n, i in inputs.items() if i.values.dtype.kind == "f"}
    sizes = {name: len(zlib.compress(values.tobytes(), 1)) for name, values in floats.items()}
    left = _INPUT_BYTES
    for place, name in enumerate(sorted(sizes, key=sizes.__getitem__)):
        share, (shape, values) = left // (len(sizes) - place), (inputs[name].shape, floats[name])
        if sizes[name] > share:
            count = max(share // values.itemsize, 1)
            inputs[name] = Input(shape, values[: count // shape[-1] * shape[-1] or count].copy())
        left -= min(sizes[name], share)
    return inputs


def small_outputs(outputs: Mapping[str, Any], generator: np.random.Generator) -> dict[str, Output]:
    count, kept = max(_OUTPUT_VALUES // len(outputs), _LEAST_VALUES), {}
    for name, output in outputs.items():
        values = flattened(output)
        positions = np.arange(min(values.size, count))
        if values.size > count:
            positions = generator.choice(values.size, count, replace=False)
            if np.count_nonzero(values) < values.size // 2:
                # A uniform sample would miss the few slots of a cache that were written.
                used = np.flatnonzero(values)
                used = generator.choice(used, min(len(used), count // 2), replace=False)
                positions = np.union1d(positions[: count // 2], used)
            positions.sort()
        kept[name] = Output(values.size, positions, values[positions])
    return kept


def flattened(output: Any) -> np.ndarray:
    """Whatever `predict` returns, as one row: an array, image, label, list or dictionary."""
    if isinstance(output, dict):
        return np.array([output[label] for label in sorted(output)], np.float32)
    if isinstance(output, list):
        return np.concatenate([flattened(item) for item in output] or [np.empty(0)])
    # An image's levels are compared as numbers, as rounding moves some of them by one.
    return np.asarray(output, np.float32 if hasattr(output, "mode") else None).reshape(-1)


def write_cases(
    path: Path, digests: Mapping[str, Mapping[str, str]], cases: Sequence[Case]
) -> None:
    arrays: dict[str, Any] = {}
    names: dict[tuple[str, bytes], str] = {}

    def put(array: np.ndarray) -> str:
        """Equal arrays, such as what an encoder gives each step of a decoder, are stored once."""
        name = names.setdefault((array.dtype.str, array.tobytes()), str(len(names)))
        arrays[name] = array
        return name

    def listed(call: Call) -> dict[str, Any]:
        inputs = {n: [i.shape, put(i.values)] for n, i in call.inputs.items()}
        outputs = {n: [o.size, put(o.positions), put(o.values)] for n, o in call.outputs.items()}
        return {"inputs": inputs, "outputs": outputs}

    entries = [vars(case) | {"calls": list(map(listed, case.calls))} for case in cases]
    index = {"format_version": FORMAT_VERSION, "digests": digests, "cases": entries}
    arrays[_INDEX] = np.frombuffer(json.dumps(index).encode(), np.uint8)
    with staged(path) as draft, draft.open("wb") as file:
        np.savez_compressed(file, **arrays)


def read_cases(path: Path) -> Cases:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            index = json.loads(arrays[_INDEX].tobytes())
            check_version(index["format_version"], FORMAT_VERSION, str(path))
            digests = {name: dict(files) for name, files in index["digests"].items()}
            cases = [
                Case(**case | {"calls": [_read_call(call, arrays) for call in case["calls"]]})
                for case in index["cases"]
            ]
            if not digests or any(case.package not in digests for case in cases):
                raise ValueError("a package is not listed")
    except InputError:
        raise
    except Exception as error:  # zipfile, zlib, NumPy and json each raise several kinds.
        raise InputError(
            f"{path} is damaged ({first_line(error)}); copy it again, or repeat the run."
        ) from error
    return Cases(digests, cases)


def _read_call(call: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Call:
    inputs, outputs = {}, {}
    for name, (shape, values) in call["inputs"].items():
        check_size(shape, f"the stored input '{name}' is")
        inputs[name] = Input(tuple(map(int, shape)), arrays[values].reshape(-1))
        if min(shape, default=0) < 0 or (math.prod(shape) and not inputs[name].values.size):
            raise ValueError(f"the input '{name}' cannot be filled")
    for name, (size, positions, values) in call["outputs"].items():
        outputs[name] = kept = Output(int(size), arrays[positions].astype(int), arrays[values])
        is_within = ((kept.positions >= 0) & (kept.positions < size)).all()
        if not is_within or kept.positions.shape != kept.values.shape:
            raise ValueError(f"the positions of the output '{name}' do not fit")
    return Call(inputs, outputs)
