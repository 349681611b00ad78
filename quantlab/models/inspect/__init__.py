"""What a model or a graph dump holds and how it was quantized. Needs no weights.

Only the feeding of a language model with positions, masks or caches needs torch.
"""

from dataclasses import replace
from pathlib import Path

from quantlab.mil.blobs import inside, is_fetched
from quantlab.mil.compiled import PROGRAM, is_compiled
from quantlab.mil.parts import joined, packages_in
from quantlab.mil.read import read_package
from quantlab.mil.text.pasted import read_dump, read_pasted
from quantlab.models.inspect.feeding import with_feeding
from quantlab.models.inspect.programs import inspect_package, inspect_parts, inspect_text
from quantlab.models.inspect.report import Report
from quantlab.models.inspect.torch_graphs import inspect_graph
from quantlab.support.errors import InputError
from quantlab.support.files import user_path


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
    if parts := packages_in(path):
        package = joined(
            {name: read_package(own, needs_weights=False) for name, own in parts.items()}
        )
        return with_feeding(inspect_parts(package, str(path)), package)
    if not is_compiled(path):
        return _inspected(path, "package")
    if not inside(path, PROGRAM).is_file() or any(map(is_fetched, path.glob("weights/*.bin"))):
        return _inspected(path, "compiled model")
    report = inspect_text(read_dump(path / PROGRAM), str(path / PROGRAM), "compiled model")
    return replace(report, source=str(path))


def _inspected(path: Path, format_name: str) -> Report:
    package = read_package(path, needs_weights=False)
    return with_feeding(inspect_package(package, format_name), package)
