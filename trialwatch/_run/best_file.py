"""Writes `best.pt`, which holds the weights that scored the trial's value.

When a trial ends, `source_of_metric` or `source_of_returned` works out which weights those are, and
`save_best` writes them. Usually they are the best epoch's. But a function may return another key's
best, its last epoch's score or that of a test after its loop, and it does not say which. If the
weights that scored were not kept, there is a warning and no file.
"""

import enum
import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trialwatch._core.errors import Notice
from trialwatch._core.files import BEST
from trialwatch._core.ownership import path_to_read
from trialwatch._run.metrics.rows import EXTREME_SUFFIXES, Row
from trialwatch._run.state import RunState
from trialwatch._run.stateful.best_weights import EVALUATED, MISSED, is_same_figure
from trialwatch._run.stateful.snapshot import States, copy_state, savable_part, save_file

# The keys of a row that are no score of the model, and could equal a value only by chance.
_PREFIXES_OF_NO_SCORE = ("epoch", "step", "lr", "time/", "samples_per_second", "train")


class WeightsSource(enum.Enum):
    """Where the weights that scored a value are, unless they have a copy of their own."""

    BEST_EPOCH = enum.auto()  # in `Stateful.best`
    LIVE = enum.auto()  # in the named objects, as the function left them
    NOT_KEPT = enum.auto()


def source_of_metric(state: RunState, final: Row) -> WeightsSource | States:
    """Which weights scored the value of a function that has returned None.

    `final` has what was metered after the loop, under keys such as `final/test/loss`.
    """
    metrics = state.goal.metrics
    if not metrics or metrics[0] not in final:
        return WeightsSource.BEST_EPOCH
    evaluated = _weights_evaluated_after_the_loop(state, final[metrics[0]])
    return evaluated or WeightsSource.LIVE


def source_of_returned(state: RunState, value: float, final: Row) -> WeightsSource | States:
    """Which weights scored the value that a function has returned.

    The surest sign decides. First comes a best that equals the value, then any score that does, and
    last what the function's code makes the value of.
    """
    source = _source_of_an_equal_best(state, value)
    if not source:
        source = _source_of_an_equal_score(state, value, final)
    if not source:
        source = _source_suggested_by_the_code(state)
    return source


def _source_of_an_equal_best(state: RunState, value: float) -> WeightsSource | States | None:
    """Look for the value among the metric's best, and the other bests that were kept."""
    lead = state.lead_key() or ""
    if lead in state.best and is_same_figure(value, state.best[lead]):
        return WeightsSource.BEST_EPOCH
    for candidate in state.other_bests.candidates.values():
        if is_same_figure(value, candidate.value):
            is_the_best_epoch = candidate.epoch == state.best_epochs.get(lead)
            return WeightsSource.BEST_EPOCH if is_the_best_epoch else candidate.weights
    return None


def _source_of_an_equal_score(
    state: RunState, value: float, final: Row
) -> WeightsSource | States | None:
    """Look for the value among the scores after the loop, and then among those of the epochs."""
    evaluated = _weights_evaluated_after_the_loop(state, value)
    if evaluated:
        return evaluated
    if _has_score(final, value):
        return WeightsSource.LIVE

    epochs = [epoch for epoch, row in enumerate(state.history) if _has_score(row, value)]
    if not epochs:
        return None
    best_epoch = state.best_epochs.get(state.lead_key() or "")
    if best_epoch in epochs:
        return WeightsSource.BEST_EPOCH
    last_epoch = len(state.history) - 1
    if last_epoch in epochs:
        return WeightsSource.NOT_KEPT if state.stateful.has_loaded_best else WeightsSource.LIVE

    # A test after the loop may equal an earlier epoch's accuracy by chance, but not its loss.
    equals_a_loss = any(_has_score(_losses_in(row), value) for row in state.history)
    if equals_a_loss or state.other_bests.reads_the_curve:
        return WeightsSource.NOT_KEPT
    return None


def _source_suggested_by_the_code(state: RunState) -> WeightsSource | States:
    """Judge a value that equals no score, such as a best plus a penalty, by what it is made of."""
    running_bests = [each for each in state.other_bests.candidates.values() if each.is_a_variable]
    if running_bests:
        latest = max(running_bests, key=lambda candidate: candidate.epoch)
        return latest.weights
    has_several_loops = len(state.span_starts) > 1
    is_from_earlier_epochs = state.other_bests.reads_the_curve or has_several_loops
    if is_from_earlier_epochs and state.stateful.best is not None:
        return WeightsSource.BEST_EPOCH
    return WeightsSource.LIVE


def _weights_evaluated_after_the_loop(state: RunState, value: float) -> States | None:
    """The weights of the latest evaluation after the loop that gave this score."""
    for means, weights in reversed(state.evaluated_after_the_loop.values()):
        if _has_score(means, value):
            found: States = weights
            return found
    return None


def _has_score(row: Mapping[str, Any], value: float) -> bool:
    """Whether any score in a row is the same figure as `value`."""
    for key, score in row.items():
        if type(score) is not float:
            continue
        is_no_score = key.startswith(_PREFIXES_OF_NO_SCORE) or key.endswith(EXTREME_SUFFIXES)
        if not is_no_score and is_same_figure(value, score):
            return True
    return False


def _losses_in(row: Row) -> dict[str, Any]:
    return {key: value for key, value in row.items() if "loss" in key}


def save_best(state: RunState, source: WeightsSource | States | None = None) -> None:
    """Write `best.pt` from `source`, or warn that those weights were not kept.

    With a `source`, every rank must call this, as sharded states may have to be gathered. Without
    one, it writes the best epoch's states and needs no other rank: a trial that is pruned or fails
    does not get here on all of them. Only rank 0 writes.
    """
    stateful = state.stateful
    if state.directory is None or not stateful.objects:
        return
    if source is None:
        source = WeightsSource.BEST_EPOCH
    elif stateful.is_sharded:
        source = state.ranks.broadcast(source)  # either all ranks gather, or none
    states = _states_from(state, source)
    if state.ranks.rank > 0:
        return

    has_no_best_epoch = source is WeightsSource.BEST_EPOCH and stateful.best is None
    if states is not None and MISSED not in states:
        _write(state, _with_the_evaluated_model(state, states), state.directory / BEST)
    elif not has_no_best_epoch:
        message = f"No {BEST} is saved: the weights that scored the trial's value were not kept."
        warnings.warn(message, Notice, stacklevel=2)


def _states_from(state: RunState, source: WeightsSource | States) -> States | None:
    """The states that a source stands for, or None if this rank does not have them."""
    stateful = state.stateful
    if isinstance(source, dict):
        return source
    if source is WeightsSource.BEST_EPOCH:
        return _states_of_the_best_epoch(state)
    if source is WeightsSource.LIVE and (state.ranks.rank == 0 or stateful.is_sharded):
        named: States = copy_state(stateful.states())
        return named | stateful.scored.unnamed.copy()
    return None


def _states_of_the_best_epoch(state: RunState) -> States | None:
    """The kept states, unless they are a lesser epoch's, as when a later loop named no model."""
    kept = state.stateful.best
    if kept is None:
        return None
    best_value = state.best.get(state.lead_key() or "")
    # The score is the value or its negative, by the metric's direction.
    if best_value is None or math.isclose(abs(kept.score), abs(best_value), rel_tol=1e-9):
        return kept.states
    return None


def _with_the_evaluated_model(state: RunState, states: States) -> States:
    """Put an evaluated copy of the one named model, such as its average, under that name."""
    if EVALUATED not in states or len(state.stateful.models) != 1:
        return states
    (model_name,) = state.stateful.models
    if states[EVALUATED].keys() != states[model_name].keys():
        return states
    replaced = dict(states)
    replaced[model_name] = replaced.pop(EVALUATED)
    return replaced


def _write(state: RunState, states: States, path: Path) -> None:
    """Write the file, and warn if an entry was left out or the user had taken its name."""
    left_out: list[str] = []
    save_file(savable_part(states, left_out), path, state.record.guard)
    if left_out:
        message = f"{BEST} has None in place of {left_out[0]}, which could not be loaded safely."
        warnings.warn(message, Notice, stacklevel=2)
    written = path_to_read(path)
    if written != path:
        message = f"The training has a {BEST} of its own, so trialwatch's is {written.name}."
        warnings.warn(message, Notice, stacklevel=2)
