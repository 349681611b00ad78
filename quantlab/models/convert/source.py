"""Find a Hugging Face model's files, on disk or on the hub."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from quantlab.support import progress
from quantlab.support.cache import file_digest, fingerprint
from quantlab.support.errors import InputError, first_line
from quantlab.support.files import user_path
from quantlab.support.hub import HUB_ID, split_revision
from quantlab.support.quiet import silenced
from quantlab.support.text_file import read_json
from quantlab.support.trust import is_trusted
from quantlab.tasks import TASKS

_MODEL_FILES = ["config.json", "model*.safetensors", "model.safetensors.index.json"]
_OTHER_FILES = [
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "tokenizer_config.json",
    "*/config.json",
    "*/model.safetensors",
    "preprocessor_config.json",
    "processor_config.json",
    "generation_config.json",
]
"""The files that affect the conversion of any model but a language model."""

_CODE = "*.py"


@dataclass(frozen=True)
class Source:
    """`name` is a hub id or a path, `revision` is the hub's commit, and `kind` a converter."""

    name: str
    folder: Path
    revision: str
    kind: str

    @property
    def pinned(self) -> str:
        """A name under which the hub gives these files, whatever it is given later."""
        return f"{self.name}@{self.revision}" if self.revision else self.name

    @cached_property
    def digest(self) -> str:
        if self.revision:
            return self.revision
        patterns = _MODEL_FILES + (_OTHER_FILES if self.kind != "causal-lm" else [])
        files = (file for pattern in patterns for file in self.folder.glob(pattern))
        return fingerprint({f.relative_to(self.folder).as_posix(): file_digest(f) for f in files})

    @property
    def code(self) -> list[str]:
        """Identifies the model's own code, if it has any and that may run."""
        if not is_trusted() or "auto_map" not in read_json(self.folder / "config.json"):
            return []
        return [fingerprint({file.name: file_digest(file) for file in self.folder.glob(_CODE)})]


def find_source(model: str, task: str | None = None) -> Source:
    """`task` decides the kind of a model that could serve several."""
    path, (hub_id, asked) = user_path(model), split_revision(model)
    if path.is_dir():
        name, folder, revision = str(path.resolve()), path, ""
    elif path.exists():
        raise InputError(f"{path} is not a model: give a package, a model folder or a hub id.")
    elif HUB_ID.fullmatch(hub_id):
        folder = _download(hub_id, asked, _MODEL_FILES + _OTHER_FILES + [_CODE] * is_trusted())
        name, revision = hub_id, folder.name
    else:
        raise InputError(f"the model {model} does not exist; check the path.")
    if not (folder / "config.json").is_file():
        raise InputError(
            f"{model} is not a Hugging Face model: it has no config.json. Nor does it hold a "
            "package; give a .mlpackage, a model folder or a hub id."
        )
    if not any(folder.glob("model*.safetensors")):
        raise InputError(
            f"{model} has no model.safetensors. quantlab does not load pickled weights, which "
            "can run code; load the model yourself and call save_pretrained."
        )
    return Source(name, folder, revision, _kind(model, folder, task))


def _kind(model: str, folder: Path, task: str | None) -> str:
    config = read_json(folder / "config.json")
    architectures = str(config.get("architectures"))
    if config.get("model_type") == "whisper":
        return "whisper"
    if "ForCTC" in architectures:
        return "ctc"
    sees = "ForImageClassification" in architectures or "num_channels" in config
    kind = "image" if sees and "vocab_size" not in config else "causal-lm"
    if (folder / "modules.json").is_file():
        kind = "embedding"
    wanted = TASKS[task].converters if task else ()
    if not wanted or kind in wanted:
        return kind
    if len(wanted) > 1:
        raise InputError(
            f"the {task} task converts only {' and '.join(wanted)} models, and {model} is not "
            "one; give such a model, or a Core ML package."
        )
    return wanted[0]


def _download(hub_id: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    model = f"{hub_id}@{revision}" if revision else hub_id
    try:
        with progress.stage(f"Fetching {model}"), silenced():
            return Path(snapshot_download(hub_id, revision=revision, allow_patterns=patterns))
    except Exception as error:  # The hub's client raises many kinds, its HTTP library's included.
        raise InputError(
            f"'{model}' is not a path here, and the Hugging Face hub did not give it "
            f"({first_line(error)}). Check the name, the network, and your login for a gated model."
        ) from error
