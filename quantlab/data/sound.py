"""Decoding audio, by libsndfile."""

import re
from dataclasses import dataclass

import numpy as np

from quantlab.data.media import Media, MediaError

AUDIO_SUFFIXES = (
    *(".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".caf", ".sph"),
    # These cannot be decoded, but leaving them out of a folder would be silent.
    *(".m4a", ".aac", ".wma"),
)

_BLOCK = 1 << 18
_OVERSTATED = re.compile(r"^\s*(?:data|SSND) : (\d+) \(should be (\d+)\)", re.MULTILINE)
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
    """The whole recording, or `duration` seconds of it from `offset`."""
    import soundfile

    try:
        with soundfile.SoundFile(media.open()) as file:
            rate, start = file.samplerate, round(offset * file.samplerate)
            if _says_cut_off(file.extra_info):
                raise MediaError(f"{media.where} is cut off")
            end = offset + (duration or 0)
            if (start and start >= file.frames) or end > file.frames / rate + _SLACK_SECONDS:
                raise MediaError(
                    f"{media.where} lasts {file.frames / rate:.2f} s, but is wanted to {end:.2f} s"
                )
            wanted = file.frames - start
            if duration is not None:
                wanted = min(wanted, round(duration * rate))
            if start:
                file.seek(start)
            # In blocks, since a damaged header may state any length.
            blocks, left = [np.zeros(0, np.float32)], wanted
            while left and len(block := file.read(min(left, _BLOCK), "float32", always_2d=True)):
                blocks.append(block.mean(axis=1, dtype=np.float32))
                left -= len(block)
    except soundfile.LibsndfileError as error:
        raise MediaError(
            f"{media.where} is damaged, or is not WAV, FLAC, MP3 or OGG audio "
            f"({error.error_string.rstrip('.')})"
        ) from error
    samples = np.concatenate(blocks)
    if left > _SLACK_SECONDS * rate:
        raise MediaError(f"{media.where} is cut off after {offset + len(samples) / rate:.2f} s")
    if not len(samples):
        raise MediaError(f"{media.where} holds no sound")
    if not np.isfinite(samples).all():
        raise MediaError(f"{media.where} holds NaN or inf")
    return Sound(samples, rate)


def _says_cut_off(log: str) -> bool:
    """libsndfile reads what there is of a short file, and notes the fault only in its log."""
    sizes = ((int(stated), int(real)) for stated, real in _OVERSTATED.findall(log))
    return ("end-of-stream" in log.lower() and "lacks" in log) or any(
        real + 1 < stated < _UNKNOWN_SIZE for stated, real in sizes
    )
