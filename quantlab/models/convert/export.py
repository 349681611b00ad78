"""Convert a torch module to an fp16 package, with `torch.export` and coremltools."""

import gc
import math
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import coremltools as ct
import numpy as np
import torch
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.frontend.torch.torch_op_registry import register_torch_op
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import ExportedProgram

from quantlab.mil.package import Package
from quantlab.mil.read import read_package
from quantlab.mil.repair import repair
from quantlab.mil.write import write_package
from quantlab.models.convert import ConversionError
from quantlab.models.convert.exact_positions import EXACT_CAST_PASS
from quantlab.models.convert.lazy_array import CAST_PASS
from quantlab.models.convert.lowering import lowered
from quantlab.models.convert.names import named_after
from quantlab.models.convert.safe_norms import PASS_NAME
from quantlab.support.errors import InputError, first_line
from quantlab.support.files import scratch_folder
from quantlab.support.quiet import silenced

Parameters = Iterable[tuple[str, torch.Tensor]]

_aten = torch.ops.aten
_ATTENTION = _aten.scaled_dot_product_attention.default


@register_torch_op(override=True)
def alias(context: Any, node: Any) -> None:
    """coremltools 9.0 lacks this op, which `torch.export` emits for a full slice."""
    context.add(mb.identity(x=context[node.inputs[0]], name=node.name))


def export(module: torch.nn.Module, /, *arguments: Any, **keywords: Any) -> ExportedProgram:
    """Tracing fails under NumPy 2.4, so every module goes through `torch.export`."""
    with conversion_errors():
        return torch.export.export(module, arguments, keywords)


def infer_lengths(graph: torch.fx.Graph) -> None:
    """Write each reshape's one flexible size as -1. coremltools would compute it from the input's
    length in int16 and fp16, wrongly for long inputs, and lose the sizes that are fixed."""
    for node in graph.nodes:
        if node.target in (_aten.view.default, _aten.reshape.default):
            sizes = [size if isinstance(size, int) else -1 for size in node.meta["val"].shape]
            if sizes.count(-1) == 1:
                node.args = (node.args[0], sizes)


def write_program(
    program: ExportedProgram,
    outputs: Iterable[str],
    parameters: Parameters,
    os: int,
    out: Path,
    metadata: Mapping[str, str],
    fused_attention: bool,
    inputs: Sequence[Any] | None = None,
    is_half: bool = True,
    is_simplified: bool = False,
    stream_divisor: float = 1,
) -> Package:
    """Write a package whose weights are named after `parameters`. `inputs` are coremltools' types,
    and by default the program's. Without `is_half`, only the outputs are fp16. If it
    `is_simplified`, torch computes all that follows from constants, and positions stay in fp32."""
    passes = ct.PassPipeline.DEFAULT
    passes.insert_pass(passes.passes.index("common::const_elimination") + 1, PASS_NAME)
    passes.set_options(PASS_NAME, {"divisor": str(stream_divisor)})
    if is_half:
        cast = EXACT_CAST_PASS if is_simplified else CAST_PASS
        passes.passes[passes.passes.index("common::add_fp16_cast")] = cast
    if is_simplified and program.range_constraints:
        passes.remove_passes(["common::add_int16_cast"])  # A length of sound needs more bits.
    with scratch_folder(out.parent) as scratch:
        raw = scratch / "raw.mlpackage"
        with conversion_errors(), _converting_in(scratch):
            program = lowered(program, is_simplified)
            attentions = program.graph.find_nodes(op="call_function", target=_ATTENTION)
            for node in attentions:
                _choose_form(node, fused_attention)
            ct.convert(
                program,
                inputs=inputs,
                outputs=[
                    ct.TensorType(name, dtype=None if is_half else np.float16) for name in outputs
                ],
                compute_precision=None if is_half else ct.precision.FLOAT32,
                minimum_deployment_target=getattr(ct.target, f"iOS{os}"),
                pass_pipeline=passes,
                package_dir=str(raw),
                skip_model_load=True,
            )
        package = named_after(read_package(raw), parameters)
        if (attentions or is_simplified) and not fused_attention:
            package, _ = repair(package, ["mask"])
        return write_package(package, out, metadata=metadata)


@contextmanager
def conversion_errors() -> Iterator[None]:
    """Run torch or coremltools quietly and with no gradients; a failure gives one message."""
    # This cache keeps strides from exports under other settings, which would change the graph.
    FakeTensorMode.cache_clear()
    try:
        with silenced(), torch.no_grad():
            yield
    except (InputError, OSError):
        raise
    except Exception as error:  # Either library can fail in any way on an unusual model.
        raise ConversionError(first_line(error)) from error


@contextmanager
def _converting_in(scratch: Path) -> Iterator[None]:
    """coremltools stages weights in `tempfile`'s folder, which a killed run would not clear. It
    also makes millions of objects, which the garbage collector would scan repeatedly."""
    previous, tempfile.tempdir, was_collecting = tempfile.tempdir, str(scratch), gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        tempfile.tempdir = previous
        if was_collecting:
            gc.enable()
        gc.collect()


def _choose_form(attention: Any, is_fused: bool) -> None:
    """coremltools keeps attention as one op only if no scale is given, even the default one."""
    default = float(attention.args[0].meta["val"].shape[-1] ** -0.5)
    scale = attention.kwargs.get("scale")
    if not is_fused:
        attention.update_kwarg("scale", default if scale is None else scale)
    elif math.isclose(scale or default, default):
        attention.kwargs = {key: value for key, value in attention.kwargs.items() if key != "scale"}
