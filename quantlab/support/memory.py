"""How much memory the machine has, and how much of it quantlab may use."""

import os
import re
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from quantlab.support.amounts import size_text
from quantlab.support.errors import InputError

DEFAULT_SHARE = 0.6
"""Of the machine's memory. The rest is for the system, other programs and mapped files."""

_UNITS = {"mb": 1e6, "gb": 1e9, "tb": 1e12, "mib": 2**20, "gib": 2**30, "tib": 2**40}
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")

_chosen: ContextVar[int | None] = ContextVar("memory", default=None)


def parse_memory(text: object) -> int:
    """The bytes of a size such as `8GB` or `512 MiB`."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([mgt]i?b)", str(text).strip().lower())
    if not match or not float(match[1]):
        raise InputError(f"'{text}' is not an amount of memory; give one with a unit, such as 8GB.")
    return round(float(match[1]) * _UNITS[match[2]])


def machine_bytes() -> int:
    """The physical memory, or the limit of this process or its container if that is less."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS)]
    for name in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(name).read_text()))
    return min(limit for limit in limits if limit > 0)


@contextmanager
def limited_to(memory: str | None) -> Iterator[None]:
    """Apply a `memory` setting, if there is one."""
    token = _chosen.set(None if memory is None else parse_memory(memory))
    try:
        yield
    finally:
        _chosen.reset(token)


def allowed_bytes(needed: float = 0) -> int:
    """The user's setting. Without one, a safe share of the machine, or more if that is `needed`."""
    machine = machine_bytes()
    return min(machine, _chosen.get() or int(max(needed, DEFAULT_SHARE * machine)))


def require(needed: float, work: str, remedy: str = "") -> None:
    """Refuse `work` that cannot fit. `remedy` names the settings that make it smaller."""
    allowed = allowed_bytes(needed)
    if needed <= allowed:
        return
    if needed <= machine_bytes():
        limit = f"`memory` is {size_text(allowed)}"
        ways = [f"set `memory` or --memory to {-(-needed // 1e8) / 10:g}GB", remedy]
    else:
        limit, ways = f"this machine has {size_text(machine_bytes())}", [remedy]
    advice = ", or ".join(filter(None, ways)) or "use a machine with more"
    raise InputError(f"{work} needs about {size_text(needed)} of memory, and {limit}; {advice}.")
