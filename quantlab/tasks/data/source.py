"""What a `data` value names: a path, a named set, a Hugging Face data set, or Python samples."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

from quantlab.support.errors import InputError, nearest
from quantlab.support.file_formats import COMPRESSED_SUFFIXES
from quantlab.support.files import user_path
from quantlab.support.hub import HUB_ID, split_revision
from quantlab.support.shipped import shipped
from quantlab.tasks.data.in_memory import Held, InMemory, read_copy
from quantlab.tasks.data.sample_file import SUFFIX

Purpose = Literal["calibration", "evaluation"]

GENERATED = "generated"
"""In a recipe's `calibration`, text that the float model writes."""

HELD_OUT = "held-out"
"""In `evaluate`, samples of the calibration's source that the run does not otherwise use."""

FILE_SUFFIXES = (
    *(".txt", ".raw", ".md", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".npz"),
    *(".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".jpg", ".jpeg", ".png", ".webp"),
    *(".rtf", ".pdf", ".docx", ".xlsx", ".zip", ".tar", *COMPRESSED_SUFFIXES),
)
"""With one of these, `folder/name` is a missing file and not a data set on the hub."""


@dataclass(frozen=True)
class DataSource:
    """`columns` maps fields to columns, by name, or by position from 0 in a file with no header.
    `column` is short for the field `text`. `rows` limits how many rows are read. With `bos`,
    every window of text starts with the beginning-of-text token, if the tokenizer adds one.
    `needed` is the most samples that will be taken, so that a long text need not all be read.
    Without `split`, a data set gives the usual split of `split_for`, or of the reader's purpose.
    If it `is_reserved`, `data` is `GENERATED` or `HELD_OUT`, and no reader takes it."""

    data: str
    split: str | None = None
    config: str | None = None
    column: str | int | None = None
    streaming: bool = False
    rows: int | None = None
    columns: Mapping[str, str | int] | None = field(default=None, hash=False)
    bos: bool = True
    needed: int | None = None
    is_reserved: bool = False
    split_for: Purpose | None = None

    @property
    def path(self) -> Path:
        return user_path(self.data)

    @cached_property
    def held(self) -> Held:
        """The samples of the kind `memory`: those given in Python, or a run's copy of them."""
        return self.data.held if isinstance(self.data, InMemory) else read_copy(self.path)

    @property
    def kind(self) -> Literal["reserved", "memory", "named", "file", "folder", "hub"]:
        if self.is_reserved:
            self.refuse_options("split", "config", "column", "columns", "streaming", "rows")
            return "reserved"
        if self.path.suffix == SUFFIX and not self.path.is_dir():
            if isinstance(self.data, InMemory) or self.path.exists():
                return "memory"
            raise InputError(
                f"the data {self.data} was given in Python, and there is no copy of it here; give "
                "the samples again in `overrides`, or the path of the copy if their run has one."
            )
        names = shipped("evals")
        if self.data in names:
            return "named"
        if self.path.suffix in (".mlpackage", ".mlmodelc"):
            raise InputError(f"the data {self.data} is a model; give a file or folder of samples.")
        if self.path.exists():
            return "folder" if self.path.is_dir() else "file"
        if self.data == GENERATED:
            raise InputError(
                f"the data '{GENERATED}' is for calibration alone; score on other text."
            )
        bare, revision = split_revision(self.data)
        if revision and (bare in names or user_path(bare).exists()):
            raise InputError(f"the data {bare} is not on the hub; remove @{revision}.")
        if "/" in bare and HUB_ID.fullmatch(bare) and not bare.lower().endswith(FILE_SUFFIXES):
            return "hub"
        if "/" in self.data or self.path.suffix:
            raise InputError(f"the data {self.data} does not exist; check the path.")
        raise InputError(
            f"the data '{self.data}' is neither a path nor a named set; did you mean "
            f"'{nearest(self.data, names)}'? A Hugging Face data set is written as owner/name."
        )

    @property
    def name(self) -> str:
        """The name that results show, without any parent folders."""
        if self.kind == "memory":
            return self.path.name
        return self.path.resolve().name if self.kind in ("file", "folder") else self.data

    def refuse_options(self, *options: str) -> None:
        for option in options:
            if getattr(self, option) not in (getattr(DataSource, option), {}):
                raise InputError(f"`{option}` does not apply to the data {self.data}; remove it.")
