"""Which devices a Mac has, and each one's share of the cost that Core ML plans for a function."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from quantlab.mil.compiled import is_compiled
from quantlab.support.errors import InputError, first_line
from quantlab.support.files import scratch_folder
from quantlab.support.quiet import silenced

UNITS = {"cpu": "CPU_ONLY", "gpu": "CPU_AND_GPU", "ane": "CPU_AND_NE", "all": "ALL"}
"""Core ML may always fall back on the CPU, so a unit is allowed and never forced."""

DEVICES = {"cpu": "CPU", "gpu": "GPU", "ane": "Neural Engine"}


def why_no_unit(unit: str) -> str | None:
    """The device that this Mac lacks. A virtual one has no Neural Engine, and there a load that
    allows it is reported to hang."""
    with silenced():
        import coremltools as ct

        try:
            present = set(map(_key, ct.models.MLModel.get_available_compute_devices()))
        except Exception:  # coremltools raises plain `Exception`. Loading will tell more.
            return None
    needed = "ane" if unit == "all" else unit
    return None if needed in present else f"this Mac has no {DEVICES[needed]}"


def cost_shares(path: Path, function: str, unit: str) -> dict[str, float]:
    """A share for each of `DEVICES`. An op whose device is not known counts for none of them."""
    costs, total = dict.fromkeys(DEVICES, 0.0), 0.0
    with silenced(), scratch_folder() as folder:
        import coremltools as ct

        try:
            # A plan of anything but a compiled model aborts the process.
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
                if usage and (key := _key(usage.preferred_compute_device)):
                    costs[key] += cost.weight
    if not sum(costs.values()) > 0:
        # coremltools has no way to ask for the plan of any function but the default one.
        raise InputError("Core ML's compute plan gives no costs for it")
    return {key: cost / total for key, cost in costs.items()}


def placement(shares: Mapping[str, float]) -> str:
    """Such as `Neural Engine 97%, CPU 3%`."""
    ranked = sorted(shares.items(), key=lambda pair: -pair[1])
    return ", ".join(f"{DEVICES[key]} {share:.0%}" for key, share in ranked if share >= 0.005)


def compiled_folder(path: Path) -> str:
    """A compiled model may have been named by the program in it."""
    return str(path if path.is_dir() else path.parent)


def _key(device: object) -> str | None:
    keys = {f"ML{name.replace(' ', '')}ComputeDevice": key for key, name in DEVICES.items()}
    return keys.get(type(device).__name__)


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
