"""Reading the examples, links and anchors of README.md and docs/*.md."""

import re
import shlex
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SHELLS = ("", "sh", "bash")
OPERATORS = {"&", "&&", ";", "|", ">"}
OPTIONAL = re.compile(r"\[(--[^\]]*)\](\.\.\.)?")
PLACEHOLDER = re.compile(r"\$|(^|=)[A-Z][A-Z_]*(\.+\w*)?$")


@dataclass(frozen=True)
class Command:
    """`words` follow `quantlab`, and `output` is the file that takes what it prints."""

    words: list[str]
    output: str | None
    is_synopsis: bool


def _commands(line):
    whole = OPTIONAL.sub(lambda optional: optional[1].replace(" | ", " "), line)
    words = [";", *shlex.split(whole, comments=True), ";"]
    for start, (before, word) in enumerate(pairwise(words), 2):
        if word == "quantlab" and (before in (*OPERATORS, "do") or "=" in before):
            end = next(i for i in range(start, len(words)) if words[i] in OPERATORS)
            is_synopsis = whole != line or any(map(PLACEHOLDER.search, words[start:end]))
            yield Command(
                words[start:end], words[end + 1] if words[end] == ">" else None, is_synopsis
            )


@dataclass(frozen=True)
class Example:
    page: Path
    line: int
    language: str
    text: str
    is_run: bool

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    @property
    def commands(self):
        lines = self.text.replace("\\\n", " ").splitlines()
        return [command for line in lines if "quantlab " in line for command in _commands(line)]

    @property
    def file_name(self):
        """What the first line of a recipe or a program says that it is saved as."""
        named = re.match(r"# (\S+\.(?:yaml|py))\b", self.text)
        return named and named[1]


def tokens_of(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def examples_of(page):
    tokens = tokens_of(page)
    for before, token in zip([None, *tokens], tokens, strict=False):
        if token.type in ("fence", "code_block"):
            is_run = not (before and re.match(r"<!-- not run: \w", before.content))
            language = "sh" if token.info in SHELLS else token.info
            yield Example(page, token.map[0] + 1, language, token.content, is_run)


def links_of(page):
    for token in tokens_of(page):
        for child in token.children or []:
            if child.type in ("link_open", "image"):
                yield child.attrs.get("href") or child.attrs["src"]


def anchors_of(page):
    """As GitHub makes them from the headings."""
    tokens, anchors = tokens_of(page), []
    for opening, heading in pairwise(tokens):
        if opening.type == "heading_open":
            text = "".join(child.content for child in heading.children)
            anchors.append(re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-"))
    return {f"{a}-{n}" if n else a for a in anchors for n in range(anchors.count(a))}
