from __future__ import annotations

import logging
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from trialwatch._core.text import duration, printable, short
from trialwatch._run.observer_base import BuiltIn

if TYPE_CHECKING:
    from trialwatch._run.run import Run


class Progress(BuiltIn):
    """Writes one line an epoch: to `logger.info`, to a function, or else to standard error."""

    priority = -40

    def __init__(
        self, logger: logging.Logger | Callable[[str], object] | None = None, **settings: Any
    ) -> None:
        super().__init__(**settings)
        if not (logger is None or callable(getattr(logger, "info", logger))):
            raise TypeError("Progress takes a logging.Logger, or a function that takes a line.")
        self.logger = logger

    def on_new_epoch(self, task: Run, epoch: int, context: dict[str, Any]) -> None:
        state = self._run_state
        rates = state.stateful.rate_keys() if state.stateful.optimizers else []
        shown = dict.fromkeys(state.closing.logged + rates)
        parts = [
            f"epoch {epoch}",
            _pairs({key: context[key] for key in shown if key in context}),
            _times(context),
            state.best and f"best {_pairs(state.best)}",
        ]
        line = printable(" | ".join([part for part in parts if part]))
        if self.logger is None:
            sys.stderr.write(f"{line}\n")
        else:
            write: Any = getattr(self.logger, "info", self.logger)
            write(line)


def _pairs(values: dict[str, float]) -> str:
    return "  ".join([f"{key} {value:.4g}" for key, value in values.items()])


def _times(row: dict[str, Any]) -> str:
    get = dict.get
    parts = []
    if (seconds := get(row, "time/epoch")) is not None:
        parts.append(duration(seconds))
    if seconds := get(row, "time/step"):
        parts.append(f"{duration(seconds)}/step")
    if (rate := get(row, "samples_per_second")) and (mean := get(row, "samples_per_second/mean")):
        parts.append(f"{short(rate)} samples/s (mean {short(mean)})")
    if seconds := get(row, "time/eval"):
        parts.append(f"eval {duration(seconds)}")
    return "  ".join(parts)
