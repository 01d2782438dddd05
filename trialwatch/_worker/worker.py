"""A worker: it claims, runs and finishes trials by itself, as a peer on the database."""

import shutil
import time
import traceback
from contextlib import suppress
from pathlib import Path

import optuna
from optuna.trial import FrozenTrial, TrialState

from trialwatch._errors import LeaseLost, describe, outage
from trialwatch._files import BEST, CHECKPOINT, LOG, replacing
from trialwatch._run.checkpoint.randomness import derive_seed
from trialwatch._scheduling.points import Drawing
from trialwatch._storage import keys, optuna_private
from trialwatch._storage.claims import Idle
from trialwatch._storage.database import Database
from trialwatch._storage.leases import Owner
from trialwatch._storage.worker_storage import WorkerStorage
from trialwatch._study import artifacts, retention
from trialwatch._worker.leased_record import LeasedRecord
from trialwatch._worker.messages import Began, Ended, Note
from trialwatch._worker.process import free_memory
from trialwatch._worker.trial_runner import WAIT, Seat

IDLE_POLL = 0.25


class Worker:
    def __init__(self, seat: Seat, owner: Owner) -> None:
        self._seat, self._plan, self._settings = seat, seat.plan, seat.study.settings
        plan, prepared = seat.plan, seat.prepared
        self.storage = WorkerStorage(Database(seat.study.location), plan.study_id, owner)
        pruner = optuna.pruners.NopPruner() if plan.is_rerun else prepared.pruner
        self._study = optuna.Study(plan.study_name, self.storage, pruner=pruner)
        self._drawing = Drawing(
            self._study,
            self.storage,
            prepared.objective.space,
            prepared.samplers,
            plan.seed,
            self._settings.sampler.name == "grid",
            plan.failed_before,
        )
        self._cleared: set[str] = set()

    def work(self) -> str:
        """Run trials until none is left, and return why."""
        while not optuna_private.stop_requested(self._study):
            self._seat.take_orders()
            if self._seat.winding_down:
                break
            claimed = self.storage.claim(self._plan.total, self._may_create)
            if claimed is Idle.WAIT:
                self._seat.ranks.share(WAIT)
                time.sleep(IDLE_POLL)
            elif isinstance(claimed, Idle):
                return claimed.name
            else:
                self._run(claimed)
        return "STOPPED"

    def _may_create(self) -> bool:
        return not self._plan.is_rerun and self._drawing.points_left()

    def _run(self, claimed: FrozenTrial) -> None:
        uid, channel = claimed.user_attrs["uid"], self._seat.channel
        channel.send(Began(uid))
        try:
            state = self._train_and_tell(claimed)
        except LeaseLost:
            channel.send(Note(f"Trial {uid} was ended or taken over elsewhere, so it is let go."))
            self._seat.break_ranks("WAITING", "the lease was lost")
            channel.send(Ended("LOST"))
            return
        self._clear_folders(uid)
        if state == TrialState.FAIL:
            trial_id = optuna_private.trial_id(claimed)
            self.storage.database.write(
                lambda sql: artifacts.note_failure(sql, self._plan, trial_id, uid)
            )
        usable = free_memory(after_failure=state == TrialState.FAIL)
        channel.send(Ended(state.name, claimed.user_attrs.get("reason")))
        if state == TrialState.FAIL:
            self._seat.take_orders(None)
        if self._seat.halt is not None:
            raise self._seat.halt
        # The timer's exception may have struck anywhere, in the storage too.
        if not usable or self._seat.process.timed_out:
            raise SystemExit(0)  # the supervisor starts a fresh worker

    def _train_and_tell(self, claimed: FrozenTrial) -> TrialState:
        uid = claimed.user_attrs["uid"]
        directory = self._plan.folder / uid
        directory.mkdir(parents=True, exist_ok=True)
        if claimed.system_attrs[keys.LEASE]["attempt"] > 1:
            _take_over(directory / LOG)
        with self._seat.process.writing_to(directory / LOG):
            try:
                trial, params = self._drawing.draw(claimed)
            except Exception as error:
                if outage(error):
                    raise
                return self._fail_undrawn(claimed, error)
            record = LeasedRecord(trial, claimed, self.storage)
            state, values = self._seat.train(record, uid, self._seed(claimed, record), params)
            record.guard()
            failed = state == TrialState.FAIL
            for key, meta in artifacts.publish(self._plan, uid, self._seat.history, failed).items():
                record.set_hidden(key, meta)
            optuna_private.tell(trial, state, values)
        return state

    def _fail_undrawn(self, claimed: FrozenTrial, error: Exception) -> TrialState:
        traceback.print_exception(error)
        trial_id = optuna_private.trial_id(claimed)
        self.storage.set_trial_user_attr(trial_id, "reason", f"{describe(error)} (in the sampler)")
        self.storage.set_trial_state_values(trial_id, TrialState.FAIL)
        return TrialState.FAIL

    def _seed(self, claimed: FrozenTrial, record: LeasedRecord) -> int:
        hidden = claimed.system_attrs
        if keys.RUN_SEED not in hidden:  # stored, as the study's seed may change before a resume
            which = (
                ("rerun", hidden[keys.RERUN]["repeat"]) if keys.RERUN in hidden else claimed.number
            )
            record.set_hidden(keys.RUN_SEED, derive_seed(self._plan.seed, which))
        return int(hidden[keys.RUN_SEED])

    def _clear_folders(self, uid: str) -> None:
        folder = self._plan.folder
        (folder / uid / CHECKPOINT).unlink(missing_ok=True)
        if not (folder / uid / BEST).exists():
            return
        ours = {
            trial.user_attrs["uid"]: trial.values
            for trial in self.storage.mirror.select([TrialState.COMPLETE])
            if keys.is_uid(trial.user_attrs.get("uid"), trial.number)
        }
        maximize = self._seat.prepared.objective.goal.maximize
        kept = retention.keepers(ours.items(), maximize, self._settings.keep_best)
        for beaten in (ours.keys() | {uid}) - kept - self._cleared:
            (folder / beaten / BEST).unlink(missing_ok=True)
            self._cleared.add(beaten)


def _take_over(log: Path) -> None:
    """A worker that was given up for dead may have the file open: let it print to an orphan."""
    with suppress(FileNotFoundError), log.open("rb") as old, replacing(log) as new:
        shutil.copyfileobj(old, new)
