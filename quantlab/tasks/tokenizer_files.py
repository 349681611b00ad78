"""Copy a tokenizer's files beside a package, and find them there again.

They are the source's own files. What transformers would save names classes that other runtimes,
and its own earlier versions, do not know.
"""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from quantlab.mil.package import Package
from quantlab.mil.provenance import TOKENIZER_KEY
from quantlab.support.errors import InputError, warn
from quantlab.support.filenames import TOKENIZER
from quantlab.support.files import scratch_folder
from quantlab.support.quiet import silenced
from quantlab.tasks.tokenizer import folder_digest, load, load_tokenizer, tokenizer_name

_NEEDED = ("tokenizer.json", "tokenizer_config.json")
"""All that the Swift runtimes read of a tokenizer itself."""

_LEFT_BEHIND = ("modules.json", "additional_chat_templates/*")
"""These affect scores too, but lead into other folders."""


@dataclass(frozen=True)
class TokenizerFiles:
    """`is_whole` says that the files can stand for their source in every way."""

    contents: Mapping[str, bytes] = field(default_factory=dict)
    is_whole: bool = False

    @property
    def digests(self) -> dict[str, str]:
        return {name: hashlib.sha256(data).hexdigest() for name, data in self.contents.items()}

    @property
    def metadata(self) -> dict[str, str]:
        """By this, a package knows the files beside it for its own."""
        return {TOKENIZER_KEY: folder_digest(self.digests)} if self.is_whole else {}

    def in_the_way(self, folder: Path, own: Collection[str] = ()) -> list[str]:
        """Files other than `own` that writing would replace, or that would be read with these."""

        def is_same(path: Path) -> bool:
            return path.is_file() and path.read_bytes() == self.contents.get(path.name)

        paths = (folder / name for name in TOKENIZER if self.contents and name not in own)
        return [p.name for p in paths if (p.exists() or p.is_symlink()) and not is_same(p)]

    def write(self, draft: Path, present: Collection[str] = ()) -> None:
        for name in self.contents.keys() - set(present):
            (draft / name).write_bytes(self.contents[name])


def tokenizer_files(package: Package, given: str | None = None) -> TokenizerFiles:
    """A package is of use without them, so their absence is only a warning."""
    try:
        return _read(tokenizer_name(package, given))
    except InputError as error:
        warn(f"no tokenizer is written beside the package: {error}")
        return TokenizerFiles()


def _read(name: str) -> TokenizerFiles:
    source = load(_folder, "a tokenizer", name, _NEEDED[0])
    found = {file: (source / file).read_bytes() for file in TOKENIZER if (source / file).is_file()}
    if not all(file in found for file in _NEEDED):
        with scratch_folder() as scratch, silenced():
            load_tokenizer(name).save_pretrained(scratch)
            saved = (scratch / file for file in _NEEDED)
            found = {path.name: path.read_bytes() for path in saved if path.exists()} | found
    names_code = any(b'"auto_map"' in data for file, data in found.items() if "config" in file)
    lacks = any(any(source.glob(pattern)) for pattern in _LEFT_BEHIND)
    return TokenizerFiles(found, not names_code and not lacks)


def _folder(place: str, revision: str, **_: Any) -> Path:
    if Path(place).is_dir():
        return Path(place)
    from huggingface_hub import snapshot_download

    patterns = [*TOKENIZER, *_LEFT_BEHIND]
    return Path(snapshot_download(place, revision=revision, allow_patterns=patterns))
