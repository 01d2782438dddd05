"""A trial's train and validation curves as a small SVG, drawn quickly enough for every trial."""

import math
from collections.abc import Sequence
from html import escape
from typing import Any

from trialwatch._text import printable, short, thinned

WIDTH, HEIGHT = 420, 230  # of one panel
LEFT, RIGHT, TOP, BOTTOM = 62, 406, 34, 204
MOST_PANELS, MOST_POINTS = 2, 200
COLOURS = ("#2563eb", "#ea580c", "#16a34a")

Points = Sequence[tuple[float, float]]


def chart(rows: Sequence[dict[str, Any]], metrics: Sequence[str]) -> str | None:
    """A panel for the metric and one for the loss, each with a line for every phase."""
    keys = {key: None for row in rows for key in row}
    names = dict.fromkeys([*(_name(metric.removesuffix("/mean")) for metric in metrics), "loss"])
    panels = []
    for name in names:
        lines = {key: _points(rows, key) for key in keys if _name(key) == name}
        if lines := {key: points for key, points in lines.items() if points}:
            panels.append(lines)
    if not (panels := panels[:MOST_PANELS]):
        return None
    drawn = [
        f'<g transform="translate(0 {i * HEIGHT})">{_panel(lines)}</g>'
        for i, lines in enumerate(panels)
    ]
    height = HEIGHT * len(panels)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 '
        f'{WIDTH} {height}" font-family="sans-serif" font-size="13" fill="#444">'
        f'<rect width="100%" height="100%" fill="white"/>{"".join(drawn)}</svg>\n'
    )


def _name(key: str) -> str:
    return key.partition("/")[2] or key


def _points(rows: Sequence[dict[str, Any]], key: str) -> Points:
    points = [
        (row["epoch"], value)
        for row in rows
        if isinstance(value := dict.get(row, key), (int, float)) and math.isfinite(value)
    ]
    return thinned(points, MOST_POINTS)


def _panel(lines: dict[str, Points]) -> str:
    epochs, values = zip(*(point for points in lines.values() for point in points), strict=True)
    last, low, high = max(epochs), min(values), max(values)
    across, span = (RIGHT - LEFT) / (last or 1), high / 2 - low / 2  # halved: it cannot overflow
    parts = [
        f'<path d="M{LEFT} {TOP}V{BOTTOM}H{RIGHT}" fill="none" stroke="#bbb"/>',
        _text(LEFT - 5, TOP + 5, short(float(high)), "end"),
        _text(LEFT - 5, BOTTOM, short(float(low)), "end"),
        _text(LEFT, BOTTOM + 17, "0"),
        _text(RIGHT, BOTTOM + 17, f"epoch {last}", "end"),
    ]
    for index, ((key, points), colour) in enumerate(zip(lines.items(), COLOURS, strict=False)):
        path = [
            f"{LEFT + x * across:.1f},"
            f"{BOTTOM - (BOTTOM - TOP) * ((y / 2 - low / 2) / span if span else 0.5):.1f}"
            for x, y in points
        ]
        parts.append(  # the last point twice, so that a single one shows as a dot
            f'<polyline points="{" ".join(path)} {path[-1]}" fill="none" stroke="{colour}" '
            f'stroke-width="{2 if len(path) > 1 else 7}" stroke-linecap="round"/>'
        )
        label = key if len(key) <= 24 else f"{key[:23]}…"
        place = LEFT + index * (RIGHT - LEFT) // len(lines)
        parts.append(f'<g fill="{colour}">{_text(place, TOP - 14, label)}</g>')
    return "".join(parts)


def _text(x: int, y: int, text: str, anchor: str = "start") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(printable(text))}</text>'
