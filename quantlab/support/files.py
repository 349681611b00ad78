"""Write outputs atomically, without overwriting an input."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from quantlab.support.errors import InputError, writing
from quantlab.support.scratch import DRAFTS, owned_folder, publish


def user_path(path: str | Path) -> Path:
    """Expand `~`. As in a shell, `~name` stays as it is if there is no such user."""
    with suppress(RuntimeError):
        return Path(path).expanduser()
    return Path(path)


def check_package_out(out: Path, force: bool, how_to_force: str) -> None:
    """Refuse a path that already exists, or that Core ML would not open as a package."""
    if out.suffix != ".mlpackage":
        raise InputError(f"the output {out} must end in .mlpackage, which Core ML requires.")
    if out.exists() and not force:
        raise InputError(f"{out} already exists; choose another path, or {how_to_force}.")


def is_same(path: Path, other: Path) -> bool:
    """Names are not enough to tell: a Mac's disk ignores their case and their Unicode form."""
    with suppress(OSError):
        return path.samefile(other)
    return path.resolve() == other.resolve()


def lies_in(path: Path, folder: Path) -> bool:
    """Whether `path` is `folder`, or lies inside it. Neither needs to exist."""
    return any(is_same(place, folder) for place in (path, *path.resolve().parents))


def check_apart(out: Path, source: Path) -> None:
    """Refuse an output that is the input, lies inside it, or holds it."""
    if lies_in(out, source) or lies_in(source, out):
        raise InputError(f"the output {out} overlaps the input {source}; choose another path.")


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """Yield an empty temporary folder. If this run is killed, a later one removes it."""
    parent = parent or Path(tempfile.gettempdir())
    with writing(parent), owned_folder(parent, is_hidden=False) as folder:
        (folder / "files").mkdir()
        yield folder / "files"


@contextmanager
def staged(out: Path, within: Path | None = None) -> Iterator[Path]:
    """Yield a path at which to build a file or folder; it replaces `out` if nothing is raised.

    The draft lies beside `out`, or in the folder `within`, which must be on the same disk.
    """
    with _drafts(out, out.parent, within or out.parent) as drafts:
        draft = drafts / out.name
        yield draft
        if draft.is_dir() and out.exists():
            assert within is None
            publish(drafts.parent, [out.name])
        else:
            draft.replace(out)


@contextmanager
def staged_together(out: Path) -> Iterator[Path]:
    """Yield an empty folder. Its contents move into `out` together if nothing is raised."""
    if not out.exists():
        with staged(out) as draft:
            draft.mkdir()
            yield draft
        return
    with _drafts(out, out, out) as drafts:
        yield drafts
        publish(drafts.parent, sorted(path.name for path in drafts.iterdir()))


@contextmanager
def _drafts(out: Path, parent: Path, within: Path) -> Iterator[Path]:
    with writing(out), ExitStack() as stack:
        try:
            parent.mkdir(parents=True, exist_ok=True)
            drafts = stack.enter_context(owned_folder(within)) / DRAFTS
        except OSError as error:
            file = next((path for path in out.parents if os.path.isfile(path)), None)  # noqa: PTH113
            cause = f"{file} is a file, not a folder" if file else error.strerror
            raise InputError(f"cannot write {out}: {cause}; choose another path.") from error
        drafts.mkdir()
        yield drafts
