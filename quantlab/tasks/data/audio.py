"""Read utterances from folders, manifests and Hugging Face data sets."""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from quantlab.support.cache import fingerprint
from quantlab.support.errors import InputError, warn
from quantlab.support.text_file import read_text_file
from quantlab.tasks.data.columns import Fields, Row, as_number
from quantlab.tasks.data.folders import AUDIO_SUFFIXES, files_under, in_order
from quantlab.tasks.data.media import (
    Listing,
    Media,
    MediaError,
    checked,
    from_file,
    listed_files,
    open_listing,
    spellings,
)
from quantlab.tasks.data.named import local_or_hub, open_named
from quantlab.tasks.data.sound import decode
from quantlab.tasks.data.source import DataSource, Purpose

_CLIP_FOLDERS = ("", "clips", "wavs")
"""Where a manifest's files are: beside it, or as Common Voice and LJSpeech keep them."""
_LIBRISPEECH_ID = re.compile(r"(\d+)-\d+-\d+")
_AUDIO_COLUMNS = ("audio", "audio_filepath", "file_name", "path", "audio_path", "file", "wav")
_TEXT_COLUMNS = ("text", "transcript", "transcription", "sentence", "normalized_text")


@dataclass(frozen=True)
class Utterance:
    """`load(rate)` returns mono float32 samples. `digest` is a hash of the decoded sound."""

    name: str
    digest: str
    transcript: str | None
    speaker: str | None
    seconds: float
    load: Callable[[int], np.ndarray]


@dataclass(frozen=True)
class Corpus:
    name: str
    utterances: Sequence[Utterance]
    column: str | None = None


def read_utterances(source: DataSource, purpose: Purpose, needs_transcripts: bool = True) -> Corpus:
    """Every file is decoded once here, so that none fails in the middle of a run."""
    if source.kind == "named":
        return _read_named(source, purpose)
    fields = manifest_fields(source.path if source.kind == "folder" else source.path.parent)
    use: Purpose = purpose if needs_transcripts else "calibration"
    if use == "evaluation":
        fields = replace(fields, required=["audio", "text"])
    if listing := open_listing(source, purpose, fields):
        return Corpus(listing.name, _from_rows(source, listing, use), listing.column)
    return Corpus(source.name, _from_files(source, use))


def manifest_fields(root: Path) -> Fields:
    """Return the fields of a manifest in the folder `root`."""

    def guess(row: Mapping[Any, Any]) -> dict[str, Any]:
        files = [key for key, cell in row.items() if _is_recording(cell, root)]
        if len(files) != 1:
            return {}
        # Guess the text only if there is no header: an unknown name may stand for anything.
        others = [key for key, cell in row.items() if key != files[0] and cell != ""]
        if isinstance(files[0], int) and len(others) == 1:
            return {"audio": files[0], "text": others[0]}
        # LJSpeech has an id, the text, and the text as it is spoken, which is about as long.
        is_id = files == [0] and not row[0].lower().endswith(AUDIO_SUFFIXES)
        if is_id and others == [1, 2] and 0.7 * len(row[1]) <= len(row[2]):
            return {"audio": 0, "text": 2}
        return {"audio": files[0]}

    usual = {
        "audio": (*_AUDIO_COLUMNS, "file_path", "audio_file", "wav_filename"),
        "text": _TEXT_COLUMNS,
        "speaker": ("speaker", "speaker_id", "client_id"),
        "offset": ("offset",),
        "duration": ("duration",),
    }
    return Fields(usual, ["audio"], guess)


def _is_recording(cell: object, root: Path) -> bool:
    if isinstance(cell, Mapping):
        return "bytes" in cell
    written = cell.strip() if isinstance(cell, str) else None
    return written is not None and bool(
        written.lower().endswith(AUDIO_SUFFIXES) or find_recording(root, written)
    )


def find_recording(root: Path, written: str) -> Path | None:
    """Find the file that a manifest in the folder `root` names."""
    names = [f"{name}{end}" for name in spellings(written) for end in ("", ".wav")]
    files = (root / folder / name for folder in _CLIP_FOLDERS for name in names)
    with suppress(OSError):  # The cell may be a transcript, and too long for a file name.
        return next((f for f in files if f.suffix.lower() in AUDIO_SUFFIXES and f.is_file()), None)
    return None


def _from_rows(source: DataSource, listing: Listing, purpose: Purpose) -> list[Utterance]:
    longer: list[str] = []

    def check(row: Row) -> Utterance:
        media = listing.media(row, "audio", find_recording)
        offset = row.number("offset")
        # Without an offset, a duration only describes the file, and often roughly.
        duration = None if offset is None else row.number("duration") or None
        if offset is not None:
            if min(offset, duration or 0) < 0:
                raise MediaError(f"{media.where} has a negative offset or duration")
            media = replace(media, name=f"{media.name}@{offset:g}")
        speaker = "" if row.cells.get("speaker") is None else str(row.cells["speaker"]).strip()
        found = _utterance(media, row.text("text"), speaker or None, purpose, offset or 0, duration)
        if (as_number(row.cells.get("duration")) or found.seconds) < found.seconds - 1:
            longer.append(media.where)
        return found

    utterances = checked(source, listing.rows, check, "utterances")
    if longer:
        warn(
            f"{len(longer)} of the recordings, such as {longer[0]}, are longer than their "
            "`duration` and are read whole; give an `offset` of 0 to cut them."
        )
    return utterances


def _from_files(source: DataSource, purpose: Purpose) -> list[Utterance]:
    files, root = listed_files(source, AUDIO_SUFFIXES)
    is_folder = source.kind == "folder"
    # LibriSpeech lists each recording's name, without its suffix, before its transcript.
    listings = files_under(root, (".txt",)) if is_folder else list(root.glob("*.trans.txt"))
    transcripts = {
        listing.parent / words[0]: " ".join(words[1:])
        for listing in listings
        if listing.name.endswith(".trans.txt")
        for words in map(str.split, read_text_file(listing).split("\n"))
        if words
    }
    if is_folder:
        absent = transcripts.keys() - {file.with_suffix("") for file in files}
        files = in_order([*files, *(stem.with_name(f"{stem.name}.flac") for stem in absent)])
    if files and not transcripts and purpose == "evaluation":
        raise InputError(
            f"the data {source.data} has no transcripts, which scoring needs; give a manifest or "
            "a folder with a metadata.csv, with the columns file_name and text."
        )

    def check(file: Path) -> Utterance:
        media, match = from_file(file, root), _LIBRISPEECH_ID.fullmatch(file.stem)
        media = replace(media, name=file.name) if match else media
        return _utterance(media, transcripts.get(file.with_suffix("")), match and match[1], purpose)

    return checked(source, files[: source.rows], check, "utterances")


def _utterance(
    media: Media,
    transcript: str | None,
    speaker: str | None,
    purpose: Purpose,
    offset: float = 0.0,
    duration: float | None = None,
) -> Utterance:
    sound = decode(media, offset, duration)
    if transcript is not None:
        # Whisper's normalizer knows contractions only by the straight apostrophe.
        transcript = " ".join(transcript.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'").split())
    # An empty cell is right only for silence.
    if not transcript and (transcript is None or sound.samples.any()):
        if purpose == "evaluation":
            raise MediaError(f"{media.where} has no transcript")
        transcript = None
    return Utterance(
        media.name,
        fingerprint(hashlib.sha256(sound.samples.tobytes()).hexdigest(), sound.rate),
        transcript,
        speaker,
        len(sound.samples) / sound.rate,
        lambda rate: decode(media, offset, duration).at(rate),
    )


def _read_named(source: DataSource, purpose: Purpose) -> Corpus:
    definition = open_named(source, "audio")
    whole = local_or_hub(definition, partial(read_utterances, purpose=purpose))
    by_name = {Path(utterance.name): utterance for utterance in whole.utterances}
    only, but = ({*map(str, definition.get(key, []))} for key in ("speakers", "without_speakers"))
    chosen = [
        utterance
        for utterance in map(by_name.__getitem__, in_order(by_name))
        if (not only or utterance.speaker in only) and utterance.speaker not in but
    ]
    if not chosen:
        raise InputError(f"{definition['local']} in QUANTLAB_DATA has no speaker of {source.data}.")
    return Corpus(source.name, chosen, whole.column)
