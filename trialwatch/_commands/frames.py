"""Makes pandas frames of the tables that `export` writes, with each column in its true dtype.

pandas is no dependency of trialwatch, so it is imported only when a frame is asked for.
"""

from datetime import datetime
from typing import TYPE_CHECKING, Any

from trialwatch._commands.study_tables import (
    Table,
    epoch_columns,
    identities_table,
    runs_of_all_trials,
    trials_table,
)
from trialwatch._study.results import Results

if TYPE_CHECKING:
    import pandas

LARGEST_INT64 = 2**63 - 1
LARGEST_EXACT_INT_IN_A_FLOAT = 2**53

# The dtypes of the columns that every table has, for when none of their cells is filled.
EMPTY_DTYPES = {
    "number": "int64",
    "uid": "str",
    "state": "str",
    "epoch": "Int64",
    "epochs": "Int64",
    "reason": "str",
    "started": "datetime64[us, UTC]",
}


def trials_frame(results: Results) -> "pandas.DataFrame":
    """A row for each trial."""
    return _frame(trials_table(results))


def epochs_frame(results: Results) -> "pandas.DataFrame":
    """A row for each epoch of each trial."""
    pd = _import_pandas()
    runs = runs_of_all_trials(results)
    identities = identities_table(results, runs)
    trial_of_row: list[int] = []  # as a position among the identities
    cells: dict[str, list[Any]] = {}  # by logged key, which takes far less memory than by row
    for position, run in enumerate(runs):
        rows = results.history(run)
        for key in dict.fromkeys(key for row in rows for key in row):
            column = _pad(cells.setdefault(key, []), len(trial_of_row))
            column.extend([row.get(key) for row in rows])
        trial_of_row += [position] * len(rows)

    logged = {
        name: _series(name, _pad(cells.get(key, []), len(trial_of_row)))
        for key, name in epoch_columns(identities, [cells]).items()
    }
    repeated = _frame(identities).take(trial_of_row).reset_index(drop=True)
    return pd.concat([repeated, pd.DataFrame(logged)], axis="columns")


def _pad(cells: list[Any], length: int) -> list[Any]:
    """Fill a column up to a length with empty cells, in place, and return it."""
    cells.extend([None] * (length - len(cells)))
    return cells


def _frame(table: Table) -> "pandas.DataFrame":
    columns = {name: _series(name, [row.get(name) for row in table.rows]) for name in table.columns}
    return _import_pandas().DataFrame(columns)


def _series(name: str, cells: list[Any]) -> "pandas.Series":
    """A column whose dtype holds every cell exactly. None stands for an empty cell."""
    filled = [cell for cell in cells if cell is not None]
    if filled:
        dtype = _dtype(filled, has_gaps=len(filled) < len(cells))
    else:
        dtype = EMPTY_DTYPES.get(name, "float64")
    # pandas chooses the dtype of text. Before its version 3, "str" would turn None into "None".
    return _import_pandas().Series(cells, dtype=None if dtype == "str" else dtype)


def _dtype(filled: list[Any], has_gaps: bool) -> str:
    """The dtype for these values. pandas itself would make floats of whole numbers with gaps."""
    types = set(map(type, filled))
    if types == {str}:
        return "str"
    if types == {bool}:
        return "boolean" if has_gaps else "bool"
    if types == {datetime}:
        return EMPTY_DTYPES["started"]
    if types <= {int, float}:
        largest_int = max((abs(cell) for cell in filled if type(cell) is int), default=0)
        if types == {int} and largest_int <= LARGEST_INT64:
            return "Int64" if has_gaps else "int64"
        if largest_int <= LARGEST_EXACT_INT_IN_A_FLOAT:
            return "float64"
    return "object"


def _import_pandas() -> Any:
    try:
        import pandas
    except ImportError:
        raise ImportError(
            "A table as a frame needs pandas: pip install pandas. Without it, `trialwatch export` "
            "writes the same table as CSV.",
            name="pandas",
        ) from None
    return pandas
