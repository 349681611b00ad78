"""Small tables and Hugging Face repositories for the readers' tests."""

import csv
import json
import tempfile
from pathlib import Path

import pyarrow
import pyarrow.parquet


def write_csv(path, rows, encoding="utf-8", **dialect):
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


def write_json_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_repository(folder, split, columns, **features):
    """A split as the hub stores it. `features` types columns as `datasets` does."""
    description = json.dumps({"info": {"features": features}})
    table = pyarrow.table(columns, metadata={"huggingface": description} if features else None)
    (folder / "data").mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(table, folder / f"data/{split}-00000-of-00001.parquet")
    return folder


def fake_hub(monkeypatch, splits):
    """Every data set has these splits of columns, or is this folder. Returns the list of those
    that were asked for."""
    import datasets

    asked, real, scratch = [], datasets.load_dataset_builder, tempfile.TemporaryDirectory()
    folder = splits if isinstance(splits, Path) else Path(scratch.name, "set")
    for name, columns in ({} if folder is splits else splits).items():
        write_repository(folder, name, columns)

    def load_dataset_builder(path, config, revision=None, **options):
        asked.append((path, config, revision))
        return real(str(folder), **options)

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", Path(scratch.name, "cache"))
    monkeypatch.setattr(datasets, "load_dataset_builder", load_dataset_builder)
    monkeypatch.setattr(datasets, "scratch", scratch, raising=False)  # It goes with the patches.
    return asked
