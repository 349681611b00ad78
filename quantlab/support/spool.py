"""Keep data that may not fit in memory, for as long as it is in use."""

import weakref
from collections.abc import Iterable
from contextlib import suppress
from tempfile import SpooledTemporaryFile
from typing import IO

from quantlab.support.errors import InputError

_IN_MEMORY = 2**23


class Spool:
    """The blocks, end to end. Many go to a temporary file with no name, which no kill can leave."""

    def __init__(self, blocks: Iterable[bytes]) -> None:
        self.file: IO[bytes] = SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, _close, self.file)
        self.size = 0
        for block in blocks:
            self.size += len(block)
            try:
                self.file.write(block)
                self.file.flush()
            except OSError as error:
                raise InputError(
                    f"cannot keep the data in a temporary file ({error.strerror}); set TMPDIR to "
                    "a larger disk, or give less data, as `rows` does for a table."
                ) from error

    def read(self, start: int, count: int) -> bytes:
        self.file.seek(start)
        return self.file.read(count)


def _close(file: IO[bytes]) -> None:
    with suppress(OSError):  # On a full disk, closing tries the failed write again.
        file.close()
