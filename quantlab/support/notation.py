"""Read numbers that are written with either decimal mark, and with or without thousands marks."""

import re
from collections.abc import Iterable

from quantlab.support.errors import InputError

_OTHER = {".": ",", ",": "."}
_GAPS = " '\u2019\u00a0\u2009\u202f"
"""These group digits under either decimal mark."""
_PATTERNS = {
    mark: re.compile(
        rf"[-+]?((\d+[{mark}]?\d*|[{mark}]\d+)([eE][-+]?\d+)?"
        rf"|[1-9]\d{{0,2}}(?P<group>[{other}{_GAPS}])\d{{3}}((?P=group)\d{{3}})*([{mark}]\d*)?)"
    )
    for mark, other in _OTHER.items()
}


def readings(text: str) -> dict[str, float]:
    """Map each decimal mark under which `text` is a number to that number."""
    bare = text.strip().replace("\N{MINUS SIGN}", "-")
    return {
        mark: float(bare.replace(match["group"] or "_", "").replace(",", "."))
        for mark, pattern in _PATTERNS.items()
        if (match := pattern.fullmatch(bare))
    }


def doubtful_mark(text: str) -> str | None:
    """The mark in a number such as `1,250`, which is either 1.25 or 1250."""
    if len(set(readings(text).values())) < 2:
        return None
    return "," if "," in text else "."


class Notation:
    """What the unambiguous numbers among `cells` show of how their writer uses each mark.

    If they show nothing, the marks in `assumed` are decimal marks.
    """

    def __init__(self, cells: Iterable[str], assumed: str = "") -> None:
        self.decimal, self.grouping = set[str](), set[str]()
        for cell in cells:
            if len(found := readings(cell)) == 1:
                (mark,) = found
                self.decimal.add(mark)
                self.grouping.update(_OTHER[mark] if _OTHER[mark] in cell else "")
        self._assumed = set(assumed)

    def settle(self, text: str, what: str) -> float:
        """Read a number that has a doubtful mark. `what` names its cell in the error.

        `812.5` does not show that `1,250` is over a thousand: one cell may have been typed by hand.
        """
        mark, found = "," if "," in text else ".", readings(text)
        small, large = found[mark], found[_OTHER[mark]]
        if self.decimal == {mark} or (not self.decimal and mark in self._assumed):
            return small
        if mark in self.grouping and mark not in self.decimal:
            return large
        raise InputError(
            f"{what} '{text.strip()}' could mean {large:g} or {small:g}; write it as {large:g} or "
            f"as {small:.4f}, and save numbers without thousands separators."
        )
