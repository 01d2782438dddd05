"""A study as CSV: a row a trial, or a row an epoch."""

import json
from collections.abc import Iterator
from typing import Any

from trialwatch._core import keys
from trialwatch._core.masking import masked
from trialwatch._core.ranking import is_excluded, is_feasible
from trialwatch._run.metrics.history_file import as_csv, csv_line, joined
from trialwatch._storage.records import StoredTrial
from trialwatch._study.results import Results

_IDENTITY = ("number", "uid", "state")
_COMPUTED = ("number", "state", "value", "started", "seconds")


def trials_csv(results: Results) -> str:
    several = len(results.metrics) > 1
    names = [f"value/{metric}" for metric in results.metrics] if several else ["value"]
    rows = []
    for trial in results.trials:
        row = _identity(trial) | dict(zip(names, trial.values, strict=False))
        row["started"] = trial.started and f"{trial.started.isoformat(timespec='seconds')}Z"
        if trial.started and trial.ended:
            row["seconds"] = (trial.ended - trial.started).total_seconds()
        for key, value in trial.user_attrs.items():
            taken = key in _COMPUTED or key.startswith(("params/", "value/"))
            row.setdefault(keys.USERS_PREFIX + key if taken else key, _flat(masked(value, key)))
        rows.append(row)
    columns = {key: None for row in rows for key in row}
    params = [key for key in columns if key.startswith("params/")]
    first = [*_IDENTITY, *names, *params, "epochs", "reason", "started", "seconds"]
    return as_csv(rows, [*first, *sorted(columns)])


def epochs_csv(results: Results) -> Iterator[str]:
    """The cells of each history are passed on as they are: parsing them is the slow part."""
    trials = [(_identity(trial), *results.history_cells(trial)) for trial in results.trials]
    first = dict.fromkeys([*_IDENTITY, *(key for about, _, _ in trials for key in about)])
    names = list(dict.fromkeys(["epoch", *(name for _, header, _ in trials for name in header)]))
    yield csv_line([*first, *(f"row/{name}" if name in first else name for name in names)])
    for about, header, lines in trials:
        start = csv_line(about.get(key) for key in first).removesuffix("\n")
        if header != names:
            rows = [dict(zip(header, cells, strict=False)) for cells in lines]
            lines = [[row.get(name, "") for name in names] for row in rows]
        yield "".join([f"{start},{joined(cells)}\n" for cells in lines])


def _identity(trial: StoredTrial) -> dict[str, Any]:
    params = {f"params/{name}": _flat(value) for name, value in trial.params.items()}
    params |= {"feasible": _flat(is_feasible(trial))} if trial.constraints else {}
    params |= {"excluded": "true"} if is_excluded(trial) else {}
    return {"number": trial.number, "uid": trial.uid, "state": trial.state.name} | params


def _flat(value: Any) -> Any:
    return value if type(value) in (int, float, str) else json.dumps(value, ensure_ascii=False)
