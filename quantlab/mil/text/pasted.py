"""Graph dumps as people paste them, with the page, the line numbers and the fences taken off."""

import html
import itertools
import re
from pathlib import Path
from typing import Literal, NamedTuple

from quantlab.support.errors import InputError
from quantlab.support.text_file import read_text_file

Kind = Literal["mil", "torch"]

# How each kind of dump starts and, for one that has lost its start, what its statements look like.
_STARTS: tuple[tuple[Kind, re.Pattern[str]], ...] = (
    ("mil", re.compile(r"\bprogram\s*\(\s*\d+\.\d+\s*\)")),
    ("torch", re.compile(r"\bgraph\(\):")),
    ("torch", re.compile(r"\bExportedProgram:\s+class\b")),
    ("torch", re.compile(r"\bclass \S{1,200}\(torch\.nn\.Module\):(?=\s+def forward\(self)")),
    ("mil", re.compile(r"\bfunc \w+(?:<\w+>)?\((?=tensor|state)")),
    ("mil", re.compile(r"(?<=;)\s*+(?=[^;=]{0,300}= \w+\([^;]*?\[name = )")),
    ("torch", re.compile(r"%\w+ : \[(?:num_users|#users)=")),
)
_FORWARD = re.compile(r"\bdef forward\(self\b")
_MODULE_TREE = re.compile(r"\b\w++\(\s++\(\w++\): ")
_GENERATED_CODE = re.compile(r";\s+\w+(?: = \w+)* = None\b|= torch\.ops\.")
_PROGRAM_END = re.compile(r"->\s*+\([^()]*+\)\s*+;\s*+\}(?!\s*+-)")
_FENCE = re.compile(r"```|~~~")
_LINE_NUMBER = re.compile(r"^[ \t]*+\d++(?:[ \t]*+[:|│]|\.(?!\S)|(?!\S))", re.MULTILINE)
_QUOTE_MARK = re.compile(r"^(?:> ?)++", re.MULTILINE)


class Dump(NamedTuple):
    kind: Kind
    text: str


def read_dump(path: Path) -> str:
    """The MIL text in a file, with whatever was pasted around it taken off."""
    dump = read_pasted(path)
    if dump.kind != "mil":
        raise InputError(
            f"{path} is a printed torch graph, not MIL text, so only `quantlab inspect` reads it."
        )
    return dump.text


def read_pasted(path: Path) -> Dump:
    if not path.exists():
        raise InputError(f"{path} does not exist; check the path.")
    return find_dump(read_text_file(path), str(path))


def find_dump(text: str, name: str) -> Dump:
    """The dump within a text whose lines end in a newline alone. Errors call the text `name`."""
    if "&lt;" in text or "&quot;" in text or "&gt;" in text:
        text = html.unescape(text)
    text = _without_line_numbers(_QUOTE_MARK.sub("", text.replace("\xa0", " ")))
    kind, start = _find_start(text, name)
    text = text[start:]
    if end := _PROGRAM_END.search(text) if kind == "mil" else None:
        return Dump(kind, text[: end.end()])
    return Dump(kind, _FENCE.split(text, maxsplit=1)[0].rstrip())


def _find_start(text: str, name: str) -> tuple[Kind, int]:
    for kind, pattern in _STARTS:
        if match := pattern.search(text):
            return kind, match.start()
    # Any module has a `forward`; only one that torch.fx wrote is a graph.
    if match := _FORWARD.search(text):
        modules = _MODULE_TREE.search(text, 0, match.start())
        if modules and text[: match.start()].rstrip().endswith(")"):
            return "torch", modules.start()
        if _GENERATED_CODE.search(text, match.end()):
            return "torch", match.start()
    raise InputError(
        f"{name} is not a graph dump: it holds neither MIL text, which starts 'program(', nor a "
        "printed torch.fx or ExportedProgram graph."
    )


def _without_line_numbers(text: str) -> str:
    """A line of a wrapped dump may start with a number too, but not with the next in a count."""
    numbers = [re.sub(r"\D", "", found)[:9] for found in _LINE_NUMBER.findall(text)]
    counted = sum(int(b) == int(a) + 1 for a, b in itertools.pairwise(numbers))
    return _LINE_NUMBER.sub("", text) if numbers and 2 * counted >= len(numbers) - 1 else text
