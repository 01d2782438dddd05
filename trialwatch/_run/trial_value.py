"""A trial's value: what its function returned, or its metric's best."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from trialwatch._errors import Notice, SearchError
from trialwatch._metrics.rows import Row
from trialwatch._text import count, did_you_mean

if TYPE_CHECKING:
    from trialwatch._run.run import Run


def trial_value(run: Run, returned: Any, final: Row) -> float | Sequence[float] | None:
    run._raise_if_pruned()
    for key in run._maximize if run.rank == 0 and run._history else ():
        if key not in run._goal.metrics and not any(key in row for row in run._history):
            hint = did_you_mean(key, run._history[-1])
            warnings.warn(
                f"No epoch logged '{key}', so it has no best. {hint}", Notice, stacklevel=2
            )
    if run.trial is None:
        return None
    values = _from_metrics(run, final) if returned is None else _from_return(run, returned)
    if not all(map(math.isfinite, values)):
        run._pruned = ("diverged", f"the trial's value is {', '.join(map(str, values))}")
        run._raise_if_pruned()
    return values[0] if len(values) == 1 else values


def last_report(run: Run) -> float | None:
    """What Optuna stores as a pruned trial's value."""
    reports = run._reports
    return None if not reports or math.isnan(reports[-1]) else reports[-1]


def _from_return(run: Run, returned: Any) -> list[float]:
    wanted = len(run._goal.maximize)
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


def _from_metrics(run: Run, final: Row) -> list[float]:
    metrics, history = run._goal.metrics, run._history
    if not metrics or run._goal.plain:
        raise SearchError(
            "The function returned None, so the trial has no value. Return one"
            + ("." if run._goal.plain else ", or name a logged key as the study's `metric`.")
        )
    first, *others = [key for key in metrics if key not in final] or [""]
    if not first:
        return [final[key] for key in metrics]
    if first not in run.best and run._goal.report_every and any(first in row for row in history):
        raise SearchError(
            f"report_every needs a metric from run.batch, log or evaluate: not '{first}'."
        )
    if first not in run.best and history and any(v != v for v in history[-1].values()):
        return [math.nan] * len(metrics)  # it left its loop on a NaN, before any evaluation
    if first not in run.best:
        _never_logged(run, first, final)
    loops = {
        sum(start <= row["epoch"] for start in run._loop_starts) for row in history if first in row
    }
    if len(loops) > 1:
        raise SearchError(
            f"{len(loops)} loops logged '{first}', and the best epoch of the luckiest is not a "
            "score. Return the trial's value, such as the mean over the folds."
        )
    values = {first: run.best[first]}
    for key in others:
        best = next(row for row in history if row.get(first) == values[first])
        logged = [row[key] for row in history if key in row]
        if not logged:
            _never_logged(run, key, final)
        if key not in best and len(logged) > 1:  # logged once, it is a constant such as a size
            raise SearchError(f"'{first}' was best in an epoch without '{key}'. Log them together.")
        values[key] = best.get(key, logged[0])
    return [values[key] if key in values else final[key] for key in metrics]


def _never_logged(run: Run, metric: str, final: Row) -> NoReturn:
    keys = [
        key
        for key in {key: None for row in (*run._history, final) for key in row}
        if not key.endswith(("/min", "/max")) and key not in ("epoch", "step")
    ]
    hint = did_you_mean(metric, keys)
    raise SearchError(
        f"The trial never logged the study's metric '{metric}', and returned None. It logged: "
        f"{', '.join(keys) or 'nothing'}. {hint if hint.startswith('Did') else ''}".rstrip()
    )
