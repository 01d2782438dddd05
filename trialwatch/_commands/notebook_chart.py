"""Draws the learning curves of several trials as one small SVG, to stand inside a notebook's HTML.

The SVG is written as text, because plotly would need a script, and several megabytes of it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import NamedTuple

from trialwatch._core.text import thinned

# The layout, in pixels. The margins hold the titles and the ticks' labels.
WIDTH = 560
HEIGHT = 270
LEFT = 64
TOP = 28
PLOT_WIDTH = WIDTH - LEFT - 24
PLOT_HEIGHT = HEIGHT - TOP - 40
PADDING = 6  # inside the plot, so that a line at an end of an axis is not cut in half

MAX_POINTS = 100  # of a line, which keeps the notebook's file small
MAX_TICKS = 6
LARGEST_VALUE = 1e300  # the difference of two larger ones could overflow
MIN_RATIO_FOR_LOG = 30  # of the highest value to the lowest. A linear axis would hide the ends.
MIN_RELATIVE_SPAN = 1e-9  # values that are closer than this are drawn as equal


class Stroke(NamedTuple):
    colour: str
    width: float
    opacity: float = 1
    is_dashed: bool = False


class Line(NamedTuple):
    title: str  # shown when the pointer is on it
    points: Sequence[tuple[int, float]]  # (step, value), in the order of the steps
    stroke: Stroke


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    is_log: bool = False

    def fraction(self, value: float) -> float:
        """How far along the axis a value lies. One that is far outside is brought near."""
        if not self.is_log:
            fraction = (value - self.low) / (self.high - self.low)
        elif value > 0:
            log_low = math.log(self.low)
            fraction = (math.log(value) - log_low) / (math.log(self.high) - log_low)
        else:
            fraction = -math.inf
        return min(max(fraction, -10), 10)

    def ticks(self, min_step: float = 0) -> list[float]:
        """A few round values: powers of ten, or else multiples of 1, 2 or 5 times such a power."""
        if self.is_log:
            first_exponent = math.floor(math.log10(self.low))
            exponents = range(first_exponent, math.ceil(math.log10(self.high)) + 1)
            factors = (1, 3) if len(exponents) <= 4 else (1,)
            rounds = [factor * 10.0**exponent for exponent in exponents for factor in factors]
            return list(thinned([v for v in rounds if self.low <= v <= self.high], MAX_TICKS))
        least_step = max((self.high - self.low) / MAX_TICKS, min_step)
        power = 10.0 ** math.floor(math.log10(least_step))
        step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least_step)
        multiples = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return [multiple * step for multiple in multiples]


def chart_svg(front: list[Line], back: list[Line], x_title: str, y_title: str) -> str:
    """A chart of the lines, or "" if they have no points. The titles must be `printable`.

    The first of the lines in `front` is drawn on top. Those at the `back` may leave the chart.
    """
    front = _drawable(front)
    back = _drawable(back)
    if not front and not back:
        return ""
    lines = [*back, *reversed(front)]
    first_step = min(line.points[0][0] for line in lines)
    last_step = max(line.points[-1][0] for line in lines)
    x_axis = _Axis(first_step, max(last_step, first_step + 1))
    y_axis = _value_axis(_values(front or back), _values(back))
    if y_axis.is_log:
        y_title += " (log scale)"

    polylines = "".join(_polyline(line, x_axis, y_axis) for line in lines)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" role="img" viewBox="0 0 {WIDTH} {HEIGHT}" '
        f'width="{WIDTH}" height="{HEIGHT}" style="max-width:100%;height:auto" '
        f'font-size="12" fill="currentColor" aria-label="{escape(y_title)} by {x_title}">'
        f"{_text(LEFT, TOP - 10, y_title, 'start')}"
        f"{_text(LEFT + PLOT_WIDTH / 2, HEIGHT - 4, x_title, 'middle')}"
        f"{_grid(x_axis, y_axis)}"
        # An inner <svg> clips its lines. A clipPath would need an id, which outputs would share.
        f'<svg x="{LEFT}" y="{TOP}" width="{PLOT_WIDTH}" height="{PLOT_HEIGHT}">{polylines}</svg>'
        "</svg>"
    )


def stroke_svg(stroke: Stroke) -> str:
    """A short piece of a line, for a legend."""
    return (
        '<svg xmlns="http://www.w3.org/2000/svg" width="24" height="10" style="max-width:none">'
        f'<path d="M2 5H22" {_stroke_attributes(stroke)}/></svg>'
    )


def _drawable(lines: list[Line]) -> list[Line]:
    """The lines that have finite values, each with no more of those than can be seen."""
    drawable = []
    for line in lines:
        finite = [(step, value) for step, value in line.points if abs(value) <= LARGEST_VALUE]
        if finite:
            drawable.append(line._replace(points=[finite[0], *thinned(finite[1:], MAX_POINTS)]))
    return drawable


def _values(lines: list[Line]) -> list[float]:
    return [value for line in lines for _, value in line.points]


def _value_axis(required: list[float], optional: list[float]) -> _Axis:
    """An axis for all the `required` values, and for those `optional` ones that lie near them.

    One diverging trial would else press every other curve flat.
    """
    reach = max(required) - min(required) or math.inf
    lowest_near = min(required) - reach
    highest_near = max(required) + reach
    values = required + [value for value in optional if lowest_near <= value <= highest_near]
    low = min(values)
    high = max(values)
    if math.isclose(low, high, rel_tol=MIN_RELATIVE_SPAN, abs_tol=1 / LARGEST_VALUE):
        margin = max(abs(low) / 10, 1 / LARGEST_VALUE) if low else 1
        return _Axis(low - margin, high + margin)
    return _Axis(low, high, is_log=low > 0 and high >= MIN_RATIO_FOR_LOG * low)


def _x(axis: _Axis, step: float) -> float:
    """A step's place, in pixels from the left of the plot."""
    return PADDING + axis.fraction(step) * (PLOT_WIDTH - 2 * PADDING)


def _y(axis: _Axis, value: float) -> float:
    """A value's place, in pixels from the top of the plot."""
    return PADDING + (1 - axis.fraction(value)) * (PLOT_HEIGHT - 2 * PADDING)


def _grid(x_axis: _Axis, y_axis: _Axis) -> str:
    """The labels of both axes, and a faint line across the plot at each labelled value."""
    elements = []
    for step in x_axis.ticks(min_step=1):
        x = LEFT + _x(x_axis, step)
        elements.append(_text(x, TOP + PLOT_HEIGHT + 16, f"{step:,.0f}", "middle"))
    for value in y_axis.ticks():
        y = TOP + _y(y_axis, value)
        elements.append(_text(LEFT - 6, y + 4, f"{value:.6g}", "end"))
        elements.append(
            f'<path d="M{LEFT} {y:.1f}h{PLOT_WIDTH}" stroke="currentColor" opacity="0.15"/>'
        )
    return "".join(elements)


def _polyline(line: Line, x_axis: _Axis, y_axis: _Axis) -> str:
    places = [f"{_x(x_axis, step):.1f},{_y(y_axis, value):.1f}" for step, value in line.points]
    stroke = line.stroke
    if len(places) == 1:  # a line of no length shows as a dot
        places *= 2
        stroke = stroke._replace(width=stroke.width * 4)
    return (
        f'<polyline points="{" ".join(places)}" fill="none" {_stroke_attributes(stroke)}>'
        f"<title>{escape(line.title)}</title></polyline>"
    )


def _stroke_attributes(stroke: Stroke) -> str:
    dashes = ' stroke-dasharray="4 5"' if stroke.is_dashed else ""
    return (
        f'stroke="{stroke.colour}" stroke-width="{stroke.width}" opacity="{stroke.opacity}" '
        f'stroke-linecap="round"{dashes}'
    )


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(text)}</text>'
