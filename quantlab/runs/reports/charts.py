"""Draw charts as SVG that takes its colours from `chart.css`.

Positions are percentages, so a chart fits any width while its text and marks keep their size.
A plotting library's SVG has a fixed layout, and would have to be rewritten to do that.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

from markupsafe import Markup

_COLOURS = 8
_SHAPES = (
    "M-4.5 0a4.5 4.5 0 1 0 9 0a4.5 4.5 0 1 0-9 0",
    "M-4-4h8v8h-8z",
    "M0-5.5L5.2 4H-5.2z",
    "M0-5.5L5.5 0L0 5.5L-5.5 0z",
    "M0 5.5L5.2-4H-5.2z",
)
_LONGEST_NAME = 18
_NAME_DEPTH = 6
"""How many pixels a slanted name reaches down for each of its characters."""
_LIMIT = 1e100
"""Larger values, and on a log axis values below its inverse, would overflow a scale."""


@dataclass(frozen=True)
class Point:
    """`tip` shows on hover, and `label` beside the mark. A point with no `y` is on the x axis."""

    x: float
    y: float | None
    tip: str = ""
    interval: tuple[float, float] | None = None
    label: str = ""
    nudge: float = 0
    """An offset to the right, in pixels, which separates marks that have the same `x`."""


@dataclass(frozen=True)
class Series:
    """A `curve` is a line with marks, and a `level` is a dashed line across the chart."""

    name: str
    points: Sequence[Point]
    kind: Literal["marks", "dots", "line", "curve", "bars", "level"] = "marks"
    style: int | None = 0
    """Chooses a colour and a shape; None is grey."""


@dataclass(frozen=True)
class Chart:
    """`y` is the title of the chart and of its y axis. On a log scale, zero lies on the x axis."""

    x: str
    y: str
    series: Sequence[Series]
    log: bool = False
    whole_x: bool = False
    height: int = 220
    note: str = ""
    least_x: float = 0
    """The smallest range of the x axis, so that a tiny gap does not look wide."""
    x_ends: Sequence[float] = ()
    """Values that the x axis must include."""
    x_names: Sequence[tuple[float, str]] = ()
    """Names for places on the x axis, which stand in for its numbers."""


@dataclass(frozen=True)
class _Scale:
    start: float
    end: float
    ticks: Sequence[float]
    log: bool = False

    def share(self, value: float) -> float:
        if self.log:
            value = math.log10(value) if value > 0 else self.start
        return min(max((value - self.start) / (self.end - self.start), 0.0), 1.0)

    def down(self, value: float | None) -> str:
        """The distance from the top, which is how SVG gives heights."""
        return _percent(1 if value is None else 1 - self.share(value))


def plot(chart: Chart) -> Markup:
    """Draw the plotting area. The parent element must leave a margin for the tick labels."""
    points = [(s.kind, point) for s in chart.series for point in s.points]
    has_bars = any(kind == "bars" for kind, _ in points)
    heights = [point.y for _, point in points if point.y is not None]
    is_log = chart.log and max(heights, default=0) > 0
    heights += [end for _, point in points for end in point.interval or ()]
    places = [point.x for kind, point in points if kind != "level"] or [0]
    places += chart.x_ends
    middle = (min(places) + max(places)) / 2
    places += [middle - chart.least_x / 2, middle + chart.least_x / 2]
    across = _linear(places, chart.whole_x)
    up = _logarithmic(heights) if is_log else _linear(heights, from_zero=has_bars)
    parts = list(_axes(chart, across, up))
    # The first series matters most, so it is drawn on top.
    for series in reversed(chart.series):
        drawn = Markup().join(_series(series, across, up))
        parts.append(_tag("g", drawn, class_=_colour(series)))
    marks, summary = Markup().join(parts), f"{chart.y} against {chart.x.lower()}"
    return _tag("svg", marks, class_="plot", height=chart.height, role="img", aria_label=summary)


def depth(chart: Chart) -> int:
    """The margin below the plotting area, in pixels."""
    longest = max((len(_short(name)) for _, name in chart.x_names), default=0)
    return 48 + _NAME_DEPTH * max(longest - 2, 0)


def swatch(series: Series) -> Markup:
    """Draw a series' symbol for a legend."""
    kind, parts = series.kind, []
    if kind in ("line", "curve", "level"):
        parts.append(_tag("line", x1=-9, x2=9, class_="level" if kind == "level" else "line"))
    if kind == "bars":
        parts.append(_tag("rect", x=-5, y=-5, width=10, height=10, rx=2))
    if kind in ("marks", "dots", "curve"):
        parts.append(_shape(series))
    box = {"width": 20, "height": 14, "viewBox": "-10 -7 20 14", "aria_hidden": "true"}
    return _tag("svg", Markup().join(parts), class_=_colour(series), **box)


def _axes(chart: Chart, across: _Scale, up: _Scale) -> Iterator[Markup]:
    for tick in up.ticks:
        y = up.down(tick)
        yield _tag("line", x2="100%", y1=y, y2=y, class_="grid")
        yield _tag("text", _tick(tick), x=-8, y=y, dy="0.32em", text_anchor="end")
    yield _tag("line", x2="100%", y1="100%", y2="100%", class_="axis")
    for place, name in chart.x_names:
        slant = {"dy": "0.32em", "text_anchor": "end", "transform": "translate(0 8) rotate(-65)"}
        text = _tag("text", _tag("title", name) + _short(name), **slant)
        mark = _tag("line", y2=5, class_="axis")
        yield _tag("svg", mark + text, x=_percent(across.share(place)), y="100%")
    for tick in () if chart.x_names else across.ticks:
        x = _percent(across.share(tick))
        yield _tag("text", _tick(tick), x=x, y="100%", dy=18, text_anchor="middle")
    yield _tag("text", chart.x, x="50%", y="100%", dy=depth(chart) - 10, text_anchor="middle")


def _series(series: Series, across: _Scale, up: _Scale) -> Iterator[Markup]:
    placed = [(point, _percent(across.share(point.x)), up.down(point.y)) for point in series.points]
    if series.kind in ("line", "curve"):
        for (_, x1, y1), (_, x2, y2) in pairwise(placed):
            yield _tag("line", x1=x1, y1=y1, x2=x2, y2=y2, class_="line")
    for point, _, y in placed if series.kind != "line" else ():
        tip = _tag("title", point.tip) if point.tip else Markup()
        if series.kind == "level":
            yield _tag("line", tip, x2="100%", y1=y, y2=y, class_="level")
        elif series.kind == "bars":
            left, right = (across.share(point.x + side) for side in (-0.42, 0.42))
            box = {"width": _percent(right - left), "height": _percent(up.share(point.y or 0))}
            yield _tag("rect", tip, x=_percent(left), y=y, **box)
        else:
            moved = {"transform": f"translate({point.nudge:.1f})"} if point.nudge else {}
            yield _tag("g", Markup().join(_mark(series, point, tip, across, up)), **moved)


def _mark(
    series: Series, point: Point, tip: Markup, across: _Scale, up: _Scale
) -> Iterator[Markup]:
    x, y = _percent(across.share(point.x)), up.down(point.y)
    if point.interval:
        low, high = map(up.down, point.interval)
        yield _tag("line", x1=x, x2=x, y1=low, y2=high, class_="interval")
    yield _tag("svg", tip + _shape(series), x=x, y=y)
    if point.label:
        is_late = across.share(point.x) > 0.8 and len(point.label) > 3
        side: dict[str, Any] = {"dx": -9, "text_anchor": "end"} if is_late else {"dx": 9}
        yield _tag("text", point.label, x=x, y=y, dy="0.32em", class_="label", **side)


def _linear(values: Sequence[float], whole: bool = False, from_zero: bool = False) -> _Scale:
    values = [min(max(value, -_LIMIT), _LIMIT) for value in values] or [0.0]
    low, high = min(*values, 0 if from_zero else math.inf), max(values)
    margin = 0.07 * (high - low)
    if margin <= 1e-7 * max(abs(high), 1e-20):
        margin = 0.1 * abs(high) if abs(high) > 1e-20 else 1.0
    if whole:
        margin = max(0.6, margin / 5)
    start, end = 0 if from_zero and low == 0 else low - margin, high + margin
    power = 10.0 ** math.floor(math.log10((end - start) / 6))
    step = next(power * m for m in (1, 2, 5, 10, 20) if (end - start) / (power * m) <= 6)
    step = max(step, 1.0) if whole else step
    multiples = range(math.ceil(start / step), math.floor(end / step) + 1)
    return _Scale(start, end, [n * step for n in multiples if n >= 0 or low < 0])


def _logarithmic(values: Sequence[float]) -> _Scale:
    positive = [value for value in values if value > 0]
    low, high = (math.log10(min(max(f(positive), 1 / _LIMIT), _LIMIT)) for f in (min, max))
    if high - low < 0.7:
        # A narrow range has too few round values for the ticks of a log axis.
        return _linear(values)
    start, end = low - 0.07 * (high - low), high + 0.07 * (high - low)
    powers = range(math.floor(start), math.ceil(end) + 1, math.ceil((end - start) / 7))
    leads = (1, 2, 5) if end - start < 2.8 else (1,)
    ticks = [lead * 10.0**power for power in powers for lead in leads]
    return _Scale(start, end, [t for t in ticks if start <= math.log10(t) <= end], log=True)


def _tick(value: float) -> str:
    text = f"{value:.8g}" if abs(value) < 1e6 else f"{value:.3g}"
    return text.replace("e-0", "e-").replace("e+0", "e").replace("-", "\N{MINUS SIGN}")


def _short(name: str) -> str:
    """Names differ at their ends."""
    is_long = len(name) > _LONGEST_NAME
    return "\N{HORIZONTAL ELLIPSIS}" + name[1 - _LONGEST_NAME :] if is_long else name


def _percent(share: float) -> str:
    return f"{100 * share:.2f}%"


def _colour(series: Series) -> str:
    return "grey" if series.style is None else f"c{series.style % _COLOURS}"


def _shape(series: Series) -> Markup:
    if series.kind == "dots":
        return _tag("circle", r=2.5)
    return _tag("path", d=_SHAPES[(series.style or 0) % len(_SHAPES)], class_="mark")


def _tag(name: str, content: str = "", **attributes: Any) -> Markup:
    """Content and values are escaped, unless they are `Markup` already."""
    pairs = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{Markup.escape(value)}"'
        for key, value in attributes.items()
    )
    return Markup(f"<{name}{pairs}>{Markup.escape(content)}</{name}>")
