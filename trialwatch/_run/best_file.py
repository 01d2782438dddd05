"""Writes `best.pt`: the weights that scored the trial's value."""

import enum
import math
import warnings
from collections.abc import Mapping
from typing import Any

from trialwatch._core.errors import Notice
from trialwatch._core.files import BEST
from trialwatch._core.ownership import path_to_read
from trialwatch._run.metrics.rows import Row
from trialwatch._run.state import RunState
from trialwatch._run.stateful.best_weights import EVALUATED, MISSED, stands_for
from trialwatch._run.stateful.snapshot import copied, savable_part, save_file

States = dict[str, Any]
_NO_SCORE_STARTS = ("epoch", "step", "lr", "time/", "samples_per_second", "train")
_NO_SCORE_ENDS = ("/min", "/max")


class Source(enum.Enum):
    """Which weights scored a value, unless they are in a copy of their own."""

    BEST_EPOCH = enum.auto()
    AS_THEY_ARE = enum.auto()
    NOT_KEPT = enum.auto()


def save_best(state: RunState, source: Source | States = Source.BEST_EPOCH) -> None:
    """Every rank must call this, as sharded states may have to be gathered."""
    stateful = state.stateful
    if state.directory is None or not stateful.objects:
        return
    source = state.ranks.share(source) if stateful.is_sharded else source
    states = source if isinstance(source, dict) else None
    if source is Source.AS_THEY_ARE and (stateful.is_sharded or not state.ranks.rank):
        states = copied(stateful.states()) | stateful.scored.unnamed_weights()
    elif source is Source.BEST_EPOCH and stateful.best and _is_the_best_epochs(state):
        states = stateful.best[1]
    if state.ranks.rank:
        return
    if states is not None and MISSED not in states:
        _write(state, _with_the_evaluated_model(state, states))
    elif stateful.best is not None or source is not Source.BEST_EPOCH:
        said = f"No {BEST} is saved: the weights that scored the trial's value were not kept."
        warnings.warn(said, Notice, stacklevel=2)


def source_of_metric(state: RunState, final: Row) -> Source | States:
    """Which weights scored the value of a function that has returned None."""
    if not state.goal.metrics or state.goal.metrics[0] not in final:
        return Source.BEST_EPOCH
    return _evaluated_after_the_loop(state, final[state.goal.metrics[0]]) or Source.AS_THEY_ARE


def source_of_returned(state: RunState, value: float, final: Row) -> Source | States:
    """Which weights scored a returned value.

    The surest sign decides. First comes a best that equals the value, then a score that does, and
    last what the value is made of.
    """
    return (
        _by_an_equal_best(state, value)
        or _by_an_equal_score(state, value, final)
        or _by_what_it_is_made_of(state)
    )


def _by_an_equal_best(state: RunState, value: float) -> Source | States | None:
    lead = state.lead_key() or ""
    if lead in state.best and stands_for(value, state.best[lead]):
        return Source.BEST_EPOCH
    for candidate in state.other_bests.candidates.values():
        if stands_for(value, candidate.value):
            is_the_same_epoch = candidate.epoch == state.best_epochs.get(lead)
            return Source.BEST_EPOCH if is_the_same_epoch else candidate.weights
    return None


def _by_an_equal_score(state: RunState, value: float, final: Row) -> Source | States | None:
    if weights := _evaluated_after_the_loop(state, value):
        return weights
    if _has(final, value):
        return Source.AS_THEY_ARE
    epochs = [epoch for epoch, row in enumerate(state.history) if _has(row, value)]
    if state.best_epochs.get(state.lead_key() or "") in epochs:
        return Source.BEST_EPOCH
    if len(state.history) - 1 in epochs:
        return Source.NOT_KEPT if state.stateful.has_loaded_best else Source.AS_THEY_ARE
    # A test after the loop may equal an earlier epoch's accuracy by chance, but not its loss.
    losses = ({key: row[key] for key in row if "loss" in key} for row in state.history)
    is_no_chance = state.other_bests.reads_the_curve or any(_has(row, value) for row in losses)
    return Source.NOT_KEPT if epochs and is_no_chance else None


def _by_what_it_is_made_of(state: RunState) -> Source | States:
    running_bests = [each for each in state.other_bests.candidates.values() if each.is_a_variable]
    if running_bests:
        return max(running_bests, key=lambda candidate: candidate.epoch).weights
    is_of_the_curve = state.other_bests.reads_the_curve or len(state.span_starts) > 1
    return Source.BEST_EPOCH if is_of_the_curve and state.stateful.best else Source.AS_THEY_ARE


def _evaluated_after_the_loop(state: RunState, value: float) -> States | None:
    latest_first = reversed(state.evaluated_after_the_loop.values())
    return next((weights for means, weights in latest_first if _has(means, value)), None)


def _has(row: Mapping[str, Any], value: float) -> bool:
    return any(
        stands_for(value, score)
        for key, score in row.items()
        if type(score) is float
        and not key.startswith(_NO_SCORE_STARTS)
        and not key.endswith(_NO_SCORE_ENDS)
    )


def _is_the_best_epochs(state: RunState) -> bool:
    """The kept states may be a lesser epoch's, as when a later loop has named no model."""
    assert state.stateful.best is not None
    best = state.best.get(state.lead_key() or "")
    return best is None or math.isclose(abs(state.stateful.best[0]), abs(best), rel_tol=1e-9)


def _with_the_evaluated_model(state: RunState, states: States) -> States:
    """A copy of the one named model, such as its moving average, stands in that model's place."""
    names = list(state.stateful.models)
    if (
        EVALUATED in states
        and len(names) == 1
        and states[EVALUATED].keys() == states[names[0]].keys()
    ):
        others = {name: inner for name, inner in states.items() if name != EVALUATED}
        return others | {names[0]: states[EVALUATED]}
    return states


def _write(state: RunState, states: States) -> None:
    assert state.directory is not None
    left_out: list[str] = []
    path = state.directory / BEST
    save_file(savable_part(states, left_out), path, state.record.guard)
    if left_out:
        said = f"{BEST} has None in place of {left_out[0]}, which could not be loaded safely."
        warnings.warn(said, Notice, stacklevel=2)
    if (written := path_to_read(path)) != path:
        said = f"The training has a {BEST} of its own, so trialwatch's is {written.name}."
        warnings.warn(said, Notice, stacklevel=2)
