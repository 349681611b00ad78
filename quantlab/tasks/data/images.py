"""Read images from folders and Hugging Face data sets."""

import hashlib
import importlib.util
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from quantlab.support.cache import fingerprint
from quantlab.support.errors import InputError, first_line, warn
from quantlab.tasks.data.columns import Fields, Row
from quantlab.tasks.data.folders import IMAGE_SUFFIXES
from quantlab.tasks.data.media import (
    Listing,
    Media,
    MediaError,
    checked,
    from_file,
    listed_files,
    open_listing,
)
from quantlab.tasks.data.named import open_named
from quantlab.tasks.data.samples import Dataset, Sample
from quantlab.tasks.data.source import DataSource, Purpose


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
class Picture(Sample):
    """Loads `image`, upright and in RGB. `digest` is a hash of those pixels."""

    label: str | None = None

    @property
    def content(self) -> str:
        return self.digest if self.label is None else fingerprint(self.digest, self.label)


def read_images(source: DataSource, purpose: Purpose) -> Dataset:
    """Every file is decoded once here, so that none fails in the middle of a run."""
    if source.kind == "named":
        return _from_scikit_image(source)
    if listing := open_listing(source, purpose, IMAGES):
        pictures = checked(source, listing.rows, partial(_from_row, listing), "images")
        return Dataset(listing.name, pictures, listing.column)
    files, root = listed_files(source, IMAGE_SUFFIXES)
    return _from_files(source, files[: source.rows], root)


def _from_files(source: DataSource, files: Sequence[Path], root: Path) -> Dataset:
    """A file's label is the name of the subfolder that holds it."""
    loose = sum(file.parent == root for file in files)
    if 0 < loose < len(files):
        warn(f"{loose} of the images in {source.data} are in no subfolder, so have no label.")

    def check(file: Path) -> Picture:
        return _picture(from_file(file, root), None if file.parent == root else file.parent.name)

    return Dataset(source.name, checked(source, files, check, "images"))


def _from_row(listing: Listing, row: Row) -> Picture:
    label = row.cells.get("label")
    if label is not None and (names := listing.classes.get(row.columns.get("label", ""))):
        # Test splits mark a label that is withheld with -1.
        label = names[label] if label >= 0 else None
    media = listing.media(row, "image")
    return _picture(media, None if label in (None, "") else str(label).strip())


def _from_scikit_image(source: DataSource) -> Dataset:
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
    return Picture(media.name, digest, lambda: {"image": np.asarray(_decode(media))}, label=label)


def _decode(media: Media) -> Image.Image:
    try:
        # Pillow warns of faults in metadata, which do not touch the pixels.
        with media.open() as stream, warnings.catch_warnings(action="ignore"):
            image = Image.open(stream)
            if image.format == "EPS":  # Pillow would run it in Ghostscript, whatever its name.
                raise ValueError("it is a PostScript program; convert it to PNG")
            return _as_rgb(ImageOps.exif_transpose(image))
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
