from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from trialwatch._run.metrics.meters import SMOOTHING, Meter
from trialwatch._run.observer_base import BuiltIn

if TYPE_CHECKING:
    from trialwatch._run.run import Run


class Throughput(BuiltIn):
    """Adds times, samples a second, learning rates and the smoothed loss to each row."""

    priority = 50

    def begin_run(self, task: Run) -> None:
        self._samples = self._seconds = 0.0
        self._loss = Meter()

    def on_new_epoch(self, task: Run, epoch: int, context: dict[str, Any]) -> None:
        state = self._run_state
        closing, found = state.closing, {}
        if (loss := closing.meters.by_key.get("train/loss")) and loss.count:
            if not math.isfinite(self._loss.recent):
                self._loss = Meter()  # one overflow must not spoil every later epoch
            self._loss.merge(loss)
            found["train/loss/smooth"] = (
                self._loss.recent * (1 - SMOOTHING) / (1 - SMOOTHING**self._loss.count)
            )
        if state.stateful.optimizers:
            rates = zip(
                state.stateful.rate_keys(), closing.rates or state.stateful.rates(), strict=False
            )
            found |= {key: float(rate) for key, rate in rates if rate is not None}
        found["time/epoch"] = seconds = closing.seconds or 0.0
        if closing.eval_seconds:
            found["time/eval"] = closing.eval_seconds
        if closing.steps and (training := seconds - closing.eval_seconds) > 0:
            samples = float(closing.samples)
            self._samples += samples
            self._seconds += training
            found["time/step"] = training / closing.steps
            found["samples_per_second"] = samples / training
            found["samples_per_second/mean"] = self._samples / self._seconds
        for key, value in found.items():
            context.setdefault(key, value)
        state.record.set_pace(state.planned_end(), found.get("samples_per_second"))

    def state_dict(self) -> dict[str, Any]:
        return {"samples": self._samples, "seconds": self._seconds, "loss": self._loss.sums()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._samples, self._seconds = state["samples"], state["seconds"]
        self._loss = Meter.of(*state["loss"])
