"""Format counts and sizes for messages."""

_UNITS = ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size_text(count: float | None) -> str:
    """Format a number of bytes, such as `1.25 MB`."""
    if count is None:
        return "?"
    scale, unit = next((pair for pair in _UNITS if count >= pair[0]), (1, "B"))
    digits = 0 if unit == "B" else 2 if count < 10 * scale else 1
    return f"{count / scale:.{digits}f} {unit}"
