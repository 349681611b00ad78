"""Return freed memory to the system."""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SECONDS = 0.5


@contextmanager
def releasing_freed() -> Iterator[None]:
    """glibc keeps freed blocks of up to 32 MiB, and small objects then split them so that they are
    seldom used again. Work that loads one weight after another would so grow with each layer."""
    trim, done = getattr(ctypes.CDLL(None), "malloc_trim", None), threading.Event()

    def release() -> None:
        while trim and not done.wait(_SECONDS):
            trim(ctypes.c_size_t(0))

    thread = threading.Thread(target=release, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
