"""Turns what an epoch metered, on every rank and in its hooks, into its row."""

import warnings
from collections.abc import Mapping
from typing import Any

from trialwatch._core.errors import Notice
from trialwatch._run.metrics.meters import Meters
from trialwatch._run.metrics.rows import Row
from trialwatch._run.state import RunState

_OURS = ("epoch", "step")


def closing_row(state: RunState) -> Row:
    closing = state.closing
    meters = closing.combined()
    means = meters.means()  # waits for the device, so its time counts towards the epoch
    closing.stop_clock()
    if state.ranks.size > 1:
        everyone = state.ranks.gather((meters, float(closing.samples), state.asked), "epoch")
        meters = Meters()
        for theirs, _, asked in everyone:
            meters.merge(theirs)
            state.ask(asked)
        closing.samples = sum(samples for _, samples, _ in everyone)
        means = meters.means()
    closing.cut_short = _cut_short(state, meters)
    for key in closing.cut_short:
        del means[key], meters.by_key[key]
    row = Row(epoch=state.epoch, step=state.step)
    _join(state, row, means, meters)
    for key, extreme in meters.extremes().items():
        row.setdefault(key, extreme)
    return row


def _cut_short(state: RunState, meters: Meters) -> list[str]:
    """The keys that could set a best, of which a loop that was left has only a part.

    An error that the function catches leaves the loop as `break` does. Only the weight can tell.
    """
    parts = []
    for key in dict.fromkeys(wanted.removesuffix("/mean") for wanted in state.maximize):
        if (meter := meters.by_key.get(key)) is None or not meter.weight:
            continue
        weight, count = state.lightest.get(key, (0, 0))
        if state.closing.left and meter.weight < weight and meter.count < count:
            parts.append(key)
            said = f"A loop was left part of the way through an epoch, so its '{key}' is left out."
            warnings.warn(said, Notice, stacklevel=2)
        elif not count or meter.count < count:
            state.lightest[key] = (meter.weight, meter.count)
    return parts


def join_what_a_hook_metered(state: RunState, row: Row) -> None:
    """It belongs to the epoch that is closing, and not to the next."""
    if state.open.meters.by_key or state.open.evaluations:
        meters = state.take_open().combined()
        _join(state, row, meters.means(), meters)


def join_values(state: RunState, row: Row, values: Mapping[str, Any]) -> None:
    """What an observer's `value` gave, which may hold text."""
    for name, value in values.items():
        if name not in _OURS and isinstance(value, str):
            row[name] = value
        elif name not in _OURS:
            meters = Meters()
            meters.add(None, {name: value}, 1)
            _join(state, row, meters.means(), meters)


def _join(state: RunState, row: Row, means: dict[str, float], meters: Meters) -> None:
    for key, mean in means.items():
        if key not in _OURS:
            row[key] = mean
            state.closing.logged.append(key)
    state.learn_directions(meters.higher_is_better)
