"""A dump read as a package that has no weights yet."""

from pathlib import Path

from quantlab.mil.blobs import BlobStore
from quantlab.mil.compiled import PROGRAM, Compiled, read_compiled, rebuild_model
from quantlab.mil.package import Package
from quantlab.mil.read import has_manifest
from quantlab.mil.text import read_program
from quantlab.mil.text.pasted import read_pasted
from quantlab.models.rebuild.finite import with_finite_literals
from quantlab.support.errors import InputError, warn


def read_weightless(path: Path, blobs: BlobStore) -> Package:
    """The model in a dump, whose blobs are to come from `blobs`. None is read yet."""
    try:
        spec, _, caveats = _read(path)
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror}.") from error
    for caveat in caveats:
        warn(caveat)
    return with_finite_literals(Package(path, spec, blobs))


def _read(path: Path) -> Compiled:
    if has_manifest(path):
        raise InputError(
            f"{path} is a package already, not a dump; give MIL text or a .mlmodelc folder."
        )
    if path.is_dir():
        if any(path.glob("weights/*.bin")):
            warn(f"{path} has weights, which are not used; every other command reads it as it is.")
        return read_compiled(path)
    kind, text = read_pasted(path)
    if kind != "mil":
        raise InputError(
            f"{path} cannot be rebuilt: it is a printed torch graph, which has no Core ML ops. "
            "`quantlab inspect` reads it, and `quantlab convert` takes the model as a .pt2 file."
        )
    if path.name == PROGRAM and (path.parent / "metadata.json").is_file():
        return read_compiled(path)
    if "tensor" in text and "<" not in text:
        raise InputError(
            f"{path} cannot be rebuilt: it has lost its <...> types, as happens when text is "
            "pasted through a web page, so its dtypes and shapes are unknown. Use the model.mil "
            "file itself; `quantlab inspect` reads what is left."
        )
    return rebuild_model(read_program(text, str(path)), None, path)
