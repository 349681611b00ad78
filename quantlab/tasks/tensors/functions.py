"""Packages with several functions: which function each file feeds, and running them all."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from quantlab.mil.package import Package
from quantlab.mil.program import Op
from quantlab.runtime.executor import Executor, Weights
from quantlab.runtime.features import Feature, read_feature
from quantlab.runtime.model import Model
from quantlab.support.cache import fingerprint
from quantlab.support.errors import InputError, unknown
from quantlab.tasks.calls import function_names
from quantlab.tasks.data.samples import Dataset, Sample
from quantlab.tasks.runner import OneCall, Outputs, Recorder


class EachFunction:
    """Runs each of a sample's `parts` in its function. Outputs are named `function.output`.

    A function is made ready when a sample first needs it, so the others may hold any ops.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self._ready = {model.executors[0].function.name: OneCall(model)}

    @property
    def executors(self) -> Sequence[Executor]:
        return [executor for runner in self._ready.values() for executor in runner.executors]

    def run(self, sample: Sample, weights: Weights | None = None) -> Outputs:
        return {
            f"{function}.{name}": value
            for function, part in sample.parts.items()
            for name, value in self.runner(function).run(part, weights).items()
        }

    def record_ops(
        self,
        samples: Sequence[Sample],
        ops: Collection[Op],
        record: Recorder,
        weights: Weights | None = None,
    ) -> Iterator[set[Op]]:
        for function in function_names(self.model.package):
            if parts := [s.parts[function] for s in samples if function in s.parts]:
                yield from self.runner(function).record_ops(parts, ops, record, weights)

    def runner(self, function: str) -> OneCall:
        if function not in self._ready:
            self._ready[function] = OneCall(self.model.with_function(function))
        return self._ready[function]


def by_function(package: Package, files: Dataset) -> dict[str, list[Sample]]:
    """Each function's samples. A file in a subfolder feeds the function of that name, and any
    other every function whose inputs it holds, named `input` or `function/input`."""
    stage, names = package.stages[0], function_names(package)
    features = {
        function: {
            name: read_feature(name, declared, stage.description(function).input)
            for name, declared in stage.functions[function].inputs.items()
            if declared.kind != "state"
        }
        for function in names
    }
    found: dict[str, list[Sample]] = {function: [] for function in names}
    for file in files.samples:
        folder = file.name.rpartition("/")[0]
        if folder and folder not in found:
            raise unknown("function (a subfolder of the data)", folder, names)
        if folder:
            found[folder].append(file)
            continue
        try:
            arrays = file.load()
        except InputError as error:
            raise InputError(f"{file.name}: {error}") from error
        unused = set(arrays)
        for function in names:
            keys = _keys(function, stage.functions[function].inputs, arrays)
            if keys and _fits(features[function], {n: arrays[key] for n, key in keys.items()}):
                found[function].append(replace(file, load=partial(_select, file, keys)))
                unused -= set(keys.values())
        if unused or not arrays:
            wants = "; ".join(f"{f}: {', '.join(map(str, features[f].values()))}" for f in names)
            held = ", ".join(f"{key} {list(arrays[key].shape)}" for key in sorted(unused))
            raise InputError(
                f"{file.name}: no function takes what it holds ({held or 'nothing'}). A file needs "
                f"all the inputs of one function or more, which are: {wants}."
            )
    return found


def bundled(samples: Mapping[str, Sequence[Sample]]) -> list[Sample]:
    """Samples with a part per function. The parts of a function with fewer are spread evenly,
    starting at the first, so that any even choice of samples includes every function."""
    bundles: list[dict[str, Sample]] = [{} for _ in range(max(map(len, samples.values())))]
    for function, own in samples.items():
        places = np.rint(np.linspace(0, len(bundles) - 1, len(own))).astype(int)
        for place, part in zip(places, own, strict=True):
            bundles[place][function] = part
    return [
        Sample(
            ", ".join(dict.fromkeys(part.name for part in parts.values())),
            fingerprint({function: part.digest for function, part in parts.items()}),
            dict,
            parts=parts,
        )
        for parts in bundles
    ]


def _keys(function: str, inputs: Collection[str], arrays: Collection[str]) -> dict[str, str]:
    """The array that each of a function's inputs takes. Its own name goes before a bare one."""
    return {
        name: key
        for name in inputs
        for key in (name, f"{function}.{name}", f"{function}/{name}")
        if key in arrays
    }


def _fits(features: Mapping[str, Feature], arrays: Mapping[str, np.ndarray]) -> bool:
    try:
        for name, feature in features.items():
            feature.accept(arrays.get(name))
    except InputError:
        return False
    return True


def _select(file: Sample, keys: Mapping[str, str]) -> dict[str, np.ndarray]:
    arrays = file.load()
    return {name: arrays[key] for name, key in keys.items()}
