"""A strict check of a package, stricter than coremltools' loader. It never reads a weight.

Sources may omit defaults or misstate their version, which `upgrade` repairs: validate its result.
"""

from quantlab.mil.package import Package, Stage
from quantlab.mil.validate.blobs import check_blobs
from quantlab.mil.validate.description import (
    check_description,
    check_function_list,
    check_pipeline,
    needed_os,
)
from quantlab.mil.validate.ops import check_function, check_name
from quantlab.mil.validate.scope import Fault, about, reported
from quantlab.mil.versions import OPSET_NAMES, SPECIFICATION_VERSIONS


def validate(package: Package) -> None:
    """Raise an `InputError` that names the first fault in a package on disk."""
    validate_program(package)
    with reported():
        check_blobs(package)


def validate_program(package: Package) -> None:
    """Every check but those on the layout of the weight files; the package may be in memory."""
    for stage in package.stages:
        if stage.kind == "mlProgram":
            _check_stage(stage)
    with reported():
        check_pipeline(package.spec)


def place_of(stage: Stage, function: str) -> str:
    """How a message refers to a function."""
    return f"function '{function}'" + (f" of stage '{stage.name}'" if stage.name else "")


def _check_stage(stage: Stage) -> None:
    with reported(f"stage '{stage.name}'" if stage.name else ""):
        if stage.spec.mlProgram.version != 1:
            raise Fault(f"the program's version is {stage.spec.mlProgram.version}, not 1")
        check_function_list(stage)
    for name, function in stage.functions.items():
        with reported(place_of(stage, name)):
            _check_version(stage, function.os)
            with about("the function"):
                check_name(name, function.os)
            check_function(function, stage.spec.mlProgram.functions[name])
            check_description(function, stage.description(name))


def _check_version(stage: Stage, os: int) -> None:
    version = stage.spec.specificationVersion
    if version != SPECIFICATION_VERSIONS[os]:
        raise Fault(
            f"the opset {OPSET_NAMES[os]} goes with specification version "
            f"{SPECIFICATION_VERSIONS[os]}, not {version}"
        )
    needed, feature = needed_os(stage.spec.description)
    if needed > os:
        raise Fault(f"{feature} needs iOS {needed}, but the opset is that of iOS {os}")
