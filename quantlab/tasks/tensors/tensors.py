"""Any model: arrays go in as they are, and each output is compared with the float model's."""

from dataclasses import replace
from functools import cached_property

from quantlab.runtime.model import Model
from quantlab.support.errors import InputError, warn
from quantlab.tasks.calls import function_names
from quantlab.tasks.data.samples import Dataset, Sample
from quantlab.tasks.data.source import DataSource, Purpose
from quantlab.tasks.data.tensors import read_tensors
from quantlab.tasks.metrics import other_reference
from quantlab.tasks.names import Names
from quantlab.tasks.objectives import SquaredError
from quantlab.tasks.runner import OneCall, Runner, prepare_sample
from quantlab.tasks.task import Task
from quantlab.tasks.tensors.functions import EachFunction, bundled, by_function


class Tensors(Task):
    name = "tensors"
    criterion = SquaredError()
    needs_reference = True
    uses_tokenizer = False

    def __init__(self, model: Model, tokenizer: str | None, names: Names | None = None) -> None:
        if names is not None:
            raise InputError("`interface` is for the causal-lm task; remove it.")
        super().__init__(model, tokenizer)
        self._functions = function_names(model.package)

    def runner(self, model: Model) -> Runner:
        is_whole = self._functions and not self._model.function
        if is_whole and function_names(model.package) != self._functions:
            raise InputError(
                "the reference has other functions than the model; choose one with --function."
            )
        return EachFunction(model) if is_whole else OneCall(model)

    def samples(self, source: DataSource, purpose: Purpose) -> Dataset:
        files = read_tensors(source, self._functions, self._model.inputs)
        if not self._functions:
            return files
        samples, chosen = by_function(self._model.package, files), self._model.function
        if chosen and not samples[chosen]:
            raise InputError(
                f"no file of {files.name} holds the inputs of the function '{chosen}'; give such "
                "files, or choose another `function`."
            )
        if chosen:
            return replace(files, samples=samples[chosen])
        result = "are rounded, not calibrated" if purpose == "calibration" else "are not scored"
        for function in (name for name in samples if not samples[name]):
            warn(f"{files.name} has no data for the function '{function}'; its weights {result}.")
        return replace(files, samples=bundled(samples))

    def used(self, sample: Sample) -> object:
        """The values of optional inputs, which neither a file nor the model's digest holds."""
        return [
            (name, repr(feature.default), feature.shapes.default)
            for model, _ in self._calls(sample)
            for name, feature in model.input_features.items()
            if feature.default is not None
        ]

    def check(self, data: Dataset) -> None:
        for sample in data.samples:
            for model, call in self._calls(sample):
                prepare_sample(model, call)

    def check_reference(self, reference: Model) -> None:
        for kind in ("inputs", "outputs"):
            ours, theirs = (
                {name: t.shape for name, t in getattr(m, kind).items()}
                for m in (self._model, reference)
            )
            if ours != theirs:
                raise other_reference(
                    f"the reference's {kind}, {theirs}, differ from the model's, {ours}"
                )

    @cached_property
    def _each(self) -> EachFunction:
        return EachFunction(self._model)

    def _calls(self, sample: Sample) -> list[tuple[Model, Sample]]:
        parts = [(self._each.runner(name).model, part) for name, part in sample.parts.items()]
        return parts or [(self._model, sample)]
