"""Format counts, sizes and times for messages."""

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


def duration(seconds: float) -> str:
    if seconds < 1:
        return "under a second"
    if seconds < 90:
        return f"about {seconds:.0f} s"
    return f"about {seconds / 60:.0f} min" if seconds < 5400 else f"about {seconds / 3600:.1f} h"
