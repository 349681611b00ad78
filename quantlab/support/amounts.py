"""Counts and sizes, as a reader would say them."""

_UNITS = ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size_text(count: float | None) -> str:
    """Bytes, to three digits or more."""
    if count is None:
        return "?"
    scale, unit = next((pair for pair in _UNITS if count >= pair[0]), (1, "B"))
    digits = 0 if unit == "B" else 2 if count < 10 * scale else 1
    return f"{count / scale:.{digits}f} {unit}"
