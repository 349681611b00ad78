"""How torch takes memory from the system."""

import os
from pathlib import Path


def prefer_huge_pages() -> None:
    """Have torch ask Linux for huge pages, as NumPy does. It reads this before its first tensor.

    A large tensor gets fresh memory, and faulting that in by small pages takes several times as
    long as decoding a weight into it.
    """
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
