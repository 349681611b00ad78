"""Checking that a repair left a model's fp32 outputs as they were."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from quantlab.mil.package import Package
from quantlab.mil.program import Function
from quantlab.mil.repair import repair
from quantlab.mil.repair.graph import Graph
from quantlab.mil.repair.masks import Masks
from quantlab.mil.validate import place_of
from quantlab.runs.verify.synthetic import attempts
from quantlab.runtime.model import Model
from quantlab.support.errors import InputError, first_line, warn
from quantlab.tasks.data.samples import Sample
from quantlab.tasks.runner import whole
from quantlab.tasks.task import Task

TOLERANCE = 5e-3
"""Of a value's size plus its output's mean size. fp32 keeps a score to only 0.004 beside a mask of
-65504, which shows in a row that is wholly hidden; other rounding is far smaller."""

_CODED_TOLERANCE = 0.1
"""Where activations are quantized, rounding in the last place can move one by a whole step."""

_Outputs = Mapping[str, Tensor]


def check_repair(
    source: Package,
    repaired: Package,
    task: Task | None = None,
    samples: Sequence[Sample] = (),
    *,
    function: str | None = None,
    device: str = "auto",
    seed: int = 0,
) -> float | None:
    """Run both models in fp32, and raise an `InputError` if an output differs.

    The task's samples check what `function` runs, and synthetic inputs check each other function
    that changed. One that nothing can check draws a warning. Returns the largest difference, as
    `TOLERANCE` measures it, or None if nothing was compared.
    """
    if repaired is source:
        return None
    gaps: list[float | None] = []
    checked: set[Function] = set()
    if task is not None and samples:
        run = partial(_run_samples, task, samples, function, device, seed)
        gaps.append(_compare(source, repaired, run, run(source), "the samples"))
        if gaps[0] is not None:
            model = Model(source, function, device=device, leading_programs=True)
            checked = {executor.function for executor in model.executors}
    for part, new, name, old, place in _changed(source, repaired):
        if old not in checked:
            gaps.append(_check_synthetic(part, new, name, old, place, device, seed))
    return max((gap for gap in gaps if gap is not None), default=None)


def _changed(
    source: Package, repaired: Package
) -> Iterator[tuple[Package, Package, str, Function, str]]:
    """Each function that differs: both parts, its name for `Model`, itself, and words for it."""
    for key, part in source.parts.items():
        new = repaired.parts[key]
        for before, after in zip(part.stages, new.stages, strict=True):
            for name, function in before.functions.items():
                if before.spec.mlProgram.functions[name] != after.spec.mlProgram.functions[name]:
                    place = f"{place_of(before, name)} of {part.path.name}"
                    yield part, new, before.name or name, function, place


def _check_synthetic(
    source: Package,
    repaired: Package,
    name: str,
    function: Function,
    place: str,
    device: str,
    seed: int,
) -> float | None:
    reason = "its outputs are not finite"
    try:
        tries = list(attempts(Model(source, name, device=device), seed))
    except InputError as error:
        tries, reason = [], first_line(error)
    switches = Masks(Graph(function)).inputs
    gaps = []
    for calls in tries:
        for inputs in calls:
            inputs.update({key: _padding_mask(inputs[key]) for key in switches & inputs.keys()})
        run = partial(_run_calls, calls, name, device, seed)
        try:
            expected = run(source)
        except InputError as error:
            reason = first_line(error)
            continue
        gap = _compare(source, repaired, run, expected, f"synthetic inputs to {place}")
        # No difference at all may mean that only zeros reached the norms, so try on.
        if gap:
            return gap
        gaps.append(gap)
    if 0 in gaps:
        return 0.0
    reason = reason.rstrip(".")
    warn(f"the repair of {place} is not checked, as it takes no synthetic input ({reason}).")
    return None


def _padding_mask(like: np.ndarray) -> np.ndarray:
    """Ones, with zeros in the last quarter of each row."""
    mask = np.ones_like(like)
    if mask.ndim:
        mask[..., mask.shape[-1] - mask.shape[-1] // 4 :] = 0
    return mask


@torch.no_grad()
def _run_samples(
    task: Task,
    samples: Sequence[Sample],
    function: str | None,
    device: str,
    seed: int,
    package: Package,
) -> _Outputs:
    runner = task.runner(Model(package, function, device=device, leading_programs=True))
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        return {
            f"'{name}' of {sample.name}": whole(value)
            for sample in samples
            for name, value in runner.run(sample).items()
        }


@torch.no_grad()
def _run_calls(
    calls: Sequence[Mapping[str, np.ndarray]], name: str, device: str, seed: int, package: Package
) -> _Outputs:
    model, outputs = Model(package, name, device=device), {}
    state = model.make_state()
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        for index, inputs in enumerate(calls):
            for key, value in model.forward(model.prepare(inputs, state)).items():
                # A classifier gives its probabilities in a dictionary.
                value = (
                    torch.tensor(list(map(float, value.values())))
                    if isinstance(value, dict)
                    else value
                )
                if isinstance(value, Tensor):
                    outputs[f"'{key}'" + (f" of call {index + 1}" if index else "")] = value
    return outputs | {f"'{key}'": cell.value for key, cell in state.cells.items()}


def _compare(
    source: Package,
    repaired: Package,
    run: Callable[[Package], _Outputs],
    expected: _Outputs,
    inputs: str,
) -> float | None:
    """None if the source gives no finite value."""
    if any(value.isnan().any() for value in expected.values()):
        # An infinite mask makes NaN in fp32 too. With finite masks the norms can still be checked.
        finite = run(repair(source, ["mask"])[0])
        expected = {
            name: finite[name] if value.isnan().any() else value for name, value in expected.items()
        }
    is_coded = any(op.type == "quantize" for f in source.functions for op in f.ops)
    actual, gaps = run(repaired), []
    for name, value in expected.items():
        gap = _gap(value.float(), actual[name].float())
        if gap is not None and not gap <= (_CODED_TOLERANCE if is_coded else TOLERANCE):
            raise InputError(
                f"repairing fp16 overflow changed the fp32 output {name} on {inputs} (by {gap:.3g} "
                "of its size), so the repair cannot be used. Set `repair: false` or leave out "
                "--repair, and keep the model's norms and masks in fp32 when you convert it."
            )
        gaps.append(gap)
    return max((gap for gap in gaps if gap is not None), default=None)


def _gap(expected: Tensor, actual: Tensor) -> float | None:
    if expected.shape != actual.shape:
        return torch.inf
    is_finite = expected.isfinite()
    if not is_finite.all():
        if (expected.isinf() & (actual != expected)).any():
            return torch.inf
        expected, actual = expected[is_finite], actual[is_finite]
    if not expected.numel():
        return None
    size = expected.abs()
    size += size.mean() + torch.finfo(torch.float32).tiny
    return ((actual - expected).abs_() / size).nan_to_num(torch.inf, torch.inf).max().item()
