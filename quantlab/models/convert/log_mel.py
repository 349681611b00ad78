"""Whisper's log-mel spectrogram as a module.

The Fourier transform takes two stages (Cooley and Tukey 1965). As one product it would need a
basis of 640 kB, which no scheme may shrink and which would count against every budget.
"""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


class _Turns(torch.nn.Module):
    """The complex numbers exp(-2 pi i * row * column / period)."""

    cos: Tensor
    sin: Tensor

    def __init__(self, rows: int, columns: int, period: int) -> None:
        super().__init__()
        angles = -2 * np.pi * np.outer(np.arange(rows), np.arange(columns)) / period
        self.register_buffer("cos", torch.tensor(np.cos(angles)).float())
        self.register_buffer("sin", torch.tensor(np.sin(angles)).float())


class LogMel(torch.nn.Module):
    """Audio, [samples], to [1, mels, 1, frames], as a `WhisperFeatureExtractor` makes them."""

    outputs = ("melspectrogram_features",)
    window: Tensor
    filters: Tensor

    def __init__(self, extractor: Any) -> None:
        super().__init__()
        self.size, self.hop = extractor.n_fft, extractor.hop_length
        self.frames = extractor.nb_max_frames
        self.inner = max(n for n in range(1, math.isqrt(self.size) + 1) if self.size % n == 0)
        outer = self.size // self.inner
        self.first = _Turns(self.inner, self.inner, self.inner)
        self.twiddle = _Turns(outer, self.inner, self.size)
        self.second = _Turns(outer, outer // 2 + 1, outer)
        self.register_buffer("window", torch.hann_window(self.size))
        self.register_buffer("filters", torch.tensor(extractor.mel_filters).float())

    def forward(self, audio: Tensor) -> Tensor:
        power = self._power(self._framed(audio) * self.window)
        levels = (power @ self.filters).clamp(min=1e-10).log() / math.log(10)
        levels = torch.maximum(levels, levels.amax((0, 1), keepdim=True) - 8)
        return ((levels + 4) / 4).transpose(0, 1)[None, :, None]

    def _framed(self, audio: Tensor) -> Tensor:
        """[frames, size], from rows of one hop each."""
        half, count = self.size // 2, math.ceil(self.size / self.hop)
        length = (self.frames + count - 1) * self.hop
        padding = half, max(half, length - half - len(audio))
        rows = F.pad(audio[None], padding, mode="reflect")[:, :length].view(-1, self.hop)
        return torch.cat([rows[i : i + self.frames] for i in range(count)], 1)[:, : self.size]

    def _power(self, frames: Tensor) -> Tensor:
        x = frames.reshape(self.frames, self.inner, -1).transpose(1, 2)
        real, imaginary = x @ self.first.cos, x @ self.first.sin
        cos, sin = self.twiddle.cos, self.twiddle.sin
        real, imaginary = real * cos - imaginary * sin, real * sin + imaginary * cos
        real, imaginary = real.transpose(1, 2), imaginary.transpose(1, 2)
        cos, sin = self.second.cos, self.second.sin
        real, imaginary = real @ cos - imaginary @ sin, real @ sin + imaginary @ cos
        power = (real * real + imaginary * imaginary).transpose(1, 2).reshape(self.frames, -1)
        return power[:, : self.size // 2 + 1]
