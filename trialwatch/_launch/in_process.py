"""One worker in the launch's own process. Nothing replaces it, or ends a trial that hangs."""

from contextlib import suppress
from typing import Any

from trialwatch._config.study_file import Definition, StudyFile
from trialwatch._core.errors import DatabaseError, Interrupted, SearchError
from trialwatch._launch.backend import LaunchMonitor
from trialwatch._launch.isolation import SharedProcess
from trialwatch._launch.messages import Began, Ended, Ending, Note, Order
from trialwatch._launch.supervisor import STOPPED, STOPPED_THE_LAUNCH, settle_lost_trial
from trialwatch._launch.trial_runner import TrialRunner
from trialwatch._launch.worker import Worker
from trialwatch._objectives.prepare import prepare
from trialwatch._storage.database import Database
from trialwatch._storage.leases import Owner, lease_seconds
from trialwatch._storage.worker_storage import WorkerStorage
from trialwatch._study.scheduling.scheduler import Plan


class InProcess:
    """It is its worker's `Channel` too."""

    def __init__(self, study: StudyFile, monitor: LaunchMonitor) -> None:
        self._study, self._monitor = study, monitor

    def start(self) -> Definition:
        self._prepared = prepare(self._study)
        return self._prepared.definition

    def run(self, plan: Plan, database: Database) -> Ending | None:
        self._plan, prepared = plan, self._prepared
        owner, process = (
            Owner.of_new_launch(lease_seconds()),
            SharedProcess(self._monitor.note_once),
        )
        runner = TrialRunner(prepared.objective, self._study.settings, plan, process, self)
        storage = WorkerStorage(Database(database.location), plan.study_id, owner)
        cause = STOPPED
        try:
            with suppress(Interrupted):
                return Worker(runner, prepared.strategy, storage).work()
            return Ending.SIGINT
        except SearchError:
            cause = STOPPED_THE_LAUNCH
            raise
        finally:
            with suppress(DatabaseError):
                settle_lost_trial(database, plan, owner.worker, cause)

    def stop(self) -> None:
        pass

    def send(self, message: Any) -> None:
        match message:
            case Began(uid):
                self._uid = uid
            case Note(text):
                self._monitor.note_once(text)
            case Ended(outcome):
                self._monitor.count(self._plan, self._uid, outcome)
                self._monitor.listener.tick()

    def poll(self, seconds: float | None) -> bool:
        return seconds is None or self._monitor.interrupted()

    def recv(self) -> Order:
        return Order.STOP if self._monitor.interrupted() else Order.GO_ON
