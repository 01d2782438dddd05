"""Trains a trial's repeats one after another, and makes one outcome of them.

Under `repeats: 5`, `TrialRunner` hands each trial to a `RepeatedTrial`. Each repeat is an ordinary
run, which knows nothing of the others. Its `RepeatRecord` fits it into the trial's one row:

    The trial's                           are those of
    reports, and what the pruner stores   the first repeat
    `epochs` and seconds                  all the repeats together
    `best/<key>` and the like             the repeat that is training; at the end, their means

What a repeat has scored is added to the trial's `RepeatsRecord` in one write. So a kill finds the
repeat ended, or else it resumes as any run does.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from time import perf_counter
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from trialwatch._core import keys, optuna_private
from trialwatch._core.errors import Notice
from trialwatch._core.files import append_to_log
from trialwatch._core.masking import masked
from trialwatch._core.ranking import is_feasible
from trialwatch._core.repeats import (
    EndedRepeat,
    RepeatsRecord,
    ended_repeats,
    is_between_repeats,
    mean_values,
    record_of,
    repeat_folder,
    repeat_values,
    seed_of_repeat,
)
from trialwatch._launch.leased_record import LeasedRecord
from trialwatch._launch.run_executor import RunExecutor, RunRequest
from trialwatch._run.checkpoint.checkpoints import make_way
from trialwatch._run.metrics.rows import Row
from trialwatch._run.outcome import GO_ON, STOPPED_BY_HAND, Decision, Outcome, prune
from trialwatch._run.record import Snapshot
from trialwatch._run.scored_epochs import mean_row
from trialwatch._storage.worker_storage import HeldTrial, WorkerStorage
from trialwatch._study.finish import remove_resume_files
from trialwatch._study.scheduling.scheduler import Plan, Scheduler, TrialStart

# The prefixes of the system attributes that each repeat has for itself.
_OF_EACH_REPEAT = (keys.SCORED, keys.COMMAND, keys.CONSTRAINTS)
# The prefixes of those that describe the trial's curve, which is its first repeat's.
_OF_THE_CURVE = (keys.RUNG, keys.CURVE, keys.LAST_STEP, keys.SPARED_UNTIL)


class RepeatedTrial:
    """One attempt at a trial with repeats. It goes on from those that have ended."""

    def __init__(
        self,
        held: HeldTrial,
        start: TrialStart,
        executor: RunExecutor,
        scheduler: Scheduler,
        storage: WorkerStorage,
    ) -> None:
        self._held = held
        self._start = start
        self._executor = executor
        self._scheduler = scheduler
        self._storage = storage
        self._count = executor.plan.repeats
        self._folder = executor.plan.trial_folder(held.uid)

    def train(self, would_train_other_code: Callable[[], bool]) -> Outcome:
        """Train repeats until all have ended or the trial is stopped, and return its outcome.

        The outcome is WAITING if the next repeat `would_train_other_code` than the earlier ones.
        Its rows are those of the latest repeat.
        """
        self._store(
            record_of(self._held.trial) or RepeatsRecord(count=self._count, begun=0, ended=[])
        )
        rows = None
        while len(self._ended) < self._count:
            if is_between_repeats(self._held.trial):
                decision = self._decide()
                if decision.prunes:
                    return replace(self._conclude(decision), rows=rows)
                if would_train_other_code():
                    return Outcome(TrialState.WAITING, rows=rows)
                self._executor.process.clean_up(failure=None)

            repeat = len(self._ended)
            outcome = self._train_repeat(repeat)
            if outcome.state != TrialState.COMPLETE:
                return in_repeat(outcome, repeat)
            rows = outcome.rows
        self._warn_if_repeats_change_nothing()
        return replace(self._conclude(GO_ON), rows=rows)

    @property
    def _ended(self) -> list[EndedRepeat]:
        return ended_repeats(self._held.trial)

    def _store(self, record: RepeatsRecord) -> None:
        """Store the record, and the list of values that people and the search read."""
        self._held.set_system_attr(keys.REPEATS_RECORD, record)
        listed = [repeat["values"] for repeat in record["ended"]]
        self._held.set_user_attr(keys.REPEATS, [each if each[1:] else each[0] for each in listed])

    def _train_repeat(self, repeat: int) -> Outcome:
        """Begin a repeat or resume it. If it trains to its end, store what it has scored."""
        held = self._held
        folder = repeat_folder(self._folder, repeat)
        seed = seed_of_repeat(self._start.seed, repeat)
        record = RepeatRecord(self._start, held, self._storage)
        if not record.resumed:
            record.clear()
            self._store(RepeatsRecord(count=self._count, begun=repeat + 1, ended=self._ended))
            held.commit(now=True)  # before the repeat writes a file
        folder.mkdir(exist_ok=True)
        append_to_log(self._folder, f"--- repeat {repeat}, with the seed {seed} ---\n")

        request = RunRequest(held.uid, self._start.params, seed, repeat)
        judge = None if repeat else self._scheduler.judge
        outcome = self._executor.execute(request, record, judge)
        record.store_seconds()
        if outcome.state == TrialState.COMPLETE:
            ended = [*self._ended, record.as_ended(outcome)]
            self._store(RepeatsRecord(count=self._count, begun=repeat + 1, ended=ended))
            held.commit(now=True)
            remove_resume_files(folder)
        return outcome

    def _decide(self) -> Decision:
        """Whether the trial goes on to its next repeat."""
        trial = self._held.trial
        if self._storage.is_told_to_stop(self._held):
            return STOPPED_BY_HAND
        if keys.is_baseline(trial) or keys.RERUN in trial.system_attrs:
            return GO_ON  # the user wants to know its value
        if not is_feasible(trial):
            return prune("infeasible", f"in repeat {len(self._ended) - 1}")
        if keys.closed_epochs(trial) < self._executor.objective.goal.prune_after:
            return GO_ON
        return self._scheduler.judge_repeats(self._start.trial)

    def _conclude(self, decision: Decision) -> Outcome:
        """Give the trial the attributes and the outcome of all its ended repeats together."""
        ended = self._ended
        self._store_mean_figures()
        for key, value in (ended[0]["system_attrs"] | _worst_constraints(ended)).items():
            self._held.set_system_attr(key, value)

        breaches: dict[str, str] = {}
        for repeat in ended:
            breaches = repeat["breaches"] | breaches
        if decision.prunes:
            append_to_log(self._folder, f"{decision.reason}: {decision.detail}\n")
            return Outcome(
                TrialState.PRUNED, decision.reason, detail=decision.detail, breaches=breaches
            )
        reasons = (repeat["user_attrs"].get("reason") for repeat in ended)  # such as "patience"
        values = mean_values([repeat["values"] for repeat in ended])
        return Outcome(
            TrialState.COMPLETE, next(filter(None, reasons), None), values, breaches=breaches
        )

    def _store_mean_figures(self) -> None:
        """Set `best/<key>` and its like to their means over the repeats."""
        rows = [Row(repeat["user_attrs"]) for repeat in self._ended]
        for key, mean in mean_row(rows).items():
            if key.startswith(keys.RESERVED_PREFIXES):
                self._held.set_user_attr(key, mean)

    def _warn_if_repeats_change_nothing(self) -> None:
        """One trial's repeats may tie, as at an accuracy of 1. Not so those of two that differ."""
        if len(set(repeat_values(self._held.trial))) > 1:
            return
        complete = self._storage.cache.select([TrialState.COMPLETE])
        values = [set(repeat_values(trial)) for trial in (*complete, self._held.trial)]
        if all(len(each) == 1 for each in values) and len(set().union(*values)) > 1:
            message = (
                "Each trial's repeats have all scored the same, so they only cost time. Seed the "
                "training with run.seed or {seed}, or choose its fold by run.repeat or {repeat}."
            )
            warnings.warn(message, Notice, stacklevel=2)


def in_repeat(outcome: Outcome, repeat: int) -> Outcome:
    """The outcome of a repeat that was pruned or has failed, with a detail that names it."""
    parts = [f"in repeat {repeat}", outcome.detail]
    return replace(outcome, detail=", ".join(filter(None, parts)))


def silence_reports(trial: optuna.Trial) -> None:
    """Keep the repeats after the first from adding to the trial's curve, and from the pruner."""
    optuna_private.override(trial, "report", lambda value, step: None)
    optuna_private.override(trial, "should_prune", lambda: False)


def discard_stale_repeats(held: HeldTrial, start: TrialStart, plan: Plan) -> None:
    """Start a resumed trial over, if its repeats so far would not compare with further ones."""
    record = record_of(held.trial)
    has_trained = record is not None or keys.closed_epochs(held.trial) > 0
    count = record["count"] if record else 1
    why = "`repeats` has changed" if count != plan.repeats else start.changed
    if not has_trained or why is None or count == plan.repeats == 1:
        return
    held.guard()
    make_way(plan.trial_folder(held.uid), why, everything=True)
    of_the_runs = [key for key in held.trial.system_attrs if key.startswith(_OF_EACH_REPEAT)]
    held.remove(user_attrs=[keys.REPEATS], system_attrs=[keys.REPEATS_RECORD, *of_the_runs])


def _worst_constraints(ended: Sequence[EndedRepeat]) -> dict[str, float]:
    """Each constraint's largest excess in any repeat, by the key of its system attribute."""
    worst: dict[str, float] = {}
    for repeat in ended:
        for key, excess in repeat["system_attrs"].items():
            if key.startswith(f"{keys.CONSTRAINTS}:"):
                worst[key] = max(excess, worst.get(key, excess))
    return worst


def _attrs_of_a_run(trial: FrozenTrial) -> dict[str, Any]:
    return {key: value for key, value in trial.user_attrs.items() if keys.is_of_a_run(key)}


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
        self.announced = (
            self.resumed and held.trial.system_attrs.get(keys.ANNOUNCED) == self._repeat
        )
        if self._repeat:
            silence_reports(start.trial)

    def clear(self) -> None:
        """Remove from the trial what was the previous repeat's own."""
        own = [key for key in self._held.trial.system_attrs if key.startswith(_OF_EACH_REPEAT)]
        self._held.remove(system_attrs=[*own, keys.ANNOUNCED])
        self.rewind({})

    def as_ended(self, outcome: Outcome) -> EndedRepeat:
        """What the trial keeps of this repeat, which has completed with `outcome`."""
        assert outcome.values is not None
        trial = self._held.trial
        return EndedRepeat(
            values=outcome.values,
            seconds=perf_counter() - self._started,
            user_attrs=masked(_attrs_of_a_run(trial)) | {"epochs": self._own_epochs()},
            system_attrs={
                key: value
                for key, value in trial.system_attrs.items()
                if key.startswith(_OF_EACH_REPEAT)
            },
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
