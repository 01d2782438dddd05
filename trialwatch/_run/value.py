"""A trial's value: what its function returned, or its metric's best."""

import math
import warnings
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any, NoReturn

from trialwatch._core import keys, optuna_private
from trialwatch._core.errors import Notice, SearchError
from trialwatch._core.text import counted, did_you_mean, format_value
from trialwatch._run.introspection import read_locals, user_frames
from trialwatch._run.metrics.rows import Row, constant_in
from trialwatch._run.outcome import GO_ON, Decision, breaches, prune
from trialwatch._run.state import RunState
from trialwatch._run.stateful.snapshot import checksum_of_tensor, is_plain_tensor


def trial_values(state: RunState, returned: Any, final: Row) -> list[float] | None:
    for key in state.maximize if state.ranks.rank == 0 and state.history else ():
        if key not in state.goal.metrics and not any(key in row for row in state.history):
            hint = did_you_mean(key, state.history[-1])
            warnings.warn(
                f"No epoch logged '{key}', so it has no best. {hint}", Notice, stacklevel=2
            )
    if state.record.trial is None:
        return None
    values = _from_metrics(state, final) if returned is None else _from_return(state, returned)
    if not all(map(math.isfinite, values)):
        state.decision = prune("diverged", f"the trial's value is {', '.join(map(str, values))}")
    state.decision.enforce()
    return values


def _from_return(state: RunState, returned: Any) -> list[float]:
    wanted = len(state.goal.maximize)
    several = isinstance(returned, (list, tuple)) or getattr(returned, "ndim", 0) > 0
    items = list(returned) if several else [returned]
    try:
        if len(items) == wanted and not any(isinstance(item, (str, bytes)) for item in items):
            return [float(item.item() if hasattr(item, "item") else item) for item in items]
    except (TypeError, ValueError, RuntimeError):
        pass
    raise TypeError(
        f"The function must return {counted(wanted, 'number')}, or None for the best value of the "
        f"study's metric. It returned a {type(returned).__name__}"
        + (f" of {len(items)}." if several else ".")
    )


def _from_metrics(state: RunState, final: Row) -> list[float]:
    metrics, history, bests = state.goal.metrics, state.history, Row(state.best)
    if not metrics or state.goal.is_optuna_style:
        raise SearchError(
            "The function returned None, so the trial has no value. Return one"
            + (
                "."
                if state.goal.is_optuna_style
                else ", or name a logged key as the study's `metric`."
            )
        )
    first, *others = [key for key in metrics if key not in final] or [""]
    if not first:
        return [final[key] for key in metrics]
    if first not in bests and state.goal.report_every and any(first in row for row in history):
        raise SearchError(
            f"report_every needs a metric from run.batch, log or evaluate: not '{first}'."
        )
    last = history[-1].values() if history else ()
    if first not in bests and any(v != v for v in (*last, *(row.get(first) for row in history))):
        return [math.nan] * len(metrics)  # all were NaN, or it left on one before any evaluation
    if first not in bests:
        _never_logged(state, first, final)
    loops = {
        sum(start <= row["epoch"] for start in state.span_starts) for row in history if first in row
    }
    if len(loops) > 1:
        raise SearchError(
            f"{len(loops)} loops logged '{first}', and the best epoch of the luckiest is not a "
            "score. Return the trial's value, such as the mean over the folds."
        )
    if state.folds.are_the_rows:
        refuse_the_luckiest_fold(first)
    values = {first: bests[first]}
    for key in others:
        best = state.scored_row() or Row()
        if not any(key in row for row in history):
            _never_logged(state, key, final)
        if (value := best.get(key, constant_in(history, key))) is None:
            raise SearchError(f"'{first}' was best in an epoch without '{key}'. Log them together.")
        values[key] = value
    return [values[key] if key in values else final[key] for key in metrics]


def refuse_the_luckiest_fold(metric: str) -> NoReturn:
    raise SearchError(
        "By its names, the loop goes over folds, and the luckiest fold is not a score. Return the "
        f"trial's value, such as: statistics.mean(row['{metric}'] for row in run.history)"
    )


def _never_logged(state: RunState, metric: str, final: Row) -> NoReturn:
    keys = [
        key
        for key in {key: None for row in (*state.history, final) for key in row}
        if not key.endswith(("/min", "/max")) and key not in ("epoch", "step")
    ]
    hint = did_you_mean(metric, keys)
    raise SearchError(
        f"The trial never logged the study's metric '{metric}', and returned None. It logged: "
        f"{', '.join(keys) or 'nothing'}. {hint if hint.startswith('Did') else ''}".rstrip()
    )


# Holds a run to the study's `constraints`, and stores by how much each is broken.

UNKNOWABLE = 1e30  # the excess of a NaN. Optuna refuses NaN, and browsers refuse infinity.


def check_constraints_on_constants(state: RunState, logged: Row) -> Decision:
    """What these break stays broken, as with all that is logged before the first epoch."""
    if (trial := state.record.trial) is None:
        return GO_ON
    found = {}
    if state.goal.constraints:
        state.record.set_system_attr(keys.CONSTRAINED, True)
        found = {key: logged[key] for key in state.goal.constraints if key in logged}
    if any(_excess(value, state.goal.constraints[key]) > 0 for key, value in found.items()):
        _store(state, found)
    broken = breaches(optuna_private.frozen(trial).constraints, state.breaches)
    return prune("infeasible", "; ".join(broken)) if broken else GO_ON


def check_constraints_at_the_end(state: RunState, final: Row, complete: bool) -> None:
    """A complete trial must have every key. A pruned one is judged by those that it has."""
    if not state.goal.constraints or state.record.trial is None:
        return
    best, found = state.scored_row(), {}
    for key in state.goal.constraints:
        logged = [row[key] for row in state.history if key in row]
        value = best.get(key) if best else next(reversed(logged), None)
        value = constant_in(state.history, key) if value is None else value
        if not logged:
            value = final.get(key, final.get(f"final/{key}"))
        if isinstance(value, (int, float)):
            found[key] = value
        elif complete and logged:
            raise SearchError(
                f"The best epoch has no number for the constraint on '{key}'. "
                "Log one in every epoch that logs the metric."
            )
        elif complete:
            hint = did_you_mean(key, [*(state.history[-1] if state.history else ()), *final])
            raise SearchError(f"The trial never logged '{key}', which has a constraint. {hint}")
    _store(state, found)


def _store(state: RunState, values: Mapping[str, float]) -> None:
    assert state.record.trial is not None
    own = optuna_private.frozen(state.record.trial).constraints  # the function may use the name
    for key, value in values.items():
        bounds = state.goal.constraints[key]
        excess = _excess(value, bounds)
        if excess > 0:
            side = "max" if value > bounds.get("max", math.inf) or "min" not in bounds else "min"
            shown = (
                format_value
                if format_value(float(value)) != format_value(float(bounds[side]))
                else repr
            )
            said = f"{key} is {shown(float(value))}, and its {side} is {shown(float(bounds[side]))}"
            state.breaches[key] = said
        state.record.set_system_attr(f"{keys.CONSTRAINTS}:{key}", max(excess, own.get(key, excess)))


def _excess(value: float, bounds: Mapping[str, float]) -> float:
    sides = [value - bound if word == "max" else bound - value for word, bound in bounds.items()]
    return UNKNOWABLE if math.isnan(value) else max(-UNKNOWABLE, min(UNKNOWABLE, max(sides)))


# Stops a run whose value would be another number than was meant, and says what to write.

_COMPARED = 8  # parameters of a model, spread over its layers


class TrainedBefore:
    """Notices a model that is built outside the function, so that each trial trains it further."""

    def __init__(self) -> None:
        self._at_the_start: list[tuple[Any, int]] = []

    def check(self, state: RunState) -> None:
        """Call this as a trial's first loop begins."""
        for name, model in state.stateful.models.items():
            trained = [
                p for _, p in model.named_parameters() if is_plain_tensor(p) and p.requires_grad
            ]
            for parameter in trained[:: len(trained) // _COMPARED + 1]:
                checksum = checksum_of_tensor(parameter)
                if _as_trials_left_them().get(parameter) == checksum:
                    raise SearchError(
                        f"'{name}' has the weights that an earlier trial trained, so the last "
                        "trial would win. Build the model and its optimizer inside the function."
                    )
                self._at_the_start.append((parameter, checksum))

    def note_the_end(self) -> None:
        while self._at_the_start:
            parameter, before = self._at_the_start.pop()
            with suppress(RuntimeError):  # the trial may have spoilt its device
                if is_plain_tensor(parameter) and (now := checksum_of_tensor(parameter)) != before:
                    _as_trials_left_them()[parameter] = now


@cache
def _as_trials_left_them() -> Any:
    """The checksum of each parameter that a trial has trained, for as long as it lives."""
    from torch.utils.weak import WeakIdKeyDictionary

    return WeakIdKeyDictionary()


def check_row(state: RunState, row: Row) -> None:
    """Refuse to take the luckiest fold for a score, or one rank's shard for a model."""
    is_first_epoch = state.span is not None and state.epoch == state.span.first
    if is_first_epoch and state.ranks.size > 1 and state.directory is not None:
        state.stateful.refuse_shards_made_by_hand()
    if state.goal.metrics and state.goal.metrics[0] in row and not state.folds.are_the_rows:
        state.folds.look(has_one_model=bool(state.stateful.models))
        if state.folds.are_the_rows:
            state.record.set_system_attr(keys.FOLDS, True)
            if not state.goal.function.returns_a_value:
                refuse_the_luckiest_fold(state.goal.metrics[0])


def note_the_users_epoch(state: RunState) -> None:
    """In a loop of the user's own, its variable `epoch` shows whether batches are of one epoch."""
    for frame in user_frames(state.goal.function.package):
        if type(epoch := read_locals(frame).get("epoch")) is int:
            state.open.users_epochs.add(epoch)


def refuse_an_unseen_loop(state: RunState) -> None:
    """With no epoch closed, the value would be the mean of a whole curve, or its last point."""
    if state.epoch or state.span_starts or state.goal.report_every:
        return
    epoch = state.open
    for key in state.goal.metrics:
        meter = epoch.combined().by_key.get(key.removesuffix("/mean"))
        if meter is None:
            continue
        times = meter.read().count
        if key.startswith("train/") and times <= epoch.steps:
            is_repeated = times > 1 and state.goal.function.has_an_epoch_variable
        elif times <= epoch.batches:
            is_repeated = len(epoch.users_epochs) > 1
        else:
            is_repeated = times > 1 and not epoch.evaluations
        if is_repeated or epoch.rounds > 1:
            raise SearchError(
                f"'{key}' was logged many times, but no epoch was closed, so its best is not "
                "known. Loop over run.epochs(n), or call run.end_epoch() after each epoch. If the "
                "mean is what you want, return it."
            )
