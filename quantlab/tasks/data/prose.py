"""Tell a column of text from one of ids, labels or addresses, by its first cells."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence

_CODE = re.compile(r"(?=.*(\d|/|@|\w[._]\w))[!-~]+")
_NOT_TEXT = re.compile(
    r"(^|[\s_.-]|(?<=[a-z])(?=[A-Z]))(?i:id|uuid|key|hash|label|class|category|categorie|tag|type"
    r"|topic|url|uri|link|path|file|(file)?name|author|date|time(stamp)?|at|license|lang(uage)?)s?$"
)


def strings_in(cell: object) -> Iterator[str]:
    """The strings that are not blank in a cell, at any depth."""
    waiting = [cell]
    while waiting:
        if isinstance(item := waiting.pop(), str) and item.strip():
            yield item.strip()
        elif isinstance(item, list | Mapping):
            waiting.extend(item.values() if isinstance(item, Mapping) else item)


def is_prose(name: str, cells: Sequence[object]) -> bool:
    """Most cells hold several words, and neither the name nor repetition marks them as labels."""
    texts = [max(found, key=_words) for cell in cells if (found := list(strings_in(cell)))]
    is_wordy = _mostly(lambda text: _words(text) >= 3, texts)
    return is_wordy and not _NOT_TEXT.search(name.strip()) and not _are_labels(texts, 4)


def is_metadata(cells: Sequence[object]) -> bool:
    """Most cells are ids, numbers, addresses or a few single words over and over."""
    texts = list(strings_in(list(cells)))
    return _mostly(_CODE.fullmatch, texts) or _are_labels(texts, 1)


def is_words(cells: Sequence[object]) -> bool:
    """Most cells hold a single word."""
    return _mostly(lambda text: _words(text) <= 1, list(strings_in(list(cells))))


def _are_labels(texts: Sequence[str], most_words: int) -> bool:
    return 3 * len(set(texts)) <= len(texts) and _mostly(lambda t: _words(t) <= most_words, texts)


def _words(text: str) -> int:
    """Scripts that have no case often have no spaces, so two of their letters count as a word."""
    opening = text[:200]
    spaced = sum(any(map(str.isalpha, word)) for word in opening.split())
    return max(spaced, sum(unicodedata.category(letter) == "Lo" for letter in opening) // 2)


def _mostly(test: Callable[[str], object], texts: Sequence[str]) -> bool:
    return 2 * sum(bool(test(text)) for text in texts) > len(texts)
