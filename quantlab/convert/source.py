"""Finding a Hugging Face model's files, on disk or on the hub."""

import re
from dataclasses import dataclass
from pathlib import Path

from quantlab import progress
from quantlab.cache import file_digest, fingerprint
from quantlab.errors import InputError, first_line
from quantlab.files import user_path
from quantlab.quiet import silenced

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_MODEL_FILES = ["config.json", "model*.safetensors", "model.safetensors.index.json"]


@dataclass(frozen=True)
class Source:
    """`name` is a hub id or an absolute path; `revision` is the hub's commit, if there is one."""

    name: str
    folder: Path
    revision: str

    @property
    def digest(self) -> str:
        if self.revision:
            return self.revision
        files = sorted(file for pattern in _MODEL_FILES for file in self.folder.glob(pattern))
        return fingerprint({file.name: file_digest(file) for file in files})


def find_source(model: str) -> Source:
    path = user_path(model)
    if path.is_dir():
        source = Source(str(path.resolve()), path, "")
    elif path.exists():
        raise InputError(f"{path} is not a model: give a package, a model folder or a hub id.")
    elif _HUB_ID.fullmatch(model):
        folder = _download(model)
        source = Source(model, folder, folder.name)
    else:
        raise InputError(f"the model {model} does not exist; check the path.")
    if not (source.folder / "config.json").is_file():
        raise InputError(f"{model} is not a Hugging Face model: it has no config.json.")
    if not any(source.folder.glob("model*.safetensors")):
        raise InputError(
            f"{model} has no model.safetensors. quantlab does not load pickled weights, which "
            "can run code; load the model yourself and call save_pretrained."
        )
    return source


def _download(model: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        with progress.stage(f"Fetching {model}"), silenced():
            return Path(snapshot_download(model, allow_patterns=_MODEL_FILES))
    except Exception as error:  # The hub's client raises many kinds, its HTTP library's included.
        raise InputError(
            f"'{model}' is not a path here, and the Hugging Face hub did not give it "
            f"({first_line(error)}). Check the name, the network, and your login for a gated model."
        ) from error
