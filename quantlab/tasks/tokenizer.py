"""Find and load the tokenizer that goes with a package."""

import hashlib
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from quantlab.mil.package import Package
from quantlab.mil.part_files import folder_of
from quantlab.mil.provenance import HUB_NAME, TOKENIZER_KEY, source_of
from quantlab.support.cache import fingerprint
from quantlab.support.errors import InputError, first_line
from quantlab.support.filenames import TOKENIZER
from quantlab.support.files import user_path
from quantlab.support.hub import HUB_ID, split_revision
from quantlab.support.quiet import silenced
from quantlab.support.trust import check_for_code, is_trusted

_COMMIT = re.compile("[0-9a-f]{40}")


def pinned_source(package: Package) -> str | None:
    """The folder that a package was converted from, or the hub id with the commit of that day."""
    name, commit = source_of(package), package.metadata.get("quantlab.revision", "")
    repository, _ = split_revision(name or "")
    is_remote = HUB_ID.fullmatch(repository) and not user_path(repository).exists()
    return f"{repository}@{commit}" if is_remote and _COMMIT.fullmatch(commit) else name


def folder_digest(digests: Mapping[str, str]) -> str:
    return fingerprint(sorted(digests.items()))


def own_folder(package: Package) -> str | None:
    """The package's folder, if it still holds the tokenizer that was written with the package."""
    if TOKENIZER_KEY not in package.metadata:
        return None
    folder = package.path if len(package.parts) > 1 else package.path.absolute().parent
    files = (folder / name for name in TOKENIZER)
    digests = {f.name: hashlib.sha256(f.read_bytes()).hexdigest() for f in files if f.is_file()}
    return str(folder) if folder_digest(digests) == package.metadata[TOKENIZER_KEY] else None


def locate(name: str) -> tuple[Path, str | None]:
    """Split a folder, a hub id or `id@revision` into a place and a revision."""
    repository, revision = split_revision(name)
    if revision and user_path(repository).exists():
        raise InputError(f"{repository} is a path, so it has no revisions; remove @{revision}.")
    return user_path(repository), revision


def tokenizer_name(package: Package, given: str | None) -> str:
    """The one given; or else the one written beside the package, that of its source, or the one
    that its publisher gives."""
    if name := given or own_folder(package) or pinned_source(package) or _published(package):
        return name
    raise InputError(
        f"{package.path.name} does not say which tokenizer it needs; set `tokenizer` or "
        "--tokenizer to a hub id or a folder."
    )


def _published(package: Package) -> str | None:
    """The one among a model's parts, or else that of the hub model which its metadata names."""
    folder, name = folder_of(package), package.metadata.get(HUB_NAME, "")
    if folder and any(
        (folder / file).is_file() for file in ("tokenizer.json", "tokenizer_config.json")
    ):
        return str(folder)
    return name if HUB_ID.fullmatch(name) and "quantlab.task" not in package.metadata else None


def load(loader: Callable[..., Any], what: str, name: str, file: str) -> Any:
    """Call one of transformers' loaders. `file` is what a folder needs for `what`."""
    place, revision = locate(name)
    if name.startswith((".", "/", "~")) and not place.exists():
        raise InputError(f"cannot load {what} from {name}, which does not exist; check the path.")
    try:
        with silenced():
            return loader(str(place), revision=revision or "main", trust_remote_code=is_trusted())
    except Exception as error:  # transformers and the hub's client raise many kinds.
        check_for_code(error, name)
        raise InputError(
            f"cannot load {what} from {name} ({first_line(error)}); {_remedy(file)}."
        ) from error


def load_tokenizer(name: str) -> Any:
    with silenced():
        from transformers import AutoTokenizer

    tokenizer = load(AutoTokenizer.from_pretrained, "a tokenizer", name, "tokenizer.json")
    # For a folder with no tokenizer files, transformers makes one that knows no words.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise InputError(f"{name} has no tokenizer; {_remedy('tokenizer.json')}.")
    return tokenizer


def _remedy(file: str) -> str:
    return f"set `tokenizer` or --tokenizer to a hub id, or a folder with a {file}"
