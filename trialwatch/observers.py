"""The built-in observers. One that you pass to a run replaces the default of its class.

    Run(observers=[Progress(logger).every(epoch=10), TensorBoard])

Every run has `Parameters`, `Throughput`, `Best`, `Pruning`, `History` and `Progress`, which are
called in that order. `TensorBoard` is there only if you pass it.
"""

from __future__ import annotations

import os
import time
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trialwatch._core.errors import Notice, optional_import
from trialwatch._core.masking import masked
from trialwatch._core.repeats import repeat_folder
from trialwatch._core.serialization import as_text
from trialwatch._run.logging_observers import History, Parameters, Progress, Throughput
from trialwatch._run.metrics.rows import EXTREME_SUFFIXES
from trialwatch._run.observer import BuiltIn
from trialwatch._run.scoring_observers import Best, Pruning

if TYPE_CHECKING:
    from trialwatch._run.run import Run

__all__ = ["Best", "History", "Parameters", "Progress", "Pruning", "TensorBoard", "Throughput"]

_HPARAM_TYPES = (bool, int, float, str)  # TensorBoard takes these; any other is shown as text
_POLL_SECONDS = 0.05  # while waiting for the clock's next second


class TensorBoard(BuiltIn):
    """Writes each trial's curves, bests and hyperparameters to `log_dir` in its folder.

    An absolute `log_dir` gets a subfolder for each uid, and within that for each repeat.
    """

    priority = -35

    def __init__(self, log_dir: str | os.PathLike[str] = "tensorboard", **settings: Any) -> None:
        super().__init__(**settings)
        self.log_dir = log_dir
        with optional_import("tensorboard"):  # fail now, and not after the first epoch
            import tensorboard  # noqa: F401

    def begin_run(self, task: Run) -> None:
        self._writer: Any = None
        self._folder: Path | None = None
        if os.path.isabs(self.log_dir):
            self._folder = Path(self.log_dir, task.uid)
            if self._run_state.goal.repeats > 1:
                self._folder = repeat_folder(self._folder, task.repeat)
        elif task.directory is not None:
            self._folder = task.directory / self.log_dir
        else:
            advice = "Give the run a directory, or TensorBoard an absolute path."
            warnings.warn(f"{self.log_dir} is not written. {advice}", Notice, stacklevel=2)

    def on_new_epoch(self, task: Run, epoch: int, context: dict[str, Any]) -> None:
        if self._folder is None:
            return
        self._run_state.record.guard()
        bests = {f"best/{key}": value for key, value in task.best.items()}
        if self._writer is None:
            self._writer = _open_writer(self._folder, first_epoch=epoch)
            self._write_hyperparameters(task, epoch, bests)
        for key, value in (dict(context) | bests).items():
            if _is_a_curve(key, value):
                self._writer.add_scalar(key, value, epoch)
        self._writer.flush()

    def on_end_train(self, task: Run, step: int) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None

    def on_rewind(self, task: Run) -> None:
        self.on_end_train(task, task.step)  # the next writer purges what was undone

    def _write_hyperparameters(self, task: Run, epoch: int, bests: dict[str, float]) -> None:
        """Give the HParams dashboard the parameters, and the names of the bests to show."""
        from torch.utils.tensorboard import summary

        params = {
            name: value if type(value) in _HPARAM_TYPES else as_text(value)
            for name, value in masked(task.params).items()
        }
        metrics = bests | {f"best/{key}": 0.0 for key in self._run_state.maximize}
        experiment, session_start, _session_end = summary.hparams(params, metrics)
        self._writer.file_writer.add_summary(experiment, epoch)
        self._writer.file_writer.add_summary(session_start, epoch)


def _open_writer(folder: Path, first_epoch: int) -> Any:
    """A writer whose events replace what an interrupted attempt wrote from `first_epoch` on."""
    from torch.utils.tensorboard import SummaryWriter

    # TensorBoard orders a folder's files by their names, which begin with the second.
    while any(folder.glob(f"events.out.tfevents.{int(time.time())}.*")):
        time.sleep(_POLL_SECONDS)
    return SummaryWriter(str(folder), purge_step=first_epoch)


def _is_a_curve(key: str, value: Any) -> bool:
    """Whether a row's entry is worth a chart. Text, extremes and the epoch itself are not."""
    return not (isinstance(value, str) or key == "epoch" or key.endswith(EXTREME_SUFFIXES))
