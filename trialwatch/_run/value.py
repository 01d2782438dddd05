"""A trial's value: what its function returned, or its metric's best."""

import math
import warnings
from typing import Any, NoReturn

from trialwatch._core.errors import Notice, SearchError
from trialwatch._core.text import count, did_you_mean
from trialwatch._run.metrics.rows import Row, constant_in
from trialwatch._run.outcome_verdict import prune
from trialwatch._run.state import RunState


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
        state.verdict = prune("diverged", f"the trial's value is {', '.join(map(str, values))}")
    state.verdict.obey()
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
        f"The function must return {count(wanted, 'number')}, or None for the best value of the "
        f"study's metric. It returned a {type(returned).__name__}"
        + (f" of {len(items)}." if several else ".")
    )


def _from_metrics(state: RunState, final: Row) -> list[float]:
    metrics, history, bests = state.goal.metrics, state.history, Row(state.best)
    if not metrics or state.goal.plain:
        raise SearchError(
            "The function returned None, so the trial has no value. Return one"
            + ("." if state.goal.plain else ", or name a logged key as the study's `metric`.")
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
        best = state.best_row() or Row()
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
