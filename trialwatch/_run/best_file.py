"""Writes `best.pt`: the weights that scored the trial's value."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

from trialwatch._errors import Notice
from trialwatch._files import BEST
from trialwatch._metrics.rows import Row
from trialwatch._ownership import path_to_read
from trialwatch._run.state import RunState
from trialwatch._run.stateful import torch_file
from trialwatch._run.stateful.other_bests import stands_for
from trialwatch._run.stateful.snapshot import copied

# Which weights scored the value, unless they are those of a name in `OtherBests`.
BEST_EPOCH, AS_THEY_ARE, NOT_KEPT = "<the metric's best epoch>", "<as they are>", "<not kept>"
_NOT_SCORES = ("epoch", "step", "lr", "time/", "samples_per_second")


def save_best(state: RunState, source: str = BEST_EPOCH) -> None:
    """Every rank must call this, as sharded states may have to be gathered."""
    stateful = state.stateful
    if state.directory is None or not stateful.objects:
        return
    source = state.ranks.share(source) if stateful.is_sharded else source
    if source == AS_THEY_ARE and (stateful.is_sharded or not state.ranks.rank):
        _write(state, copied(stateful.states()))
    elif source in state.other_bests.candidates:
        _write(state, state.other_bests.candidates[source].weights)
    elif source == BEST_EPOCH and stateful.best is not None and _is_the_best_epochs(state):
        _write(state, stateful.best[1])
    elif stateful.best is not None and not state.ranks.rank:
        said = f"No {BEST} is saved: the weights that scored the trial's value were not kept."
        warnings.warn(said, Notice, stacklevel=2)


def source_of_value(state: RunState, returned: float | None, final: Row) -> str:
    """Which weights scored the trial's value. `returned` is that, if the function returned it."""
    if returned is None:
        is_final = any(metric in final for metric in state.goal.metrics[:1])
        return AS_THEY_ARE if is_final else BEST_EPOCH
    lead, others = state.lead_key() or "", state.other_bests
    best_epoch = state.best_epochs.get(lead, len(state.history))
    best_row = state.history[best_epoch] if best_epoch < len(state.history) else Row()
    if lead in state.best and stands_for(returned, state.best[lead]):
        return BEST_EPOCH
    if _has(best_row, returned):
        return BEST_EPOCH
    for name, candidate in others.candidates.items():
        if stands_for(returned, candidate.value):
            return name
    if _has(final, returned):
        return AS_THEY_ARE
    if state.history and _has(state.history[-1], returned):
        return NOT_KEPT if state.stateful.has_loaded_best else AS_THEY_ARE
    variables = {name: c.epoch for name, c in others.candidates.items() if c.is_a_variable}
    if variables:  # a running best, with something added
        return max(variables, key=variables.__getitem__)
    if any(_has(row, returned) for row in state.history):
        return NOT_KEPT
    is_of_the_curve = others.reads_the_curve or len(state.span_starts) > 1
    return BEST_EPOCH if is_of_the_curve and state.stateful.best else AS_THEY_ARE


def _has(row: Mapping[str, Any], returned: float) -> bool:
    scores = (v for k, v in row.items() if not k.startswith(_NOT_SCORES) and type(v) is float)
    return any(stands_for(returned, score) for score in scores)


def _is_the_best_epochs(state: RunState) -> bool:
    """The kept states may be a lesser epoch's, as when a later loop has named no model."""
    assert state.stateful.best is not None
    best = state.best.get(state.lead_key() or "")
    return best is None or math.isclose(abs(state.stateful.best[0]), abs(best), rel_tol=1e-9)


def _write(state: RunState, states: dict[str, Any]) -> None:
    if state.ranks.rank or state.directory is None:
        return
    left_out: list[str] = []
    path = state.directory / BEST
    torch_file.write(torch_file.savable_part(states, left_out), path, state.record.guard)
    if left_out:
        said = f"{BEST} has None in place of {left_out[0]}, which could not be loaded safely."
        warnings.warn(said, Notice, stacklevel=2)
    if (written := path_to_read(path)) != path:
        said = f"The training has a {BEST} of its own, so trialwatch's is {written.name}."
        warnings.warn(said, Notice, stacklevel=2)
