"""A loop that a framework owns: its callbacks say when steps, evaluations and epochs end."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

from trialwatch._metrics.meters import Meters
from trialwatch._run import epoch
from trialwatch._run.run import Run


class DrivenLoop:
    def __init__(self, run: Run) -> None:
        if not isinstance(run, Run):
            raise TypeError("Pass the run that the function was given: def train(run, …).")
        self.run = run
        self._loop: epoch.Loop | None = None

    @property
    def active(self) -> bool:
        return self._loop is not None and self.run._loop is self._loop

    @property
    def closed(self) -> int:
        """This loop's epochs so far, those of a checkpoint too."""
        return self.run._epoch - self._loop.first if self._loop else 0

    def begin(self, length: int | None, stateful: dict[str, Any]) -> None:
        """`stateful` is restored, if the trial has a checkpoint."""
        epoch.close_open_loop(self.run)
        self.run._stateful.name(stateful)
        self._loop = epoch.begin_loop(self.run, length)

    def plan(self, length: int | None) -> None:
        if self._loop is not None:
            self._loop.length = length

    def step(self, size: int, values: Mapping[str, Any]) -> None:
        """A train batch. `values` are by their whole keys."""
        self.meter({k: v for k, v in values.items() if not k.startswith("train/")}, size)
        own = {k.removeprefix("train/"): v for k, v in values.items() if k.startswith("train/")}
        self.run.batch("train", size, **own)

    def meter(self, values: Mapping[str, Any], weight: int = 1) -> None:
        self.run._tally.meters.add(None, values, weight)

    def correct(self, means: Mapping[str, Any]) -> None:
        """The framework knows these keys' values for the epoch better than their batches do."""
        for key, mean in means.items():
            if (meter := self.run._tally.meters.by_key.get(key)) and meter.read().weight:
                value = float(mean)
                meter.total = value * meter.weight
                meter.low, meter.high = min(meter.low, value), max(meter.high, value)

    def evaluated(self, name: str, values: Mapping[str, Any], seconds: float = 0.0) -> None:
        """It replaces one of the same name in this epoch."""
        meters = Meters()
        meters.add(None, values, 1)
        meters.whole_set = set(meters.by_key)
        meters.higher_is_better |= {key: False for key in values if key.endswith("/loss")}
        self.run._prepare()
        self.run._keep_evaluation(name, meters, seconds)

    def close(self, *, last: bool = False, resumable: bool = True) -> bool:
        """Close an epoch, or raise `optuna.TrialPruned`. Return whether the loop goes on."""
        planned_last = self._loop is not None and self.closed + 1 == self._loop.length
        epoch.close(self.run, last or planned_last, resumable)
        if last or self.run._stopped:
            epoch.end_loop(self.run)
        return self.active

    def end(self) -> None:
        tally = self.run._tally
        if self.active and (tally.steps or tally.evaluations):
            self.close(last=True)
        elif self.active:
            epoch.end_loop(self.run)


def scalars(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Of what a framework hands over, the single numbers: it may hold predictions too."""
    found: dict[str, Any] = {}
    for name, value in values.items():
        key = str(name) if str(name).startswith(prefix) else f"{prefix}{name}"
        if isinstance(value, Mapping):
            found |= scalars(value, f"{key}/")
        elif isinstance(value, Real) or tuple(getattr(value, "shape", (0,))) in ((), (1,)):
            found[key] = value
    return found
