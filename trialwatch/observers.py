"""The observers that make up a run's behaviour. One that you pass replaces its default."""

from __future__ import annotations

import os
import time
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trialwatch._core.errors import Notice, optional_import
from trialwatch._core.masking import masked
from trialwatch._core.serialization import as_text
from trialwatch._run.logging_observers import History, Parameters, Progress, Throughput
from trialwatch._run.observer import BuiltIn
from trialwatch._run.scoring_observers import Best, Pruning

if TYPE_CHECKING:
    from trialwatch._run.run import Run

__all__ = ["Best", "History", "Parameters", "Progress", "Pruning", "TensorBoard", "Throughput"]


class TensorBoard(BuiltIn):
    """Writes each trial's curves and hyperparameters to `log_dir` in its folder.

    An absolute `log_dir` gets a subfolder for each uid.
    """

    priority = -35

    def __init__(self, log_dir: str | os.PathLike[str] = "tensorboard", **settings: Any) -> None:
        super().__init__(**settings)
        self.log_dir = log_dir
        with optional_import("tensorboard"):
            import tensorboard  # noqa: F401

    def begin_run(self, task: Run) -> None:
        self._writer: Any = None
        self._folder: Path | None = None
        if os.path.isabs(self.log_dir):
            self._folder = Path(self.log_dir, task.uid)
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
            self._open(task, epoch, bests)
        for key, value in (dict(context) | bests).items():
            if not (isinstance(value, str) or key == "epoch" or key.endswith(("/min", "/max"))):
                self._writer.add_scalar(key, value, epoch)
        self._writer.flush()

    def on_end_train(self, task: Run, step: int) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None

    def rewound(self, task: Run) -> None:
        self.on_end_train(task, task.step)  # the next writer purges what was undone

    def _open(self, task: Run, epoch: int, bests: dict[str, float]) -> None:
        from torch.utils.tensorboard import SummaryWriter, summary

        # TensorBoard orders a folder's files by their names, which begin with the second.
        assert self._folder is not None
        while any(self._folder.glob(f"events.out.tfevents.{int(time.time())}.*")):
            time.sleep(0.05)
        # The purge hides what an interrupted attempt wrote after its checkpoint.
        self._writer = SummaryWriter(str(self._folder), purge_step=epoch)
        params = {
            name: v if type(v) in (bool, int, float, str) else as_text(v)
            for name, v in masked(task.params).items()
        }
        shown = bests | {f"best/{key}": 0.0 for key in self._run_state.maximize}
        for part in summary.hparams(params, shown)[:2]:
            self._writer.file_writer.add_summary(part, epoch)
