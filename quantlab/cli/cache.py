"""`quantlab cache`, which shows the cache or clears it."""

from typing import Annotated

import typer

from quantlab.support.amounts import size_text
from quantlab.support.errors import unknown


def cache_command(
    action: Annotated[
        str | None,
        typer.Argument(metavar="[clear]", help="Remove every entry that no run is using."),
    ] = None,
) -> None:
    """Show the cache's location and size, or clear it."""
    from quantlab.support import cache

    if action not in (None, "clear"):
        raise unknown("action", action, ["clear"])
    if action:
        freed = sum(group.bytes for group in cache.trim(0))
        print(f"Removed {size_text(freed)} from {cache.cache_root()}")
        if kept := sum(group.bytes for group in cache.contents()):
            print(f"Kept {size_text(kept)} that a run is using")
        return
    limit, groups = cache.size_limit(), cache.contents()
    print(cache.cache_root())
    for kind in cache.KINDS:
        if size := sum(group.bytes for group in groups if group.kind == kind):
            print(f"  {kind:<12}{size_text(size):>10}")
    used = size_text(sum(group.bytes for group in groups))
    print(f"{used} used; the limit is {limit / 1e9:g} GB")
    print("QUANTLAB_CACHE sets the place, and QUANTLAB_CACHE_GB the limit.")
