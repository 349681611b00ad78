"""What a sweep's cells are called, in its table and on disk."""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from quantlab.support.cache import fingerprint

_LONGEST_VALUE = 40
_LONGEST_NAME = 200
"""In bytes. File systems allow 255."""

Values = Mapping[str, Any]


def label(value: Any) -> str:
    """A value on one line. Results name no folder, so a path gives its last part."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {label(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        if value and all(isinstance(item, str) for item in value):
            return "+".join(map(label, value))
        return "[" + ", ".join(map(label, value)) + "]"
    if isinstance(value, str):
        return Path(value).name if Path(value).is_absolute() else value
    return json.dumps(value).removesuffix(".0")


def columns(values: Values) -> dict[str, Any]:
    return {
        key: value if isinstance(value, int | float) else label(value)
        for key, value in values.items()
    }


def folder_names(cells: Sequence[Values], earlier: Mapping[str, Values]) -> list[str]:
    """A name such as `method=gptq,seed=0` for each cell, whatever order the recipe lists them in.

    Cells that would share a name, as two models of one file name do, are numbered; so a cell
    keeps the name that it had `earlier`.
    """
    known = {fingerprint(values): name for name, values in earlier.items()}
    names = [known.get(fingerprint(values), "") for values in cells]
    # A Mac's disk does not tell upper case from lower.
    taken = {name.casefold() for name in names}
    for index, values in enumerate(cells):
        plain = _plain_name(values)
        options = (plain if number == 1 else f"{plain}-{number}" for number in count(1))
        names[index] = names[index] or next(o for o in options if o.casefold() not in taken)
        taken.add(names[index].casefold())
    return names


def _plain_name(values: Values) -> str:
    ends = {key: key.rpartition(".")[2] for key in sorted(values)}
    parts = []
    for key, end in ends.items():
        is_clear = list(ends.values()).count(end) == 1 and not end.isdecimal()
        # A folder whose name ended in .mlpackage would be taken for a package.
        text = re.sub(r"\.(?=\D)", "_", _safe(label(values[key])))
        parts.append(f"{_safe(end if is_clear else key)}={_cut(text, _LONGEST_VALUE)}")
    return _cut(",".join(parts), _LONGEST_NAME)


def _safe(text: str) -> str:
    return re.sub(r"[^\w.+-]+", "_", text).strip("_.") or "none"


def _cut(text: str, longest: int) -> str:
    if len(text.encode()) <= longest:
        return text
    return f"{text.encode()[: longest - 9].decode(errors='ignore')}-{fingerprint(text)[:8]}"
