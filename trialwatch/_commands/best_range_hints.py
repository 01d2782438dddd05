"""Notices a winner at the edge of a range, and suggests the override that widens it."""

import math
import shlex

from trialwatch._config.parameters import Range
from trialwatch._config.space import Space
from trialwatch._core.text import printable, short
from trialwatch._storage.records import StoredTrial

NEAR = 0.05  # of the range, on its own scale


def edge_hints(space: Space, winner: StoredTrial) -> list[str]:
    hints = []
    for name, value in winner.params.items():
        kind = space.parameters.get(name)
        if not isinstance(kind, Range) or not kind.spans(value) or (kind.size or 3) < 3:
            continue
        scale = math.log if kind.log else float
        place = (scale(value) - scale(kind.low)) / (scale(kind.high) - scale(kind.low))
        end = "low" if place <= NEAR else "high" if place >= 1 - NEAR else None
        if end and (wider := _wider(kind, end)) != getattr(kind, end):
            override = shlex.quote(f"space.{name}.{end}={wider}")
            hint = (
                f"{name}={short(value)} is at the {end} edge of its range. To widen it: {override}"
            )
            hints.append(printable(hint))
    return hints


def _wider(kind: Range, end: str) -> float:
    """A bound further out. It does not cross 0, nor 1 in what looks like a fraction."""
    low, high, step = kind.low, kind.high, kind.step
    fraction = not kind.whole and low >= 0 and high <= 1 and (0.5 <= high < 1 or not kind.log)
    if kind.log:
        factor = 2 if kind.whole else 10
        wanted = low / factor if end == "low" else high * factor
    elif end == "low":
        wanted = max(low - (high - low) / 2, low / 4) if low >= 0 else low - (high - low) / 2
    else:
        wanted = high + (high - low) / 2 if high > 0 else min(high + (high - low) / 2, high / 4)
    if end == "high" and fraction:
        wanted = min(wanted, (high + 1) / 2)
    if step is None:
        return getattr(kind, end) if wanted == getattr(kind, end) else float(f"{wanted:.6g}")
    steps = (wanted - low) / step  # the steps that were tried stay on the grid
    return kind.at(math.ceil(steps - 1e-9) if end == "low" else math.floor(steps + 1e-9))
