"""Hold a text outside memory, so that any part of it can be read."""

import codecs
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from quantlab.support.file_formats import BLOCK, OPENING_BYTES, is_compressed, read_stored
from quantlab.support.spool import Spool
from quantlab.support.text_file import UTF8, decoded, encoding_of

LONG_TEXT = 256 * 10**6
"""A text of more bytes than this is read only where samples are taken."""

BREAK = "\ud800"
"""Separates passages that are tokenized apart. It is half a character, so no text has it."""

_CONTINUATIONS = bytes(range(0x80, 0xC0))


@dataclass(frozen=True)
class Body:
    """`size` bytes of UTF-8. `read` takes a start and a count."""

    size: int
    read: Callable[[int, int], bytes]
    decode: Callable[[Iterable[bytes]], Iterator[str]]

    def pieces(self, start: int = 0, end: int | None = None) -> Iterator[str]:
        """The characters that begin in this range of bytes."""
        start, end = self._aligned(start), self.size if end is None else self._aligned(end)
        return self.decode(self.read(at, min(BLOCK, end - at)) for at in range(start, end, BLOCK))

    def _aligned(self, offset: int) -> int:
        ahead = self.read(offset, 3)
        return min(self.size, offset + len(ahead) - len(ahead.lstrip(_CONTINUATIONS)))


def spooled(texts: Iterable[str], separator: str = "") -> Body:
    """A copy of the texts, joined."""

    def blocks() -> Iterator[bytes]:
        block = bytearray()
        for index, text in enumerate(texts):
            block += (separator + text if index else text).encode(errors="surrogatepass")
            if len(block) >= BLOCK:
                yield bytes(block)
                block.clear()
        yield bytes(block)

    spool = Spool(blocks())
    decode = partial(codecs.iterdecode, encoding="utf-8", errors="surrogatepass")
    return Body(spool.size, spool.read, decode)


def in_place(path: Path) -> Body | None:
    """A long file of plain UTF-8 needs no copy. None for any other file."""
    if not path.is_file() or (size := path.stat().st_size) <= LONG_TEXT:
        return None
    opening = read_stored(path, 0, OPENING_BYTES)
    if is_compressed(opening) or encoding_of(opening) != UTF8:
        return None
    return Body(size, partial(read_stored, path), partial(decoded, path))
