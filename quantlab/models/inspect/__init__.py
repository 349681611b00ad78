"""What a model or a graph dump holds and how it was quantized. Needs no torch and no weights."""

from dataclasses import replace
from pathlib import Path

from quantlab.mil.compiled import PROGRAM, is_compiled
from quantlab.mil.read import MANIFEST, read_package
from quantlab.mil.text.pasted import read_dump, read_pasted
from quantlab.models.inspect.programs import inspect_package, inspect_text
from quantlab.models.inspect.report import Report
from quantlab.models.inspect.torch_graphs import inspect_graph
from quantlab.support.errors import InputError
from quantlab.support.files import user_path
from quantlab.support.text_file import is_lfs_pointer


def inspect_model(path: str | Path) -> Report:
    """Inspect a package, a compiled model, MIL text or a printed torch graph."""
    path = user_path(path)
    if not path.exists():
        raise InputError(
            f"{path} does not exist; give a package, a compiled model or a dump. A hub model "
            "needs `quantlab convert` first."
        )
    if path.is_file() and path.suffix != ".mlmodel":
        dump = read_pasted(path)
        if dump.kind == "torch":
            return inspect_graph(dump.text, str(path))
        return inspect_text(dump.text, str(path), "MIL text")
    if not is_compiled(path) or (path / MANIFEST).exists():
        return inspect_package(read_package(path), "package")
    if not (path / PROGRAM).is_file() or _has_weights(path):
        return inspect_package(read_package(path), "compiled model")
    report = inspect_text(read_dump(path / PROGRAM), str(path / PROGRAM), "compiled model")
    return replace(report, source=str(path))


def _has_weights(folder: Path) -> bool:
    """A clone made without Git LFS has pointers in their place."""
    for file in folder.glob("weights/*.bin"):
        if file.is_file():
            with file.open("rb") as stream:
                return not is_lfs_pointer(stream.read(32))
    return False
