from __future__ import annotations

import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trialwatch._core.errors import Notice
from trialwatch._core.ownership import is_ours, path_to_read, path_to_write
from trialwatch._core.ownership_set_aside import SET_ASIDE, SetAside
from trialwatch._run.metrics.history_file import HistoryFile, read_history
from trialwatch._run.observer_base import BuiltIn

if TYPE_CHECKING:
    from trialwatch._run.run import Run


class History(BuiltIn):
    """Writes a row an epoch to `<filename>.csv` in the run's folder.

    With `append`, the rows that the file already has are kept.
    """

    priority = -30

    def __init__(
        self, filename: str | os.PathLike[str] = "history", append: bool = False, **settings: Any
    ) -> None:
        super().__init__(**settings)
        self.filename, self.append = filename, append

    def begin_run(self, task: Run) -> None:
        self._file: HistoryFile | None = None
        self._path: Path | None = None
        name = Path(f"{os.fspath(self.filename).removesuffix('.csv')}.csv")
        if task.directory is not None or name.is_absolute():
            self._path = (task.directory or Path()) / name
            if name.parent.name:
                self._path.parent.mkdir(parents=True, exist_ok=True)
        elif self.filename != "history":
            advice = "Give the run a directory, or History an absolute path."
            warnings.warn(f"{name} is not written. {advice}", Notice, stacklevel=2)
        # In a resumed trial's own folder, what the file has is this trial's, and may be undone.
        resumed_rows = self._run_state.resumed_rows
        self._keeps = self.append and (name.is_absolute() or resumed_rows is None)
        if resumed_rows is not None:
            self._rewind(resumed_rows)

    def _rewind(self, rows: list[Any]) -> None:
        """Start the file with these rows: those of the checkpoint, if there is one."""
        if self._path is None:
            return
        if self._keeps:
            rows = read_history(self._path) if self._path.exists() else []
            self._file = HistoryFile(self._path, rows)
            return
        if every := self.frequency_new_epoch:
            rows = rows[every - 1 :: every]
        if self._file is None and not self._run_state.record.resumed:
            self._set_aside_an_earlier_runs(self._path)
        self._file = HistoryFile(path_to_write(self._path), rows)

    def _set_aside_an_earlier_runs(self, path: Path) -> None:
        state = self._run_state
        if is_ours(earlier := path_to_read(path)):
            is_in_the_folder = path.parent == state.directory
            aside = state.aside if is_in_the_folder else SetAside(path.parent / SET_ASIDE)
            aside.move(earlier)

    def rewound(self, task: Run) -> None:
        self._rewind(self._run_state.history)

    def on_new_epoch(self, task: Run, epoch: int, context: dict[str, Any]) -> None:
        self._run_state.record.guard()
        if self._file is None or (self._keeps and not self._file.is_as_we_left_it()):
            self._rewind([])  # with `append`, other runs may be adding rows too
        if self._file is not None:
            self._file.append(context)

    def on_end_train(self, task: Run, step: int) -> None:
        if self._file is not None and (not self._keeps or self._file.is_as_we_left_it()):
            self._file.flush()
