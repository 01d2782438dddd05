"""Draws a learning curve in characters, for `show`."""

import math
import sys
from typing import NamedTuple

import numpy as np

from trialwatch._commands.formatting import LABEL_WIDTH
from trialwatch._core.text import format_value

PLOT_HEIGHT = 8  # lines, each two dots high


class PlotCharacters(NamedTuple):
    """What is drawn for a character's lower dot, its upper dot, and both; and for the y axis."""

    lower: str
    upper: str
    both: str
    axis: str

    def for_dots(self, has_lower: bool, has_upper: bool) -> str:
        if has_lower:
            return self.both if has_upper else self.lower
        return self.upper if has_upper else " "


UNICODE_PLOT = PlotCharacters("▄", "▀", "█", "│")
ASCII_PLOT = PlotCharacters(".", "'", ":", "|")


def plot_lines(unit: str, curve: dict[int, float], width: int) -> list[str]:
    """A plot that is `width` characters wide. There is none for fewer than two finite values."""
    curve = {step: value for step, value in curve.items() if math.isfinite(value)}
    if len(curve) < 2:
        return []
    n_columns = width - LABEL_WIDTH - 1  # what the labels and the axis leave
    dots = _plot_dots(curve, n_columns)
    is_unicode = (sys.stdout.encoding or "utf").lower().startswith("utf")
    characters = UNICODE_PLOT if is_unicode else ASCII_PLOT
    labels = {
        PLOT_HEIGHT - 1: format_value(float(max(curve.values()))),
        0: format_value(float(min(curve.values()))),
    }

    lines = []
    for row in reversed(range(PLOT_HEIGHT)):
        drawn = "".join(
            characters.for_dots((x, 2 * row) in dots, (x, 2 * row + 1) in dots)
            for x in range(n_columns)
        )
        label = labels.get(row, "").rjust(LABEL_WIDTH - 1)
        lines.append(f"{label} {characters.axis}{drawn}".rstrip())
    first_step, *_, last_step = curve
    x_axis = f"{' ' * (LABEL_WIDTH + 1)}{unit} {first_step}"
    lines.append(x_axis + str(last_step).rjust(width - len(x_axis)))
    return lines


def _plot_dots(curve: dict[int, float], n_columns: int) -> set[tuple[int, int]]:
    """The (x, y) of each dot: the curve's own points, and the straight lines between them."""
    steps = np.array(list(curve))
    halves = np.array(list(curve.values())) / 2  # so that no difference of two can overflow
    span = halves.max() - halves.min()
    xs = (steps - steps[0]) / (steps[-1] - steps[0]) * (n_columns - 1)
    ys = (halves - halves.min()) / (span or 1) * (2 * PLOT_HEIGHT - 1)
    points = {(round(x), round(y)) for x, y in zip(xs, ys, strict=True)}
    interpolated = np.interp(range(n_columns), xs, ys)
    return points | {(x, round(y)) for x, y in enumerate(interpolated)}
