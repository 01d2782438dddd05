"""Says which epochs give a trial its value, by the study's `value`. Only this module does.

    value: best         the epoch in which the metric was best
    value: last         the last epoch that had a finite metric
    value: {last: 5}    the last five such epochs, or as many as there are, by their mean

Under `report_every` it is reports that count, and each belongs to the epoch whose weights scored
it. The weights that are kept are those of one epoch, so under a mean they are the last one's.

The observer `Best` keeps what is read here.
"""

from collections.abc import Sequence

from trialwatch._core.curves import mean_of
from trialwatch._run.metrics.rows import Row
from trialwatch._run.state import RunState, Score


def scored_epochs(state: RunState) -> list[int]:
    """The epochs that give the trial its value, in order. None do until a metric was finite.

    The first of the study's metrics that the epochs log decides.
    """
    if state.goal.value_window:
        return sorted({score.epoch for score in state.last_scores})
    best_epochs = Row(state.best_epochs)
    for metric in state.goal.metrics:
        if metric in best_epochs:
            return [int(best_epochs[metric])]
    return []


def scored_value(state: RunState, metric: str) -> float | None:
    """The value that the deciding `metric` gives the trial, or None if it has had no finite one.

    Under `report_every` that comes from its reports, which the scored epochs' rows need not have.
    """
    if state.last_scores:
        return mean_of([score.value for score in state.last_scores])
    best: float | None = Row(state.best).get(metric)
    return best


def scored_figures(state: RunState) -> Row | None:
    """Each key's mean over the scored epochs, or None if no such epoch has closed."""
    rows = [state.history[epoch] for epoch in scored_epochs(state) if epoch < len(state.history)]
    return mean_row(rows) if rows else None


def mean_row(rows: Sequence[Row]) -> Row:
    """Each key's mean over those of the rows that have it. Of a text, the latest is taken."""
    merged = Row()
    for row in rows:
        merged.update(row)
    if len(rows) == 1:
        return merged
    for key, latest in merged.items():
        if isinstance(latest, (int, float)):
            numbers = [row[key] for row in rows if isinstance(row.get(key), (int, float))]
            merged[key] = mean_of(numbers)
    return merged


def kept_score(state: RunState) -> Score | None:
    """The score whose weights are kept for `best.pt` and `load_best`, if there is one yet."""
    if state.lead is None or state.lead not in state.best_epochs:
        return None
    if state.last_scores:
        return state.last_scores[-1]
    return Score(state.best[state.lead], state.best_epochs[state.lead])


def kept_epoch(state: RunState) -> int | None:
    """The epoch of `kept_score`."""
    score = kept_score(state)
    return None if score is None else score.epoch
