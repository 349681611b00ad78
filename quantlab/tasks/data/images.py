"""Read images from folders and Hugging Face data sets."""

import hashlib
import importlib.util
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from quantlab.support.cache import fingerprint
from quantlab.support.errors import InputError, first_line, warn
from quantlab.tasks.data.columns import Fields, Row
from quantlab.tasks.data.folders import files_under
from quantlab.tasks.data.hub import open_split
from quantlab.tasks.data.media import (
    Media,
    MediaError,
    Spool,
    beside,
    checked,
    find_manifest,
    from_cell,
    from_file,
    is_repository,
    refuse_splits,
)
from quantlab.tasks.data.named import open_named
from quantlab.tasks.data.source import DataSource, Purpose
from quantlab.tasks.data.tables import read_table

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".avif"),
    # Pillow may not decode these. They are listed so that they are reported, not skipped.
    *(".heic", ".heif"),
)


def _only_picture(row: Mapping[Any, Any]) -> dict[str, Any]:
    found = [
        key
        for key, cell in row.items()
        if (isinstance(cell, Mapping) and "bytes" in cell)
        or (isinstance(cell, str) and cell.strip().lower().endswith(IMAGE_SUFFIXES))
    ]
    return {"image": found[0]} if len(found) == 1 else {}


IMAGES = Fields(
    {
        "image": ("image", "img", "file_name", "path", "image_path", "file"),
        "label": ("label", "labels", "class", "fine_label"),
    },
    ["image"],
    _only_picture,
)


@dataclass(frozen=True)
class Picture:
    """`load` returns the image upright and in RGB. `digest` is a hash of those pixels."""

    name: str
    digest: str
    label: str | None
    load: Callable[[], Image.Image]


@dataclass(frozen=True)
class Pictures:
    name: str
    pictures: Sequence[Picture]


def read_images(source: DataSource, purpose: Purpose) -> Pictures:
    """Every file is decoded once here, so that none fails in the middle of a run."""
    if source.kind == "named":
        return Pictures(source.name, _from_scikit_image(source))
    if manifest := find_manifest(source):
        rows = read_table(source, IMAGES, manifest)
        return Pictures(source.name, _from_rows(source, rows, manifest.parent, {}))
    if is_repository(source):
        split = open_split(source, purpose)
        return Pictures(
            split.name, _from_rows(source, split.rows(IMAGES), source.path, split.classes)
        )
    source.refuse_options("split", "config", "streaming", "column", "columns")
    if source.kind == "file":
        return Pictures(source.name, _from_files(source, [source.path], source.path.parent))
    refuse_splits(source)
    files = files_under(source.path, IMAGE_SUFFIXES)[: source.rows]
    return Pictures(source.name, _from_files(source, files, source.path))


def _from_files(source: DataSource, files: Sequence[Path], root: Path) -> list[Picture]:
    """A file's label is the name of the subfolder that holds it."""
    loose = sum(file.parent == root for file in files)
    if 0 < loose < len(files):
        warn(f"{loose} of the images in {source.data} are in no subfolder, so have no label.")

    def check(file: Path) -> Picture:
        return _picture(from_file(file, root), None if file.parent == root else file.parent.name)

    return checked(source, files, check, "images")


def _from_rows(
    source: DataSource, rows: Iterable[Row], root: Path, classes: Mapping[str, Sequence[str]]
) -> list[Picture]:
    spool = Spool()

    def check(row: Row) -> Picture:
        label = row.cells.get("label")
        if label is not None and (names := classes.get(row.columns.get("label", ""))):
            # Test splits mark a label that is withheld with -1.
            label = names[label] if label >= 0 else None
        media = from_cell(row, "image", spool, partial(beside, root))
        return _picture(media, None if label in (None, "") else str(label).strip())

    return checked(source, rows, check, "images")


def _from_scikit_image(source: DataSource) -> list[Picture]:
    names = open_named(source, "images")["skimage"]
    package = importlib.util.find_spec("skimage")
    if package is None or package.origin is None:
        raise InputError(
            f"the data {source.data} comes with scikit-image; run `pip install scikit-image`."
        )
    folder = Path(package.origin).parent / "data"
    return _from_files(source, [folder / name for name in names], folder)


def _picture(media: Media, label: str | None) -> Picture:
    image = _decode(media)
    digest = fingerprint(hashlib.sha256(image.tobytes()).hexdigest(), image.size)
    return Picture(media.name, digest, label, partial(_decode, media))


def _open(stream: IO[bytes]) -> Image.Image:
    """Refuse PostScript under any file name, because Pillow would run it in Ghostscript."""
    image = Image.open(stream)
    if image.format == "EPS":
        raise ValueError("it is a PostScript program; convert it to PNG")
    return image


def _decode(media: Media) -> Image.Image:
    try:
        # Pillow warns of faults in metadata, which do not touch the pixels.
        with media.open() as stream, warnings.catch_warnings(action="ignore"):
            return _as_rgb(ImageOps.exif_transpose(_open(stream)))
    except MediaError:
        raise
    except UnidentifiedImageError as error:
        raise MediaError(f"{media.where} is in no format that Pillow reads") from error
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise MediaError(f"{media.where} cannot be decoded ({first_line(error)})") from error


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        # Pillow would clip deep grey at 255, which leaves most such pictures white.
        levels = np.asarray(image, np.float64) / (1 if image.mode == "F" else 65535)
        if not ((levels >= 0) & (levels <= 1)).all():
            raise ValueError("its grey levels are neither 16-bit nor between 0 and 1")
        image = Image.fromarray(np.rint(levels * 255).astype(np.uint8))
    if image.has_transparency_data:
        # What lies under a transparent pixel is arbitrary; a viewer shows white.
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")
