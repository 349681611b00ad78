"""Decode audio with libsndfile, and refuse files that are cut off."""

import os
import re
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from quantlab.tasks.data.media import Media, MediaError

_BLOCK = 1 << 26
"""Frames per read. It is large because soundfile seeks after a read, which corrupts MP3 output."""
_OVERSTATED = re.compile(r"^\s*(?:data|SSND) : (\d+) \(should be (\d+)\)", re.MULTILINE)
_UNFINISHED = re.compile(
    "lacks an end-of-stream|Junk after the last page|frame count .* does not match"
)
_MP3_TAG_BYTES = 2048
"""Room for the tags that may follow the last frame."""
_UNKNOWN_SIZE = 0x7FFF0000
"""Programs that write to a pipe cannot go back to the header, and put this size or more in it."""
_SLACK_SECONDS = 0.1
"""How far a manifest's rounded times, or an MP3 file's stated length, may be off."""


@dataclass(frozen=True)
class Sound:
    """Mono float32 `samples`, at `rate` a second."""

    samples: np.ndarray
    rate: int

    def at(self, rate: int) -> np.ndarray:
        if rate == self.rate:
            return self.samples
        import soxr

        resampled = soxr.resample(self.samples, self.rate, rate)
        return resampled if len(resampled) else self.samples[:1]


def decode(media: Media, offset: float = 0.0, duration: float | None = None) -> Sound:
    """Decode the whole recording, or `duration` seconds of it from `offset`."""
    import soundfile

    try:
        with media.open() as stream:
            size, is_length_guessed = stream.seek(0, os.SEEK_END), _lacks_mp3_length(stream)
            with soundfile.SoundFile(stream) as file:
                if _says_cut_off(file.extra_info):
                    raise MediaError(f"{media.where} is cut off")
                rate, is_mp3 = file.samplerate, file.format == "MP3"
                samples, lacking = _read(file, offset, duration, media.where)
                unread = size - stream.tell()
    except soundfile.LibsndfileError as error:
        raise MediaError(
            f"{media.where} is damaged, or is not WAV, FLAC, MP3 or OGG audio "
            f"({error.error_string.rstrip('.')})"
        ) from error
    # Where an MP3 file states no length, libsndfile guesses it from the first frame's bit rate,
    # and never reads past its guess.
    if is_mp3 and duration is None and not lacking and unread > _MP3_TAG_BYTES:
        raise MediaError(f"{media.where} is longer than its header says (convert it to FLAC)")
    if lacking > _SLACK_SECONDS * rate and not (is_mp3 and is_length_guessed and duration is None):
        raise MediaError(f"{media.where} is cut off after {offset + len(samples) / rate:.2f} s")
    if not len(samples):
        raise MediaError(f"{media.where} holds no sound")
    if not np.isfinite(samples).all():
        raise MediaError(f"{media.where} holds NaN or inf")
    return Sound(samples, rate)


def _read(file: Any, offset: float, duration: float | None, where: str) -> tuple[np.ndarray, int]:
    """Return mono samples, and how many are missing according to the header."""
    rate, end = file.samplerate, offset + (duration or 0)
    if end > (seconds := file.frames / rate) + _SLACK_SECONDS or 0 < seconds <= offset:
        raise MediaError(f"{where} lasts {seconds:.2f} s, but is wanted up to {end:g} s")
    left = file.frames - (file.seek(round(offset * rate)) if offset else 0)
    if duration is not None:
        left = min(left, round(duration * rate))
    # Read in blocks, since a damaged header may state any length.
    blocks = [np.zeros(0, np.float32)]
    while left and len(block := file.read(min(left, _BLOCK), "float32", always_2d=True)):
        blocks.append(block.mean(axis=1, dtype=np.float32))
        left -= len(block)
    return np.concatenate(blocks), left


def _lacks_mp3_length(stream: IO[bytes]) -> bool:
    """Look for a Xing or Info frame after the ID3 tag, whose size is stored in 7 bits a byte."""
    stream.seek(0)
    tag = stream.read(10)
    size = 10 + sum(byte << 7 * place for place, byte in enumerate(tag[:5:-1]))
    stream.seek(size if tag.startswith(b"ID3") else 0)
    frame = stream.read(64)
    stream.seek(0)
    return b"Xing" not in frame and b"Info" not in frame


def _says_cut_off(log: str) -> bool:
    """libsndfile reads what there is of a short file, and notes the fault only in its log."""
    sizes = ((int(stated), int(real)) for stated, real in _OVERSTATED.findall(log))
    is_short = any(real + 1 < stated < _UNKNOWN_SIZE for stated, real in sizes)
    return is_short or _UNFINISHED.search(log) is not None
