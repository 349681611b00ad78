"""Forecast a conversion's memory and disk from the model's settings and headers, without torch.

The factors are fitted to the peaks that `benchmarks/convert.py` measures.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from quantlab.models.convert.checkpoint import stored_shapes
from quantlab.models.convert.source import Source
from quantlab.support.errors import InputError
from quantlab.support.memory import allowed_bytes, require
from quantlab.support.text_file import read_text_file

CHECK_ROOM = 2**26
"""The bytes of decoded weights that the check of a package may keep."""

LIBRARIES = 5e8
"""torch, transformers and coremltools, once imported."""

_GRAPH = 1.2e6
"""For each stored tensor: the graphs of torch and coremltools."""

_USUAL_POSITIONS = {"embedding": 600, "whisper": 1500, "ctc": 208, "image": 257}
_OTHER_POSITIONS = 150
_SAMPLES_PER_FRAME = 320
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "encoder_attention_heads")
_LIMITS = {
    "causal-lm": ("max_position_embeddings", "n_positions"),
    **dict.fromkeys(("embedding", "text-classification"), ("max_position_embeddings",)),
}


@dataclass(frozen=True)
class Forecast:
    """In bytes: the peak of private memory, the package, and the most on disk at one time."""

    memory: int
    package: int
    disk: int


class Sizes:
    """What decides the cost of converting a model."""

    def __init__(self, source: Source, layout: str | None, is_fused: bool) -> None:
        self._source, self._layout = source, layout
        self._is_stepped, self._is_fused = layout not in (None, "prefill"), is_fused
        self._counts = [math.prod(shape) for shape in stored_shapes(source.folder).values()]

    def forecast(self, length: int | None) -> Forecast:
        kind, largest = self._source.kind, max(self._counts, default=0)
        positions = length or _USUAL_POSITIONS.get(kind, _OTHER_POSITIONS)
        if length and (kind == "ctc" or self._hears):
            positions = length // _SAMPLES_PER_FRAME
        heads = self._setting(*_HEADS) or 8
        width = self._setting("hidden_size", "n_embd", "d_model") or 64 * heads
        inner = self._setting("intermediate_size", "n_inner", "ffn_dim", "d_ff") or 4 * width
        if kind == "ctc":
            inner = 2**15  # The first convolution has 512 channels at 64 times the frame rate.
        logits = positions * self._setting("vocab_size") * (kind in ("causal-lm", "text-to-text"))
        mask = positions**2 * (self._layout == "prefill")
        scores = 0 if self._is_fused and not self._is_stepped else heads * positions**2
        # The check holds the source's logits while it runs the largest of these steps.
        steps = 4 * largest + 10 * logits, 14 * scores, 18 * inner * positions
        memory = LIBRARIES + _GRAPH * len(self._counts) + CHECK_ROOM + 4 * logits + max(steps)
        memory += 12 * mask + 20 * self._cache(heads, width) * positions
        if "quantization_config" in self._source.config:
            memory += 6 * sum(self._counts)
        package = 2 * (sum(self._counts) + mask)
        # coremltools writes the weights and copies them, and quantlab writes them again.
        return Forecast(int(memory), package, 3 * package)

    def require(self, length: int | None) -> None:
        """Refuse a conversion that cannot fit, and name the longest length that would."""
        needed, work, remedy = self.forecast(length).memory, f"converting {self._source.name}", ""
        limit = self.most_positions
        if length and 0 < limit < length:
            return  # The converter refuses this length, with a better reason.
        if length and needed > (allowed := allowed_bytes(needed)):
            lengths = [2**power for power in range(4, length.bit_length())]
            work += f" at a length of {length}"
            if fit := bisect_right(lengths, allowed, key=lambda n: self.forecast(n).memory):
                remedy = f"set `convert.length` or --length to {lengths[fit - 1]} or less"
        require(needed, work, remedy)

    @property
    def _hears(self) -> bool:
        """Whether a general model takes sound, so that its length counts samples."""
        files = self._source.folder.glob("*processor_config.json")
        return self._source.kind == "general" and any(
            "sampling_rate" in read_text_file(f) for f in files
        )

    @property
    def most_positions(self) -> int:
        """0 if the model states no limit."""
        return self._setting(*_LIMITS.get(self._source.kind, ()))

    def _cache(self, heads: int, width: int) -> int:
        """The elements of keys and values at one position, in all layers."""
        if not self._is_stepped:
            return 0
        layers = self._setting("num_hidden_layers", "n_layer", "num_layers")
        shared = self._setting("num_key_value_heads") or heads
        return 2 * layers * shared * (self._setting("head_dim") or width // heads)

    def _setting(self, *names: str) -> int:
        """The first of these that the model's settings hold, or 0."""
        config = self._source.config
        text = config.get("text_config") if self._source.kind != "image" else None
        settings = {**config, **text} if isinstance(text, dict) else config
        return next((value for name in names if type(value := settings.get(name)) is int), 0)


@contextmanager
def memory_errors(name: str) -> Iterator[None]:
    """Give one message if memory runs out although the forecast fitted."""
    try:
        yield
    except Exception as error:
        cause = error.__cause__ or error
        if not isinstance(cause, MemoryError) and "allocate memory" not in str(cause):
            raise
        raise InputError(
            f"memory ran out while converting {name}; close other programs, lower "
            "`convert.length` or --length, or use a machine with more."
        ) from error
