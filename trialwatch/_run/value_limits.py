"""Holds a run to the study's `constraints`, and stores by how much each is broken."""

import math
from collections.abc import Mapping

from trialwatch._core import keys, optuna_private
from trialwatch._core.errors import SearchError
from trialwatch._core.text import did_you_mean, short
from trialwatch._run.metrics.rows import Row, constant_in
from trialwatch._run.outcome import breaches
from trialwatch._run.outcome_verdict import GO_ON, Verdict, prune
from trialwatch._run.state import RunState

UNKNOWABLE = 1e30  # the excess of a NaN. Optuna refuses NaN, and browsers refuse infinity.


def of_constants(state: RunState, logged: Row) -> Verdict:
    """What these break stays broken, as with all that is logged before the first epoch."""
    if (trial := state.record.trial) is None:
        return GO_ON
    found = {}
    if state.goal.limits:
        state.record.set_hidden(keys.CONSTRAINED, True)
        found = {key: logged[key] for key in state.goal.limits if key in logged}
    if any(_excess(value, state.goal.limits[key]) > 0 for key, value in found.items()):
        _store(state, found)
    broken = breaches(optuna_private.frozen(trial).constraints, state.breaches)
    return prune("infeasible", "; ".join(broken)) if broken else GO_ON


def at_the_end(state: RunState, final: Row, complete: bool) -> None:
    """A complete trial must have every key. A pruned one is judged by those that it has."""
    if not state.goal.limits or state.record.trial is None:
        return
    best, found = state.best_row(), {}
    for key in state.goal.limits:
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
        bounds = state.goal.limits[key]
        excess = _excess(value, bounds)
        if excess > 0:
            side = "max" if value > bounds.get("max", math.inf) or "min" not in bounds else "min"
            shown = short if short(float(value)) != short(float(bounds[side])) else repr
            said = f"{key} is {shown(float(value))}, and its {side} is {shown(float(bounds[side]))}"
            state.breaches[key] = said
        state.record.set_hidden(f"{keys.CONSTRAINTS}:{key}", max(excess, own.get(key, excess)))


def _excess(value: float, bounds: Mapping[str, float]) -> float:
    sides = [value - bound if word == "max" else bound - value for word, bound in bounds.items()]
    return UNKNOWABLE if math.isnan(value) else max(-UNKNOWABLE, min(UNKNOWABLE, max(sides)))
