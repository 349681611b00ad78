"""Find a Hugging Face model's files, on disk or on the hub."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from os.path import isfile, relpath
from pathlib import Path
from typing import Any

from quantlab.models.convert.kinds import architecture_of, choose_kind, has_head
from quantlab.support import progress
from quantlab.support.cache import file_digest, fingerprint
from quantlab.support.errors import InputError, first_line
from quantlab.support.files import user_path
from quantlab.support.hub import HUB_ID, split_revision
from quantlab.support.quiet import silenced
from quantlab.support.text_file import read_json, read_text_file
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

_STAGE_FILES = ["config.json", "model.safetensors"]
_SETTINGS = ["config.json", "*processor_config.json", "tokenizer_config.json"]
"""The files that may name code of the model's own."""

_CODE = "*.py"


@dataclass(frozen=True)
class Source:
    """`name` is a hub id or a path, `revision` is the hub's commit, and `kind` a converter.

    `is_asked` says that the user chose this kind, and so accepts a package of part of the model.
    """

    name: str
    folder: Path
    revision: str
    kind: str
    is_asked: bool = False

    @cached_property
    def config(self) -> Mapping[str, Any]:
        return read_json(self.folder / "config.json")

    @property
    def architecture(self) -> str:
        return architecture_of(self.config)

    @property
    def title(self) -> str:
        return f"{self.name} ({self.architecture})" if self.architecture else self.name

    def check_may_lack(self, parts: str) -> None:
        # Only a task, be it one that the data implies, makes an image model of one such as CLIP.
        is_pair = "text_config" in self.config and not has_head(self.architecture)
        if not (self.is_asked or (is_pair and self.kind == "image")):
            raise InputError(
                f"{self.title} has a head or tower that its package would lack: {parts}. Convert "
                "the whole model with quantlab.convert_module, or ask for the rest alone with "
                "`task` in a recipe or `quantlab convert --task`."
            )

    @property
    def pinned(self) -> str:
        """A name under which the hub gives these files, whatever it is given later."""
        return f"{self.name}@{self.revision}" if self.revision else self.name

    @cached_property
    def digest(self) -> str:
        return self.revision or self._digest_of(self._usual_files())

    @property
    def further_digests(self) -> list[str]:
        """Identifies what a conversion reads besides the files of `digest`."""
        unusual = set() if self.revision else self._named_files() - self._usual_files()
        found = [self._digest_of(unusual)] if unusual else []
        settings = self._files(_SETTINGS) if is_trusted() else ()
        if classes := _strings([read_json(file).get("auto_map") for file in settings]):
            found.append(self._digest_of(self._files([_CODE, f"*/{_CODE}"])))
            # A class named `owner/name--module.Class` comes from another repository.
            others = sorted({name.partition("--")[0] for name in classes if "--" in name})
            found += [_download(other, None, [_CODE]).name for other in others]
        return found

    def _usual_files(self) -> set[Path]:
        return self._files(_MODEL_FILES + (_OTHER_FILES if self.kind != "causal-lm" else []))

    def _named_files(self) -> set[Path]:
        """Those that the model's own settings point to, and an adapter, which peft would apply."""
        indexes = map(read_json, self._files(["*.safetensors.index.json"]))
        names = _strings([self.config, *indexes])
        if self.kind == "embedding":
            with suppress(InputError, ValueError):  # The converter says what is wrong with it.
                stages = _strings(json.loads(read_text_file(self.folder / "modules.json")))
                names |= {f"./{stage}/{file}" for stage in stages for file in _STAGE_FILES}
        named = (self.folder / name for name in names)
        return set(filter(isfile, named)) | self._files(["adapter_*"])

    def _files(self, patterns: Iterable[str]) -> set[Path]:
        return {
            file for pattern in patterns for file in self.folder.glob(pattern) if file.is_file()
        }

    def _digest_of(self, files: Iterable[Path]) -> str:
        return fingerprint({relpath(file, self.folder): file_digest(file) for file in files})


def _strings(value: Any) -> set[str]:
    """All the text among JSON values."""
    if isinstance(value, dict | list):
        return set().union(*map(_strings, value.values() if isinstance(value, dict) else value))
    return {value} if isinstance(value, str) else set()


def find_source(model: str, task: str | None = None, is_task_implied: bool = False) -> Source:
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
    is_asked = bool(task and TASKS[task].converters) and not is_task_implied
    return Source(
        name, folder, revision, choose_kind(model, folder, task, is_task_implied), is_asked
    )


def _download(hub_id: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    model = f"{hub_id}@{revision}" if revision else hub_id
    try:
        with progress.stage(f"Fetching {model}", is_minor=True), silenced():
            return Path(snapshot_download(hub_id, revision=revision, allow_patterns=patterns))
    except Exception as error:  # The hub's client raises many kinds, its HTTP library's included.
        raise InputError(
            f"'{model}' is not a path here, and the Hugging Face hub did not give it "
            f"({first_line(error)}). Check the name, the network, and your login for a gated model."
        ) from error
