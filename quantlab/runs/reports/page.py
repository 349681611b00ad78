"""The blocks that a report is made of, and the one template that turns them into HTML.

Blocks hold plain text, which the template escapes, so no name or transcript can become markup.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, StrictUndefined, Template
from markupsafe import Markup

from quantlab.runs.reports.charts import Chart, depth, plot, swatch
from quantlab.support.files import staged

_SIGNATURE = b'<meta name="generator" content="quantlab">'

Words = Sequence[tuple[str, bool]]
"""Each word, and whether it is highlighted."""

Card = tuple[str, str, Sequence[str]]
"""A title, a value, and the lines below it."""


@dataclass(frozen=True)
class Answers:
    """The lines that answer each question. Several lines are shown as a list."""

    answers: Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class Ranking:
    """A bar for each name, with its length from 0 to 1 and its figure as text."""

    title: str
    note: str
    bars: Sequence[tuple[str, float, str]]


@dataclass(frozen=True)
class Rankings:
    rankings: Sequence[Ranking]


@dataclass(frozen=True)
class Cards:
    cards: Sequence[Card]


@dataclass(frozen=True)
class Alert:
    title: str
    lines: Sequence[str]


@dataclass(frozen=True)
class Note:
    text: str


@dataclass(frozen=True)
class Charts:
    """Shown side by side if the page is wide enough."""

    charts: Sequence[Chart]


@dataclass(frozen=True)
class Cell:
    text: str
    below: str = ""
    is_number: bool = False


@dataclass(frozen=True)
class Table:
    """`looks` has `chosen`, `flagged` or an empty string for each row."""

    title: str
    rows: Sequence[Mapping[str, Cell]]
    looks: Sequence[str] = ()
    is_folded: bool = False

    @property
    def columns(self) -> dict[str, bool]:
        """The columns that are not empty in every row, and whether each holds only numbers."""
        names = dict.fromkeys(name for row in self.rows for name in row)
        cells = {n: [row[n] for row in self.rows if n in row and row[n].text] for n in names}
        return {name: all(cell.is_number for cell in own) for name, own in cells.items() if own}


@dataclass(frozen=True)
class Facts:
    """Lists of terms and values, each under a heading. Narrow lists are shown side by side."""

    groups: Sequence[tuple[str, Mapping[str, str | Words]]]
    is_narrow: bool = False


@dataclass(frozen=True)
class Listing:
    title: str
    text: str


Block = str | Note | Answers | Cards | Alert | Charts | Rankings | Table | Facts | Listing


def numeric(text: str, below: str = "") -> Cell:
    return Cell(text, below, is_number=True)


def render(title: str, subtitle: str, sections: Mapping[str, Sequence[Block]]) -> str:
    """Render a whole page, leaving out sections with no blocks."""
    filled = {name: blocks for name, blocks in sections.items() if blocks}
    return _template().render(title=title, subtitle=subtitle, sections=filled)


def write_page(path: Path, html: str) -> None:
    with staged(path) as draft:
        # A folder's name need not be valid Unicode.
        draft.write_bytes(html.encode(errors="replace"))


def is_page(path: Path) -> bool:
    """Whether quantlab wrote the file."""
    with path.open("rb") as file:
        return _SIGNATURE in file.read(512)


@cache
def _template() -> Template:
    def text(name: str) -> str:
        return files(__package__).joinpath(name).read_text("utf-8")

    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters |= {
        "plot": plot,
        "depth": depth,
        "swatch": swatch,
        "kind": lambda block: type(block).__name__,
        "anchor": lambda name: name.lower().replace(" ", "-"),
    }
    styles = Markup(text("chart.css") + text("page.css"))
    return environment.from_string(text("page.html"), {"styles": styles, "blank": Cell("")})
