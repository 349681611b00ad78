import io

import numpy as np
import pytest
from data_files import write_csv, write_repository
from PIL import Image

from quantlab.support.errors import InputError, QuantlabWarning
from quantlab.tasks.data.images import read_images
from quantlab.tasks.data.kinds import holds
from quantlab.tasks.data.source import DataSource

PIXELS = np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8)
GREY = PIXELS[..., 0]


def read(path, **options):
    return read_images(DataSource(str(path), **options), "evaluation").samples


def save(path, pixels=PIXELS, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path


def loaded(path):
    (picture,) = read(path)
    image = picture.load()["image"]
    assert (image.shape[2:], image.dtype) == ((3,), np.uint8)
    return image


def test_subfolders_give_labels_and_other_files_are_skipped(tmp_path):
    for name in ("dog/10.PNG", "dog/2.bmp", "cat/a.jpg", ".thumbnails/a.png", "cat/._a.jpg"):
        save(tmp_path / name)
    (tmp_path / "notes.txt").write_text("ours")
    (tmp_path / "dog/again").symlink_to(tmp_path)
    found = read(tmp_path)
    assert [(p.name, p.label) for p in found] == [
        ("cat/a.jpg", "cat"),
        ("dog/2.bmp", "dog"),
        ("dog/10.PNG", "dog"),
    ]
    assert found[0].digest != found[1].digest == found[2].digest
    assert [picture.label for picture in read(tmp_path / "cat")] == [None]
    assert holds(DataSource(str(tmp_path))) == "images"
    save(tmp_path / "loose.png")
    with pytest.warns(QuantlabWarning, match="1 of the images"):
        read(tmp_path)


def test_a_metadata_file_gives_labels(tmp_path):
    save(tmp_path / "all/a.png")
    write_csv(tmp_path / "metadata.csv", [["file_name", "label"], ["all\\a.png", "cat"]])
    assert [(p.name, p.label) for p in read(tmp_path)] == [("all/a.png", "cat")]
    assert holds(DataSource(str(tmp_path))) == "images"


def test_splits_are_not_read_as_one(tmp_path):
    save(tmp_path / "train/cat/a.png")
    save(tmp_path / "test/cat/a.png")
    with pytest.raises(InputError, match="holds the splits train, test; give one"):
        read(tmp_path)


def test_a_photograph_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    assert np.array_equal(loaded(save(tmp_path / "a.png", exif=exif)), np.rot90(PIXELS, -1))


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("a.png", GREY),
        ("a.png", GREY.astype(np.uint16) * 257),
        ("a.tif", GREY.astype(">u2") * 257),
        ("a.tif", GREY.astype(np.float32) / 255),
    ],
)
def test_grey_of_any_depth(name, pixels, tmp_path):
    assert np.array_equal(loaded(save(tmp_path / name, pixels)), np.dstack([GREY] * 3))


def test_transparency_lies_on_white(tmp_path):
    rgba = np.dstack([PIXELS, np.where(GREY > 127, 255, 0).astype(np.uint8)])
    expected = np.where(GREY[..., None] > 127, PIXELS, 255)
    assert np.array_equal(loaded(save(tmp_path / "a.png", rgba)), expected)
    palette = Image.fromarray(np.array([[0, 1]], np.uint8))
    palette.putpalette([9, 9, 9, 200, 0, 50])
    palette.save(tmp_path / "b.png", transparency=0)
    assert loaded(tmp_path / "b.png").tolist() == [[[255, 255, 255], [200, 0, 50]]]


def test_every_unreadable_file_is_named(tmp_path):
    for name in ("good.jpg", "cut.jpg", "cut.png"):
        content = save(tmp_path / name).read_bytes()
        (tmp_path / name).write_bytes(content if name == "good.jpg" else content[:-200])
    (tmp_path / "empty.png").touch()
    (tmp_path / "page.jpg").write_text("<html>")
    (tmp_path / "gone.png").symlink_to(tmp_path / "nothing")
    with pytest.raises(InputError, match="5 of the 6 images") as error:
        read(tmp_path)
    assert all(f"{name}." in str(error.value) for name in ("cut", "empty", "page", "gone"))


@pytest.mark.parametrize("streaming", [False, True])
def test_a_hugging_face_repository(streaming, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    Image.fromarray(PIXELS).save(content := io.BytesIO(), "PNG")
    repository = write_repository(
        tmp_path / "pets",
        "test",
        {"photo": [{"bytes": content.getvalue(), "path": "a.png"}] * 2, "label": [1, -1]},
        photo={"_type": "Image"},
        label={"_type": "ClassLabel", "names": ["cat", "dog"]},
    )
    found = read(repository, streaming=streaming)
    assert [picture.label for picture in found] == ["dog", None]
    assert np.array_equal(found[1].load()["image"], PIXELS)
    for source in (repository, next(repository.rglob("*.parquet"))):
        assert holds(DataSource(str(source))) == "images"


@pytest.mark.slow
def test_the_photographs_of_scikit_image(monkeypatch):
    whole, first, second = (
        {picture.digest for picture in read(f"skimage-{name}")}
        for name in ("photos", "calibration", "test")
    )
    assert (len(first), len(second), len(whole), first | second) == (9, 10, 19, whole)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(InputError, match="pip install scikit-image"):
        read("skimage-photos")


def test_postscript_is_refused_whatever_it_is_called(tmp_path):
    with pytest.raises(InputError, match="PostScript program"):
        read(save(tmp_path / "a.png", format="EPS"))


@pytest.mark.parametrize("names", [("\xe9.png", "e\u0301.png"), ("e\u0301.png", "\xe9.png")])
def test_a_listed_file_is_found_however_its_accents_are_stored(tmp_path, names):
    save(tmp_path / names[0])
    (tmp_path / "list.csv").write_text(f"file_name\n{names[1]}\n", "utf-8")
    assert np.array_equal(read(tmp_path / "list.csv")[0].load()["image"], PIXELS)
