"""Which schemes suit a target. This follows published guidance; none of it is measured."""

from quantlab.weights.schemes import Scheme, parse_scheme
from quantlab.weights.schemes.palette import MIN_NEURAL_ENGINE_GROUP

_BEFORE_IOS_18 = ("lut2", "lut4", "lut6", "int8", "fp16")
_NEURAL_ENGINE = ("lut3-g16", "lut4-g16", "lut6-g16", "int8", "fp16")
_GPU_OR_CPU = ("lut3-g16", "lut4-g16", "int4-b64", "int4-b32", "lut6-g16", "int8", "fp16")

_MOST_TABLE_VALUES = 256


def search_schemes(os: int | None, compute: str | None) -> list[Scheme]:
    """The schemes that a search tries, smallest first. The default target is iOS 18's GPU."""
    newer = _NEURAL_ENGINE if compute == "ane" else _GPU_OR_CPU
    return [parse_scheme(name) for name in (_BEFORE_IOS_18 if os and os < 18 else newer)]


def why_unsuited(scheme: Scheme, compute: str | None) -> str | None:
    """Why a scheme is reported not to run on a compute unit, and the remedy; else None."""
    if compute != "ane":
        return None
    if scheme.block:
        return (
            "per-block weights are reported to leave the Neural Engine; use a per-channel scheme, "
            "a palette or `compute: gpu`."
        )
    if scheme.scaled:
        return (
            "a scale after a table is reported to stop the Neural Engine from loading the model; "
            "use a palette without `-scaled`, or `compute: gpu`."
        )
    if scheme.width * 2 ** (scheme.bits * scheme.width) > _MOST_TABLE_VALUES and scheme.width > 1:
        return (
            f"a vector palette of over {_MOST_TABLE_VALUES} values is reported to leave the Neural "
            "Engine; use fewer bits or `compute: gpu`."
        )
    if scheme.group and scheme.group < MIN_NEURAL_ENGINE_GROUP:
        return (
            f"tables of fewer than {MIN_NEURAL_ENGINE_GROUP} rows are reported to leave the Neural "
            "Engine; use a larger group or `compute: gpu`."
        )
    return None
