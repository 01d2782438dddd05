"""The two tables of a study, with a row for each trial or for each epoch, as plain values.

`export` writes them as CSV, and `frames` makes pandas frames of them. So both have the same
columns, in the same order. A row is a dict that lacks the keys of its empty cells.
"""

from collections.abc import Iterable
from datetime import UTC
from itertools import chain
from typing import Any, NamedTuple

from trialwatch._core import keys
from trialwatch._core.masking import masked
from trialwatch._core.ranking import is_excluded, is_feasible
from trialwatch._core.repeats import std_of_repeats
from trialwatch._storage.records import StoredTrial
from trialwatch._study.results import Results
from trialwatch._study.stored_runs import repeat_of, runs_of

FIRST_COLUMNS = ("number", "uid", "state")

# The table of trials fills these columns itself. A user attribute of such a name gets a prefix.
RESERVED_COLUMNS = ("number", "state", "value", "started", "seconds")
RESERVED_PREFIXES = ("params/", "value/")

Row = dict[str, Any]


class Table(NamedTuple):
    columns: list[str]
    rows: list[Row]


def trials_table(results: Results) -> Table:
    """A row for each trial: its parameters, values, times and user attributes."""
    identities = identities_table(results, results.trials)
    marks = [column for column in (keys.BASELINE, "excluded") if column in identities.columns]
    values = value_columns(results)
    stds = ["std" + column.removeprefix("value") for column in values if results.repeats > 1]
    rows = [
        _trial_row(trial, identity | _std_cells(trial, stds), values, [*marks, *stds])
        for trial, identity in zip(results.trials, identities.rows, strict=True)
    ]
    params = [column for column in identities.columns if column.startswith("params/")]
    leading = [
        *FIRST_COLUMNS,
        *marks,
        *values,
        *stds,
        *params,
        "epochs",
        "reason",
        "started",
        "seconds",
    ]
    return Table(union([leading, sorted(union(rows))]), rows)


def runs_of_all_trials(results: Results) -> list[StoredTrial]:
    """The trials, or under `repeats` their repeats. Each has a history, for the table of epochs."""
    return [run for trial in results.trials for run in runs_of(trial)]


def identities_table(results: Results, trials: Iterable[StoredTrial]) -> Table:
    """For each trial or run, the cells that both tables have: which it is, its state and params.

    The columns `repeat`, `baseline`, `feasible` and `excluded` are there only if a row needs them.
    """
    has_baseline = any(map(keys.is_baseline, results.trials))
    rows = []
    for trial in trials:
        row: Row = {"number": trial.number, "uid": trial.uid, "state": trial.state.name}
        if repeat_of(trial) is not None:
            row["repeat"] = repeat_of(trial)
        if has_baseline:
            row[keys.BASELINE] = keys.is_baseline(trial)
        for name, value in trial.params.items():
            row[f"params/{name}"] = value
        if trial.constraints:
            row["feasible"] = is_feasible(trial)
        if results.excluded:
            row["excluded"] = is_excluded(trial)
        rows.append(row)
    return Table(union([FIRST_COLUMNS, *rows]), rows)


def value_columns(results: Results) -> list[str]:
    """The column of each objective in the table of trials."""
    if results.is_multi_objective:
        return [f"value/{metric}" for metric in results.metrics]
    return ["value"]


def epoch_columns(identities: Table, histories: Iterable[Iterable[str]]) -> dict[str, str]:
    """The column that each key of these histories gets in the table of epochs.

    That is the key itself, unless one of the `identities`' columns has its name.
    """
    logged = union(chain([["epoch"]], histories))
    return {key: f"row/{key}" if key in identities.columns else key for key in logged}


def union(groups: Iterable[Iterable[str]]) -> list[str]:
    """Every name in the groups, once, in the order in which they first appear."""
    return list(dict.fromkeys(chain.from_iterable(groups)))


def _std_cells(trial: StoredTrial, columns: list[str]) -> Row:
    """The standard deviation of the trial's repeats in each objective, if it has two or more."""
    stds = {column: std_of_repeats(trial, objective) for objective, column in enumerate(columns)}
    return {column: std for column, std in stds.items() if std is not None}


def _trial_row(trial: StoredTrial, identity: Row, values: list[str], own_columns: list[str]) -> Row:
    """One trial's cells. A user attribute that is named like one of `own_columns` gets a prefix."""
    row = dict(identity)
    row.update(zip(values, trial.values, strict=False))
    if trial.started:
        row["started"] = trial.started.replace(tzinfo=UTC)
    if trial.duration is not None:
        row["seconds"] = trial.duration.total_seconds()
    for key, value in trial.user_attrs.items():
        if key == keys.EXCLUDED or (key == keys.BASELINE and keys.is_baseline(trial)):
            continue  # it is our own mark, which the row has
        is_a_column = key in RESERVED_COLUMNS or key in own_columns
        is_reserved = is_a_column or key.startswith(RESERVED_PREFIXES)
        column = keys.USERS_PREFIX + key if is_reserved else key
        row.setdefault(column, masked(value, key))
    return row
