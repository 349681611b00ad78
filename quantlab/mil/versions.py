"""OS versions, as iOS major numbers, and what a package calls each of them."""

import re

from quantlab.support.errors import InputError, unknown

SPECIFICATION_VERSIONS = {15: 6, 16: 7, 17: 8, 18: 9, 26: 10}
OPSET_NAMES = {15: "CoreML5", 16: "CoreML6", 17: "CoreML7", 18: "CoreML8", 26: "CoreML9"}
_IOS_OF_MACOS = {12: 15, 13: 16, 14: 17, 15: 18, 26: 26}


def parse_os(name: str) -> int:
    """18 for `ios18`, `iOS 18`, `18`, or `macos15`, which has the same Core ML."""
    mac = re.fullmatch(r"macos[ _-]?(\d{2})", name.strip().lower())
    if mac and int(mac[1]) in _IOS_OF_MACOS:
        return _IOS_OF_MACOS[int(mac[1])]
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
