"""Compare the labels of data with a model's classes."""

import re
from collections.abc import Sequence

from quantlab.support.errors import nearest

_MOST_LISTED = 30


def folded(name: str) -> str:
    """A hyphen at either end is a sign, as in `-1` or `A-`."""
    return re.sub(r"_|(?<=.)-(?=.)", " ", name.casefold().strip()).strip()


def mismatch(data: str, odd: str, labels: Sequence[str], classes: Sequence[str]) -> str:
    """The start of an error, which the task ends with its remedy."""
    return (
        f"the label '{odd[:60]}' is not one of the model's {len(classes)} classes; the nearest is "
        f"'{nearest(odd, classes)}'. {both_lists(data, labels, classes)}"
    )


def both_lists(data: str, labels: Sequence[str], classes: Sequence[str]) -> str:
    return f"{data} has {_listed(labels)}, and the model has {_listed(classes)}."


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_LISTED
    return str([name[:60] for name in names[:_MOST_LISTED]]) + f" and {more} more" * (more > 0)
