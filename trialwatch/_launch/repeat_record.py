"""Fits each of a trial's repeats into the trial's one row in the database.

- The reports, and what the pruner stores of them, are those of the first repeat.
- `epochs` and the seconds count all the repeats together.
- `best/<key>` and its like are those of the repeat that is training. `repeats` ends with their
  means.
"""

from time import perf_counter
from typing import Any

import optuna
from optuna.trial import FrozenTrial

from trialwatch._core import keys, optuna_private
from trialwatch._core.masking import masked
from trialwatch._core.repeats import EndedRepeat, ended_repeats, record_of
from trialwatch._launch.leased_record import LeasedRecord
from trialwatch._run.outcome import Outcome
from trialwatch._run.record import Snapshot
from trialwatch._storage.worker_storage import HeldTrial, WorkerStorage
from trialwatch._study.scheduling.scheduler import TrialStart

# The prefixes of the system attributes that each repeat has for itself.
_OF_EACH_REPEAT = (keys.SCORED, keys.COMMAND, keys.CONSTRAINTS)
# The prefixes of those that describe the trial's curve, which is its first repeat's.
_OF_THE_CURVE = (keys.RUNG, keys.CURVE, keys.LAST_STEP, keys.SPARED_UNTIL)


class RepeatRecord(LeasedRecord):
    """The `Record` of a trial's next repeat, or of the one in which it was interrupted.

    The run, and its snapshots, count epochs and seconds from the repeat's own start. This adds
    those of the earlier repeats.
    """

    reserved_names = (keys.REPEATS,)

    def __init__(self, start: TrialStart, held: HeldTrial, storage: WorkerStorage) -> None:
        super().__init__(start, held, storage)
        record = record_of(held.trial)
        assert record is not None
        earlier = ended_repeats(held.trial)
        self._repeat = len(earlier)
        self._repeats_left = record["count"] - self._repeat  # with this one
        self._earlier_epochs = sum(each["user_attrs"]["epochs"] for each in earlier)
        self._earlier_seconds = sum(each["seconds"] for each in earlier)

        self.resumed = record["begun"] > self._repeat
        self.changed = None  # `discard_stale_repeats` has seen to that
        self.announced = held.trial.system_attrs.get(keys.ANNOUNCED) == self._repeat
        if self._repeat:
            _silence_reports(start.trial)

    def clear(self) -> None:
        """Remove from the trial what was the previous repeat's own."""
        self._held.remove(system_attrs=[*system_attrs_of_a_run(self._held.trial), keys.ANNOUNCED])
        self.rewind({})

    def as_ended(self, outcome: Outcome) -> EndedRepeat:
        """What the trial keeps of this repeat, which has completed with `outcome`."""
        assert outcome.values is not None
        trial = self._held.trial
        return EndedRepeat(
            values=outcome.values,
            seconds=perf_counter() - self._started,
            user_attrs=masked(_user_attrs_of_a_run(trial)) | {"epochs": self._own_epochs()},
            system_attrs=system_attrs_of_a_run(trial),
            breaches=dict(outcome.breaches),
        )

    def set_user_attr(self, key: str, value: Any) -> None:
        if key == "epochs":
            value += self._earlier_epochs
        super().set_user_attr(key, value)

    def set_system_attr(self, key: str, value: Any) -> None:
        if self._repeat and key.startswith(_OF_THE_CURVE):
            return
        super().set_system_attr(key, value)
        if key == keys.PARAMS:  # which the observers' `on_new_trial` stores
            super().set_system_attr(keys.ANNOUNCED, self._repeat)

    def set_pace(self, planned: int | None, samples_per_second: float | None) -> None:
        if planned is not None:
            planned = self._earlier_epochs + planned * self._repeats_left
        super().set_pace(planned, samples_per_second)

    def store_seconds(self) -> None:
        seconds = self._earlier_seconds + perf_counter() - self._started
        self._held.set_system_attr(keys.SECONDS, seconds)

    def snapshot(self) -> Snapshot:
        snapshot = super().snapshot()
        snapshot["attrs"] = snapshot["attrs"] | {"epochs": self._own_epochs()}
        snapshot["hidden"][keys.SECONDS] = perf_counter() - self._started
        return snapshot

    def rewind(self, snapshot: Snapshot) -> None:
        """Undo what this repeat has stored since a snapshot. The earlier repeats' part stays."""
        snapshot = snapshot.copy()
        if self._repeat:
            now = super().snapshot()
            curve = {
                key: each for key, each in now["hidden"].items() if key.startswith(_OF_THE_CURVE)
            }
            snapshot["hidden"] = snapshot.get("hidden", {}) | curve
            snapshot["reports"] = now["reports"]
            snapshot["attrs"] = {"epochs": 0} | snapshot.get("attrs", {})
        super().rewind(snapshot)
        self.store_seconds()

    def _own_epochs(self) -> int:
        return max(0, keys.closed_epochs(self._held.trial) - self._earlier_epochs)


def _silence_reports(trial: optuna.Trial) -> None:
    """Keep the repeats after the first from adding to the trial's curve, and from the pruner."""
    optuna_private.override(trial, "report", lambda value, step: None)
    optuna_private.override(trial, "should_prune", lambda: False)


def system_attrs_of_a_run(trial: FrozenTrial) -> dict[str, Any]:
    """Those of a trial's system attributes that each repeat has for itself."""
    attrs = trial.system_attrs
    return {key: value for key, value in attrs.items() if key.startswith(_OF_EACH_REPEAT)}


def _user_attrs_of_a_run(trial: FrozenTrial) -> dict[str, Any]:
    return {key: value for key, value in trial.user_attrs.items() if keys.is_of_a_run(key)}
