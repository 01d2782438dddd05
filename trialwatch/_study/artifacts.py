"""What optuna-dashboard shows of a finished trial. Its delete button removes only these copies."""

import hashlib
import json
import math
import os
import re
import shutil
import uuid
from collections.abc import Sequence
from contextlib import suppress
from html import escape
from pathlib import Path
from typing import Any

from optuna.trial import TrialState

from trialwatch._core import keys
from trialwatch._core.files import HISTORY, LOG, log_excerpt
from trialwatch._core.ownership import path_to_read
from trialwatch._core.text import printable, thinned
from trialwatch._run.metrics.history_file import read_history
from trialwatch._run.outcome import Outcome
from trialwatch._study.scheduling.scheduler import Plan

# A trial's train and validation curves as a small SVG, drawn quickly enough for every trial.

WIDTH, HEIGHT = 200, 150  # as the dashboard shows it
LEFT, RIGHT, TOP, BELOW = 44, 196, 17, 16  # a panel's margins
MOST_PANELS, MOST_POINTS = 2, 200
COLOURS = ("#2563eb", "#ea580c", "#16a34a")

Points = Sequence[tuple[float, float]]


def chart(rows: Sequence[dict[str, Any]], metrics: Sequence[str]) -> str | None:
    """A panel for each metric, or else for the loss, with a line for every phase."""
    keys = {key: None for row in rows for key in row}
    names = dict.fromkeys([*(_name(metric.removesuffix("/mean")) for metric in metrics), "loss"])
    panels = []
    for name in names:
        lines = {key: _points(rows, key) for key in keys if _name(key) == name}
        if lines := {key: points for key, points in lines.items() if points}:
            panels.append(lines)
    if not (panels := panels[: min(MOST_PANELS, len(metrics))]):
        return None
    height = (HEIGHT - BELOW) // len(panels)
    drawn = [
        f'<g transform="translate(0 {i * height})">{_panel(lines, height, rows[-1]["epoch"])}</g>'
        for i, lines in enumerate(panels)
    ]
    drawn += [
        _text(LEFT, HEIGHT - 4, "0"),
        _text(RIGHT, HEIGHT - 4, f"epoch {rows[-1]['epoch']}", "end"),
    ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{3 * WIDTH}" height="{3 * HEIGHT}" '
        f'viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" font-size="10" fill="#333">'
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


def _panel(lines: dict[str, Points], bottom: int, last: int) -> str:
    values = [value for points in lines.values() for _, value in points]
    low, high = min(values), max(values)
    across, span = (RIGHT - LEFT) / (last or 1), high / 2 - low / 2  # halved: it cannot overflow
    parts = [
        f'<path d="M{LEFT} {TOP}V{bottom}H{RIGHT}" fill="none" stroke="#bbb"/>',
        _text(LEFT - 3, TOP + 7, f"{high:.3g}", "end"),
        _text(LEFT - 3, bottom, f"{low:.3g}", "end"),
    ]
    for index, ((key, points), colour) in enumerate(zip(lines.items(), COLOURS, strict=False)):
        path = [
            f"{LEFT + x * across:.1f},"
            f"{bottom - (bottom - TOP) * ((y / 2 - low / 2) / span if span else 0.5):.1f}"
            for x, y in points
        ]
        parts.append(  # the last point twice, so that a single one shows as a dot
            f'<polyline points="{" ".join(path)} {path[-1]}" fill="none" stroke="{colour}" '
            f'stroke-width="{1.5 if len(path) > 1 else 5}" stroke-linecap="round"/>'
        )
        room = 32 // min(len(lines), len(COLOURS))  # in characters
        label = key if len(key) <= room else f"{key[: room - 1]}…"
        place = 8 + index * room * 6
        parts.append(f'<g fill="{colour}">{_text(place, TOP - 5, label)}</g>')
    return "".join(parts)


def _text(x: int, y: int, text: str, anchor: str = "start") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(printable(text))}</text>'


LONGEST_NOTE = 1800  # the dashboard loads every note with every request


LONGEST_LOG = 20_000
_ONLY_WORDS = re.compile(r"(?!.*(//|www))[A-Za-z0-9 ,.;:()/%+'-]*")


def publish(plan: Plan, uid: str, outcome: Outcome) -> dict[str, str]:
    """Put the files in the store, and return the system attributes that list them."""
    store, listed = f"{plan.artifacts}/", {}

    def add(name: str, mimetype: str, text: str | None = None) -> None:
        # The same id for each attempt at a trial, so that a crash leaves no stray file.
        id_ = str(uuid.UUID(bytes=hashlib.sha256(f"{uid}/{name}".encode()).digest()[:16]))
        with suppress(OSError):  # a picture must not cost a trial
            if text is None:
                _link_or_copy(path_to_read(plan.trial_folder(uid) / name), store + id_)
            else:
                with open(store + id_, "wb") as file:
                    file.write(text.encode())
            meta = {"artifact_id": id_, "filename": name, "mimetype": mimetype, "encoding": None}
            listed[keys.ARTIFACT + id_] = json.dumps(meta)

    rows = outcome.rows
    with suppress(OSError, ValueError):
        rows = read_history(plan.trial_folder(uid)) if rows is None else rows
    if picture := chart(rows or (), plan.metrics):
        add("curves.svg", "image/svg+xml", picture)
    add(HISTORY, "text/csv")
    if outcome.state == TrialState.FAIL:
        add(LOG, "text/plain", log_excerpt(plan.trial_folder(uid), LONGEST_LOG))
    return listed


def note(plan: Plan, uid: str, outcome: Outcome, detail: str) -> str:
    """Why it was stopped, or a failed trial's traceback, as Markdown."""
    if outcome.state != TrialState.FAIL:
        # In a code span, text stays text.
        said = printable(detail).replace("`", "'")
        title = "Pruned" if outcome.state == TrialState.PRUNED else "Infeasible"
        return said and f"**{title}:** {said if _ONLY_WORDS.fullmatch(said) else f'`{said}`'}"
    log = log_excerpt(plan.trial_folder(uid), LONGEST_NOTE)
    log = re.sub("(?<=~~)~", " ~", log)  # so that it cannot close the fence
    return log and f"~~~text\n{log}\n~~~"


def _link_or_copy(source: Path, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # an earlier attempt's is there, or the file system has no links
        with suppress(FileNotFoundError):
            os.unlink(target)
        shutil.copy(source, target)
