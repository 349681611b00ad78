"""Where Core ML plans to run a function: each device's share of the cost that it estimates."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from quantlab.mil.compiled import is_compiled
from quantlab.runtime.coreml import UNITS, compiled_folder
from quantlab.support.errors import InputError, first_line
from quantlab.support.files import scratch_folder
from quantlab.support.quiet import silenced

DEVICES = {"cpu": "CPU", "gpu": "GPU", "ane": "Neural Engine"}


def cost_shares(path: Path, function: str, unit: str) -> dict[str, float]:
    """A share for each of `DEVICES`. An op whose device is not known counts for none of them."""
    costs, total = dict.fromkeys(DEVICES, 0.0), 0.0
    with silenced(), scratch_folder() as folder:
        import coremltools as ct

        classes = {
            key: getattr(ct.models.compute_device, f"ML{name.replace(' ', '')}ComputeDevice")
            for key, name in DEVICES.items()
        }
        try:
            if is_compiled(path):
                compiled = compiled_folder(path)
            else:
                compiled = ct.utils.compile_model(str(path), str(folder / "model.mlmodelc"))
            plan = ct.models.compute_plan.MLComputePlan.load_from_path(
                compiled, ct.ComputeUnit[UNITS[unit]]
            )
        except Exception as error:  # coremltools raises plain `Exception`.
            raise InputError(first_line(error)) from error
        for op in _ops(plan.model_structure, function):
            if cost := plan.get_estimated_cost_for_mlprogram_operation(op):
                usage = plan.get_compute_device_usage_for_mlprogram_operation(op)
                total += cost.weight
                for key, kind in classes.items():
                    if usage and isinstance(usage.preferred_compute_device, kind):
                        costs[key] += cost.weight
    if not sum(costs.values()) > 0:
        # coremltools has no way to ask for the plan of any function but the default one.
        raise InputError("Core ML's compute plan gives no costs for it")
    return {key: cost / total for key, cost in costs.items()}


def _ops(structure: Any, function: str) -> Iterator[Any]:
    if structure.pipeline:
        for _, stage in structure.pipeline.sub_models:
            yield from _ops(stage, function)
    elif structure.program and function in structure.program.functions:
        blocks = [structure.program.functions[function].block]
        while blocks:
            for op in blocks.pop().operations:
                blocks += op.blocks
                yield op
