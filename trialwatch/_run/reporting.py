"""Sums up what was metered: as a row for the history, and as reports for the pruner.

A *row* has every key's mean and extremes over one epoch. `row_of_closing_epoch` makes it, and the
observers may then add to it.

A *report* has only the study's metrics, at one step of the trial's learning curve. A `Reporter`
makes them: `EpochReporter` one from each row, and `StepReporter`, under `report_every`, one every
N train batches. The observers `Best` and `Pruning` read them, and need not know which it was.
"""

# A reporter's hooks do nothing unless it overrides them.
# ruff: noqa: B027

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from trialwatch._core.errors import Notice
from trialwatch._core.ranking import as_loss
from trialwatch._run.metrics.meters import Meter, Meters, Sums
from trialwatch._run.metrics.rows import POSITION_KEYS, Row, bare_key, constant_in, is_nan
from trialwatch._run.outcome import Decision
from trialwatch._run.state import RunState

# Rows


def row_of_closing_epoch(state: RunState) -> Row:
    """Make the row of `state.closing_epoch`, from what every rank has metered in that epoch."""
    closing = state.closing_epoch
    meters = closing.combined()
    means = meters.means()  # waits for the device, so its time counts towards the epoch
    closing.stop_clock()
    if state.ranks.size > 1:
        meters = _merge_with_other_ranks(state, meters)
        means = meters.means()

    closing.partial_keys = _find_partial_keys(state, meters)
    for key in closing.partial_keys:
        del means[key]
        del meters.by_key[key]

    row = Row(epoch=state.epoch, step=state.step)
    _add_means(state, row, means, meters.higher_is_better)
    for key, extreme in meters.extremes().items():
        row.setdefault(key, extreme)
    return row


def add_what_a_hook_metered(state: RunState, row: Row) -> None:
    """Put what an observer has just logged in the closing epoch's row, and not in the next."""
    if state.open_epoch.meters.by_key or state.open_epoch.evaluations:
        meters = state.take_open_epoch().combined()
        _add_means(state, row, meters.means(), meters.higher_is_better)


def add_observer_values(state: RunState, row: Row, values: Mapping[str, Any]) -> None:
    """Put what an observer's `value()` gave in the row. Unlike logged values, these may be text."""
    for name, value in values.items():
        if name in POSITION_KEYS:
            continue
        if isinstance(value, str):
            row[name] = value
        else:
            meters = Meters()
            meters.add(None, {name: value}, 1)
            _add_means(state, row, meters.means(), meters.higher_is_better)


def _add_means(
    state: RunState, row: Row, means: dict[str, float], higher_is_better: dict[str, bool]
) -> None:
    for key, mean in means.items():
        if key not in POSITION_KEYS:
            row[key] = mean
            state.closing_epoch.logged.append(key)
    state.learn_directions(higher_is_better)


class _EpochOfRank(NamedTuple):
    """What each rank tells the others when an epoch closes."""

    meters: Meters
    samples: float
    requested: Decision


def _merge_with_other_ranks(state: RunState, meters: Meters) -> Meters:
    """Return all the ranks' meters as one. Their samples and requests are taken over too."""
    own = _EpochOfRank(meters, float(state.closing_epoch.samples), state.requested)
    epochs = state.ranks.gather(own, "epoch")
    merged = Meters()
    for epoch in epochs:
        merged.merge(epoch.meters)
        state.request(epoch.requested)
    state.closing_epoch.samples = sum(epoch.samples for epoch in epochs)
    return merged


def _find_partial_keys(state: RunState, meters: Meters) -> list[str]:
    """The keys with a direction of which the closing epoch has only some batches.

    Their means could be a false best. An error that the function catches leaves the loop just as
    `break` does, so the only sign is that a key has fewer values and less weight than in each
    epoch before. This also keeps `state.least_metered` up to date for that.
    """
    partial_keys = []
    for key in dict.fromkeys(map(bare_key, state.maximize)):
        meter = meters.by_key.get(key)
        if meter is None or not meter.weight:
            continue
        least_weight, least_count = state.least_metered.get(key, (0, 0))
        has_less_than_ever = meter.weight < least_weight and meter.count < least_count
        if state.closing_epoch.was_left_early and has_less_than_ever:
            partial_keys.append(key)
            message = (
                f"A loop was left part of the way through an epoch, so its '{key}' is left out."
            )
            warnings.warn(message, Notice, stacklevel=2)
        elif not least_count or meter.count < least_count:
            state.least_metered[key] = (meter.weight, meter.count)
    return partial_keys


# Reports


@dataclass(slots=True)
class Report:
    """One point of a trial's learning curve."""

    step: int  # as Optuna is told it: an epoch, or under `report_every` a count of train batches
    values: list[Any]  # for each of the study's metrics; None for one that is missing
    epoch: int  # the epoch whose weights scored these values
    is_of_current_weights: bool = True  # False if the model may have trained on since
    is_last: bool = False  # so that pruning would save no training


class Reporter(ABC):
    """Decides when a run reports the study's metrics, and makes those reports.

    Each method says who calls it, and when. One that makes a report returns None if it has none.
    """

    def __init__(self, state: RunState) -> None:
        self._state = state
        self.last_reported_step: int | None = None  # `Pruning` sets it when it tells Optuna

    @abstractmethod
    def report_of_row(self, row: Row) -> Report | None:
        """The closing epoch's report. `Best` and `Pruning` each ask for it, at their own turn."""

    @abstractmethod
    def planned_last_step(self, end: int) -> int:
        """The step of the last report, in a run of `end` epochs. `Pruning` asks as one closes."""

    def is_due(self, step: int) -> bool:
        """Whether the loop is to ask for `report_of_step`, after this train batch."""
        return False

    def report_of_step(self) -> Report | None:
        """The report that is due within an epoch. The loop asks for it on every rank."""
        return None

    def report_of_remainder(self) -> Report | None:
        """The report of values that are still unreported when the function returns."""
        return None

    def discard_unreported(self) -> None:
        """The loop calls this when a span begins, and when the metric is only partly metered."""

    def on_evaluation(self, meters: Meters) -> None:
        """The loop calls this when an evaluation has been metered."""

    def before_observers(self) -> None:
        """The loop calls this as an epoch closes, before the observers get its row."""

    def after_observers(self) -> None:
        """The loop calls this when an epoch has closed."""

    def save_unreported(self) -> tuple[Any, Any]:
        """The values that wait for a report, for `Pruning` to put in a checkpoint."""
        return tuple(Meter().sums()), None

    def restore_unreported(self, saved: tuple[Any, Any]) -> None:
        """Take back what `save_unreported` gave."""

    def _unless_skipped(self, values: list[Any]) -> list[Any]:
        """These values, or None for each if one is NaN and the study skips such reports."""
        if self._state.goal.skips_nan and any(map(is_nan, values)):
            return [None] * len(values)
        return values


class EpochReporter(Reporter):
    """Reports the study's metrics as each row has them, with the epoch as the step."""

    def report_of_row(self, row: Row) -> Report | None:
        state = self._state
        if not state.goal.metrics:
            return None
        first, *others = state.goal.metrics
        values = [row.get(first)]
        values += [row.get(key, constant_in(state.history, key)) for key in others]
        return Report(
            step=state.epoch,
            values=self._unless_skipped(values),
            epoch=state.epoch,
            is_last=state.closing_epoch.is_last,
        )

    def planned_last_step(self, end: int) -> int:
        return end - 1


class _Mark(NamedTuple):
    """Says which epoch's weights scored the values in a `StepReporter`'s window."""

    values: int  # how many the window had then; the mark is void once it has more
    epoch: int


class _WindowBeforeEvaluation(NamedTuple):
    """What a `StepReporter` goes back to, if a second evaluation in `epoch` replaces the first."""

    epoch: int
    window: Meter


class StepReporter(Reporter):
    """Reports, every N train batches, the mean of the metric's values since the last report.

    Those values wait in a window, which follows the metric's meter from one epoch to the next.

    An evaluation may so be reported many steps after it was made, when the weights are others. So
    at each evaluation and each epoch's end, the weights are offered as the best there and then, and
    the window is marked with that epoch.
    """

    def __init__(self, state: RunState, every: int) -> None:
        super().__init__(state)
        metric = state.goal.metrics[0]
        self._every = every
        self._is_a_training_metric = metric.startswith("train/")
        self._window = Meter()
        self._mark: _Mark | None = None
        self._before_evaluation: _WindowBeforeEvaluation | None = None
        self._remainder = Meter()  # the window as it was when the latest epoch closed
        state.followers |= dict.fromkeys([metric, bare_key(metric)], self._window)

    def report_of_row(self, row: Row) -> Report | None:
        return None

    def planned_last_step(self, end: int) -> int:
        state = self._state
        epochs_to_come = end - state.epoch - 1
        return state.step + state.closing_epoch.steps * epochs_to_come

    def is_due(self, step: int) -> bool:
        return step % self._every == 0

    def report_of_step(self) -> Report | None:
        self._move_values_to_rank_zero()
        if not self._window.read().weight or self._state.is_after_a_loop:
            return None
        return self._take_report(self._window, self._state.step, self._state.epoch)

    def report_of_remainder(self) -> Report | None:
        if not self._remainder.weight:
            return None
        step = self._state.step
        if self.last_reported_step is not None:
            if self._is_a_training_metric:
                return None  # a few leftover batches are no fair report, unless there is no other
            step = max(step, self.last_reported_step + 1)  # Optuna takes one report a step
        return self._take_report(self._remainder, step, self._state.epoch - 1, is_last=True)

    def discard_unreported(self) -> None:
        self._window.clear()
        self._mark = None
        self._before_evaluation = None

    def on_evaluation(self, meters: Meters) -> None:
        """Add the evaluation's metric to the window, in place of one from the same epoch."""
        state = self._state
        if self._state.is_after_a_loop:
            return
        for key in meters.by_key.keys() & state.followers.keys():
            before = self._before_evaluation
            if before is None or before.epoch != state.epoch:
                before = _WindowBeforeEvaluation(state.epoch, self._window.copy())
            self.discard_unreported()
            self._window.merge(before.window).merge(meters.by_key[key])
            self._before_evaluation = before
            if state.ranks.size > 1:
                # Rank 0 says only later whether these weights are the best.
                state.stateful.hold_until_agreed()
            self._mark_and_offer_the_weights()

    def before_observers(self) -> None:
        self._move_values_to_rank_zero()
        self._mark_and_offer_the_weights()

    def after_observers(self) -> None:
        self._remainder = self._window.copy()  # values after the loop must not join it

    def save_unreported(self) -> tuple[Any, Any]:
        # A checkpoint loads safely only with plain tuples.
        mark = None if self._mark is None else tuple(self._mark)
        return tuple(self._window.sums()), mark

    def restore_unreported(self, saved: tuple[Any, Any]) -> None:
        sums, mark = saved
        self.discard_unreported()
        self._window.absorb(Sums(*sums))
        self._mark = None if mark is None else _Mark(*mark)

    def _take_report(self, values: Meter, step: int, epoch: int, is_last: bool = False) -> Report:
        """Make a report of `values`, and empty the window. Unmarked values are `epoch`'s."""
        marked_epoch = self._marked_epoch(values)
        report = Report(
            step=step,
            values=self._unless_skipped([values.mean]),
            epoch=epoch if marked_epoch is None else marked_epoch,
            is_of_current_weights=marked_epoch is None,
            is_last=is_last,
        )
        self._remainder = Meter()
        self.discard_unreported()
        return report

    def _marked_epoch(self, values: Meter) -> int | None:
        """The epoch of the latest mark, or None if a value has come since."""
        if self._mark is not None and self._mark.values == values.count:
            return self._mark.epoch
        return None

    def _mark_and_offer_the_weights(self) -> None:
        """Note that the weights as they are now scored what has come in since the latest mark."""
        state = self._state
        window = self._window.read()
        if state.ranks.rank != 0 or not window.weight or self._is_a_training_metric:
            return
        if self._marked_epoch(window) is None and math.isfinite(window.mean):
            self._mark = _Mark(window.count, state.epoch)
            state.stateful.offer(as_loss(window.mean, state.goal.maximize[0]))

    def _move_values_to_rank_zero(self) -> None:
        """Merge every rank's window into that of rank 0, which alone reports."""
        ranks = self._state.ranks
        if ranks.size == 1:
            return
        windows = ranks.gather(self._window.copy(), "report")
        if ranks.rank != 0:
            self.discard_unreported()
            return
        marked_epoch = self._marked_epoch(self._window)
        for window in windows[1:]:
            self._window.merge(window)
        if marked_epoch is not None:
            self._mark = _Mark(self._window.count, marked_epoch)
