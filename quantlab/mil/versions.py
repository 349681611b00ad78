"""OS versions, as iOS major numbers, and what a package calls each of them."""

import re

from quantlab.errors import InputError, unknown

SPECIFICATION_VERSIONS = {15: 6, 16: 7, 17: 8, 18: 9, 26: 10}
OPSET_NAMES = {15: "CoreML5", 16: "CoreML6", 17: "CoreML7", 18: "CoreML8", 26: "CoreML9"}


def parse_os(name: str) -> int:
    """18 for `ios18`, `iOS 18` or `18`."""
    match = re.fullmatch(r"(?:ios)?[ _-]?(\d{2})", name.strip().lower())
    if match is None or int(match[1]) not in OPSET_NAMES:
        raise unknown("OS", name, (f"ios{os}" for os in OPSET_NAMES))
    return int(match[1])


def os_of_opset(opset: str) -> int:
    for os, name in OPSET_NAMES.items():
        if name == opset:
            return os
    raise InputError(
        f"the program uses the opset '{opset}'; quantlab reads {', '.join(OPSET_NAMES.values())}."
    )
