"""Locks in the cache, which is the one folder that a study's workers have in common."""

from filelock import BaseFileLock, FileLock

from quantlab.cache import cache_root


def cache_lock(name: str) -> BaseFileLock:
    """The system frees it if its holder dies."""
    return FileLock(cache_root() / "studies" / f"{name}.lock")
