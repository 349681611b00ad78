"""Outputs that appear whole or not at all, and never at the cost of an input."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from quantlab.errors import InputError


def check_apart(out: Path, source: Path) -> None:
    """Refuse an output that is the input, lies inside it, or holds it."""
    target, origin = out.resolve(), source.resolve()
    if target.is_relative_to(origin) or origin.is_relative_to(target):
        raise InputError(f"the output {out} overlaps the input {source}; choose another path.")


@contextmanager
def staged(out: Path) -> Iterator[Path]:
    """Yield a path at which to build a file or folder; it replaces `out` if nothing is raised."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=f".{out.name}.", suffix=".tmp", dir=out.parent))
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}; choose another path.") from error
    try:
        draft = scratch / out.name
        yield draft
        if draft.is_dir() and out.exists():
            # A rename cannot replace a folder, so the old one steps aside first.
            out.rename(scratch / f"{out.name}.old")
        draft.replace(out)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
