"""Small packages built by coremltools, so that what the tests read is not our own writing."""

import coremltools as ct
import numpy as np
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import types

DTYPES = {"fp16": types.fp16, "fp32": types.fp32, "int32": types.int32, "bool": types.bool}


def target(os):
    return getattr(ct.target, f"iOS{os}")


def build(path, body, inputs, os=18, **options):
    """Save the program `body(*inputs)` just as it is written, with no optimizing passes.

    Each of `inputs` is a pair of a shape and a dtype's name, or one of coremltools' specs.
    """
    specs = [mb.TensorSpec(i[0], DTYPES[i[1]]) if isinstance(i, tuple) else i for i in inputs]
    program = mb.program(input_specs=specs, opset_version=target(os))(body)
    model = ct.convert(
        program,
        minimum_deployment_target=target(os),
        compute_precision=ct.precision.FLOAT32,
        pass_pipeline=ct.PassPipeline.EMPTY,
        skip_model_load=True,
        **options,
    )
    model.save(str(path))
    return path


def normal(*shape, seed=0, scale=0.1, dtype=np.float16):
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(dtype)


def reload_with_coremltools(path):
    """coremltools' own reading of a package, which checks its types and blobs."""
    from coremltools.converters.mil.frontend.milproto.load import load

    model = ct.models.MLModel(str(path), skip_model_load=True)
    spec = model.get_spec()
    return load(spec, spec.specificationVersion, model.weights_dir)


def decoded_by_coremltools(path):
    """Each float constant of rank 2 or more that a package computes with, by name."""
    values = {}
    for function in reload_with_coremltools(path).functions.values():
        for op in function.operations:
            is_constant = op.op_type == "const" or op.op_type.startswith("constexpr_")
            output = op.outputs[0] if is_constant else None
            if output is None or len(output.shape) < 2 or not types.is_float(output.dtype):
                continue
            if not any(child.op_type.startswith("constexpr_") for child in output.child_ops):
                is_plain = op.op_type == "const"
                values[output.name] = output.val if is_plain else op.materialized_val_inference()
    return values


def linear_package(path, weight, os=18):
    """One `linear`, whose weight is named `w`."""
    dtype = "fp16" if weight.dtype == np.float16 else "fp32"

    def body(x):
        bias = np.zeros(len(weight), weight.dtype)
        return mb.linear(x=x, weight=mb.const(val=weight, name="w"), bias=bias, name="y")

    return build(path, body, [((4, weight.shape[1]), dtype)], os)
