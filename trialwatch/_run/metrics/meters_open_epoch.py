"""Everything that is counted while an epoch is open."""

from collections.abc import Mapping
from time import perf_counter
from typing import Any

from trialwatch._run.metrics.meters import Meter, Meters
from trialwatch._run.metrics.rows_values import Scalar


class OpenEpoch:
    def __init__(self, echoes: Mapping[str, Meter] | None = None) -> None:
        self.meters = Meters(echoes)
        self.evaluations: dict[str, Meters] = {}  # by phase: a second one replaces the first
        self.sources: dict[str, Any] = {}  # by phase: what its latest evaluation was made of
        self.defaults = Meters()  # logged before the loop; the epoch's own values win
        self.steps = 0
        self.samples: Scalar = 0
        self.rates: list[Scalar] | None = None  # learning rates, as in the last train batch
        self.started = self.last_batch = perf_counter()
        self.seconds: float | None = None
        self.eval_seconds = 0.0
        self.other_batches = 0  # since the last train batch
        self._other_seconds = 0.0
        self.logged: list[str] = []  # the row's keys that hold the user's own values
        self.last = False  # whether it closes as the last of its loop
        self.left = False  # whether its loop was left in it, perhaps by an error
        self.cut_short: list[str] = []  # the keys that are left out of its row for that
        self.rounds = 1  # of training and then evaluating
        self.batches = 0  # of any phase but "train"
        self.users_epochs: set[int] = set()  # what a variable `epoch` was at those batches

    def count_other_batch(self, now: float) -> None:
        self._other_seconds, self.last_batch = now - self.last_batch, now
        self.eval_seconds += self._other_seconds
        self.other_batches += 1
        self.batches += 1

    def resume_training(self) -> None:
        # A lone batch of another phase is part of the step, as a discriminator's is.
        if self.other_batches == 1:
            self.eval_seconds = max(0.0, self.eval_seconds - self._other_seconds)
        self.rounds += self.other_batches > 1
        self.other_batches = 0

    def restart_clock(self) -> None:
        self.started = self.last_batch = perf_counter()

    def stop_clock(self) -> None:
        if self.seconds is None:
            self.seconds = perf_counter() - self.started

    def combined(self) -> Meters:
        """All the meters as one set, read from their devices."""
        if not self.evaluations and not self.defaults.by_key:
            return self.meters
        evaluated = Meters()
        for evaluation in self.evaluations.values():
            evaluated.overwrite(evaluation)  # Lightning's validate and test may share a key
        meters = Meters().merge(self.meters).merge(evaluated)
        for key, meter in self.defaults.by_key.items():
            meters.by_key.setdefault(key, meter)
        return meters
