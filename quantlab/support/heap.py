"""Return freed memory to the system."""

import ctypes
import mmap
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_SECONDS = 0.2


@contextmanager
def releasing_freed(above: float = 0) -> Iterator[None]:
    """glibc keeps freed blocks of up to 32 MiB, and small objects then split them so that they are
    seldom used again. Work that loads one weight after another would so grow with each layer.

    Pages that were returned are slow to take back, so they are kept until `above` bytes are held.
    """
    trim, done = getattr(ctypes.CDLL(None), "malloc_trim", None), threading.Event()

    def release() -> None:
        while trim and not done.wait(_SECONDS):
            _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
            if (resident - shared) * mmap.PAGESIZE > above:
                trim(ctypes.c_size_t(0))

    thread = threading.Thread(target=release, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
