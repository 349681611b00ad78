"""How much of a Hugging Face data set is fetched, and which version."""

import tarfile
import zipfile
from types import SimpleNamespace

import datasets
import pytest
import soundfile
from data_files import fake_hub, write_csv, write_json_lines, write_repository
from PIL import Image

from quantlab.runs.samples import _transcribed
from quantlab.support.errors import InputError
from quantlab.tasks.data.audio import read_utterances
from quantlab.tasks.data.images import read_images
from quantlab.tasks.data.samples import Dataset
from quantlab.tasks.data.source import DataSource
from quantlab.tasks.data.text import read_text

ROWS = [f"row {number}" for number in range(40)]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "set").mkdir()
    return tmp_path / "set"


def read(data, purpose="evaluation", **options):
    return read_text(DataSource(str(data), **options), purpose).content.split("\n\n")


def prepared():
    return sorted(file.name for file in datasets.config.HF_DATASETS_CACHE.rglob("*.arrow"))


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "csv"])
def test_only_the_chosen_split_is_touched(suffix, folder, monkeypatch):
    write_repository(folder, "test", {"text": ROWS})
    file = next(folder.rglob("*.parquet"))
    if suffix != "parquet":
        file.unlink()
        file = file.with_suffix(f".{suffix}")
        if suffix == "csv":
            write_csv(file, [["text"], *zip(ROWS, strict=True)])
        else:
            write_json_lines(file, [{"text": row} for row in ROWS])
    file.with_name(file.name.replace("test", "train")).write_bytes(b"\xff damaged")
    assert (read(folder), read(folder, rows=20), prepared()) == (ROWS, ROWS[:20], [])
    fake_hub(monkeypatch, folder)
    assert (read("some/set", rows=20), prepared()) == (ROWS[:20], [])
    assert (read("some/set"), prepared()) == (ROWS, ["set-test.arrow"])


def test_one_prepared_split_is_not_taken_for_the_set(folder, monkeypatch):
    write_repository(write_repository(folder, "test", {"text": ROWS}), "train", {"text": ["a"]})
    splits = "[{name: train, num_examples: 1}, {name: test, num_examples: 40}]"
    card = f"dataset_info:\n  splits: {splits}"
    (folder / "README.md").write_text(f"---\n{card}\n---\n")
    fake_hub(monkeypatch, folder)
    assert (read("some/set"), read("some/set", "calibration")) == (ROWS, ["a"])
    assert datasets.load_dataset(str(folder)).num_rows == {"train": 1, "test": 40}


@pytest.mark.parametrize("cache", ["quantlab/evaluation@", ""])
def test_a_prepared_set_is_read_offline_but_not_as_another_revision(cache, folder, monkeypatch):
    write_repository(folder, "test", {"text": ROWS})
    root = datasets.config.HF_DATASETS_CACHE / cache
    datasets.load_dataset(str(folder), cache_dir=str(root))
    (root / "set").rename(root / "some___set")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert (read("some/set"), read("some/set", rows=2)) == (ROWS, ROWS[:2])
    with pytest.raises(InputError, match="cannot load the data set some/set@v1"):
        read("some/set@v1")


def test_a_revision_is_passed_on(folder, monkeypatch):
    asked = fake_hub(monkeypatch, {"test": {"text": ROWS}})
    text = read_text(DataSource("some/set@refs/pr/1"), "evaluation")
    assert (asked, text.name) == ([("some/set", None, "refs/pr/1")], "some/set@refs/pr/1:test")
    monkeypatch.chdir(folder.parent)
    for data in ("set@v1", "pydoc-test@v1"):
        with pytest.raises(InputError, match="is not on the hub; remove @v1"):
            read(data)


@pytest.mark.parametrize("rows", [None, 2])
def test_images_in_a_zip_archive(rows, folder, monkeypatch):
    with zipfile.ZipFile(folder / "test.zip", "w") as archive:
        for shade in range(3):
            with archive.open(f"{shade}.png", "w") as file:
                Image.new("L", (2, 2), shade).save(file, "PNG")
    fake_hub(monkeypatch, folder)
    for data in (str(folder), "some/set"):
        found = read_images(DataSource(data, split="test", rows=rows), "evaluation").samples
        assert [picture.load()["image"].max() for picture in found] == [0, 1, 2][:rows]


def test_loose_recordings_from_the_hub(folder, monkeypatch):
    (folder / "test").mkdir()
    soundfile.write(folder / "test/a.wav", [0.5] * 800, 8000)
    write_csv(folder / "test/metadata.csv", [["file_name", "text"], ["a.wav", "words"]])
    fake_hub(monkeypatch, folder)
    for _ in range(2):
        (found,) = read_utterances(DataSource("some/set"), "evaluation").utterances
        assert (found.transcript, found.seconds) == ("words", 0.1)


def test_a_table_in_a_tar_archive(folder):
    file = write_json_lines(folder.parent / "a.jsonl", [{"text": row} for row in ROWS])
    with tarfile.open(folder / "test.jsonl.tar.gz", "w:gz") as archive:
        archive.add(file, "a.jsonl")
    assert read(folder, rows=3) == ROWS[:3]


def test_a_search_that_needs_labels_stays_on_the_calibration_split(folder):
    for split in ("train", "test"):
        write_repository(folder, split, {"text": [split]})
    task = SimpleNamespace(
        read=lambda source, purpose, _: Dataset("", [read_text(source, purpose).content]),
        overlap=lambda *_: False,
    )
    assert read(folder) == ["test"]
    assert _transcribed(task, DataSource(str(folder)), None, Dataset("", [])).samples == ["train"]
