"""`trialwatch export`: a study as CSV, with a row for each trial or for each epoch.

Cells are written by the functions that write `history.csv`, so they are quoted alike, and no text
becomes a formula in a spreadsheet.
"""

import json
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from trialwatch._core import keys
from trialwatch._core.masking import masked
from trialwatch._core.ranking import is_excluded, is_feasible
from trialwatch._core.text import escaped
from trialwatch._run.metrics.history_file import as_csv, csv_line, join_cells
from trialwatch._storage.records import StoredTrial
from trialwatch._study.locate import locate
from trialwatch._study.results import HistoryCells, Results

FIRST_COLUMNS = ("number", "uid", "state")

# The table of trials fills these columns itself. A user attribute of such a name gets a prefix.
RESERVED_COLUMNS = ("number", "state", "value", "started", "seconds")
RESERVED_PREFIXES = ("params/", "value/")


def export(arguments: Namespace) -> int:
    results = Results(locate(arguments.study, arguments.overrides))
    chunks = epochs_csv(results) if arguments.epochs else [trials_csv(results)]
    for chunk in chunks:
        sys.stdout.write(escaped(chunk, keep="\n"))
    return 0


def trials_csv(results: Results) -> str:
    """A row for each trial: its parameters, values, times and user attributes."""
    if results.is_multi_objective:
        value_columns = [f"value/{metric}" for metric in results.metrics]
    else:
        value_columns = ["value"]
    rows = [_trial_row(trial, value_columns) for trial in results.trials]
    columns = _union(rows)
    param_columns = [column for column in columns if column.startswith("params/")]
    leading = [*FIRST_COLUMNS, *value_columns, *param_columns]
    leading += ["epochs", "reason", "started", "seconds"]
    return as_csv(rows, [*leading, *sorted(columns)])


def epochs_csv(results: Results) -> Iterator[str]:
    """A row for each epoch of each trial. It yields the header, then one trial's rows at a time.

    The cells of each history are passed on as text, because parsing them is the slow part.
    """
    trial_cells = [_identifying_cells(trial) for trial in results.trials]
    histories = [results.history_cells(trial) for trial in results.trials]
    trial_columns = _union([FIRST_COLUMNS, *trial_cells])
    history_columns = _union([["epoch"], *(history.columns for history in histories)])

    distinct_names = [f"row/{name}" if name in trial_columns else name for name in history_columns]
    yield csv_line([*trial_columns, *distinct_names])
    for cells, history in zip(trial_cells, histories, strict=True):
        line_start = csv_line(cells.get(column) for column in trial_columns).removesuffix("\n")
        rows = _rows_under(history_columns, history)
        yield "".join([f"{line_start},{join_cells(row)}\n" for row in rows])


def _trial_row(trial: StoredTrial, value_columns: list[str]) -> dict[str, Any]:
    row = _identifying_cells(trial)
    row.update(zip(value_columns, trial.values, strict=False))
    if trial.started:
        row["started"] = f"{trial.started.isoformat(timespec='seconds')}Z"
    if trial.duration is not None:
        row["seconds"] = trial.duration.total_seconds()
    for key, value in trial.user_attrs.items():
        is_reserved = key in RESERVED_COLUMNS or key.startswith(RESERVED_PREFIXES)
        column = keys.USERS_PREFIX + key if is_reserved else key
        row.setdefault(column, _as_cell(masked(value, key)))
    return row


def _identifying_cells(trial: StoredTrial) -> dict[str, Any]:
    """The cells that both tables have: which trial it is, its state and its parameters."""
    cells: dict[str, Any] = {"number": trial.number, "uid": trial.uid, "state": trial.state.name}
    for name, value in trial.params.items():
        cells[f"params/{name}"] = _as_cell(value)
    if trial.constraints:
        cells["feasible"] = _as_cell(is_feasible(trial))
    if is_excluded(trial):
        cells["excluded"] = "true"
    return cells


def _rows_under(columns: list[str], history: HistoryCells) -> list[list[str]]:
    """A history's rows, with their cells under these columns. One that it lacks is left empty."""
    if history.columns == columns:
        return history.rows
    rows = []
    for cells in history.rows:
        by_column = dict(zip(history.columns, cells, strict=False))
        rows.append([by_column.get(column, "") for column in columns])
    return rows


def _union(groups: Iterable[Iterable[str]]) -> list[str]:
    """Every name in the groups, once, in the order in which they first appear."""
    return list(dict.fromkeys(chain.from_iterable(groups)))


def _as_cell(value: Any) -> Any:
    """A number or a string as it is, and anything else as JSON."""
    return value if type(value) in (int, float, str) else json.dumps(value, ensure_ascii=False)
