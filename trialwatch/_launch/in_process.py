"""A backend with one worker, in the launch's own process. Tests and benchmarks use it.

It saves the time of starting a process. But nothing replaces the worker or ends a trial that hangs,
so `timeout` and `trial_timeout` have no effect.
"""

from contextlib import suppress

from trialwatch._config.study_file import Definition, StudyFile
from trialwatch._core.errors import DatabaseError, Interrupted, SearchError
from trialwatch._launch import lost_trials
from trialwatch._launch.backend import LaunchMonitor
from trialwatch._launch.isolation import SharedProcess
from trialwatch._launch.messages import FromWorker, Note, Order, StopReason, TrialBegan, TrialEnded
from trialwatch._launch.run_executor import RunExecutor
from trialwatch._launch.worker import Worker
from trialwatch._objectives.prepare import prepare
from trialwatch._storage.database import Database
from trialwatch._storage.leases import Owner, lease_seconds
from trialwatch._storage.worker_storage import WorkerStorage
from trialwatch._study.scheduling.scheduler import Plan


class InProcess:
    """A `Backend` whose `run` is the worker's own loop."""

    def __init__(self, study: StudyFile, monitor: LaunchMonitor) -> None:
        self._study = study
        self._monitor = monitor

    def start(self) -> Definition:
        self._prepared = prepare(self._study)
        return self._prepared.definition

    def run(self, plan: Plan, database: Database, deadline: float) -> StopReason:
        owner = Owner.of_new_launch(lease_seconds())
        process = SharedProcess(self._monitor.note_once)
        channel = _DirectChannel(plan, self._monitor)
        objective = self._prepared.objective
        executor = RunExecutor(objective, self._study.settings, plan, process, channel)
        storage = WorkerStorage(Database(database.location), plan.study_id, owner)

        cause = lost_trials.STOPPED_BY_LAUNCH
        try:
            return Worker(executor, self._prepared.strategy, storage).work()
        except Interrupted:
            return StopReason.SIGINT
        except SearchError:
            cause = lost_trials.FATAL_ERROR
            raise
        finally:
            with suppress(DatabaseError):  # then the next launch finds the trial abandoned
                lost_trials.settle_lost_trial(database, plan, owner.worker, cause)

    def stop(self) -> None:
        """Do nothing: `run` has settled the worker's trial, and no process was started."""


class _DirectChannel:
    """A `Channel` that acts on each message at once, and answers as a supervisor would."""

    def __init__(self, plan: Plan, monitor: LaunchMonitor) -> None:
        self._plan = plan
        self._monitor = monitor
        self._latest_uid = ""

    def send(self, message: FromWorker) -> None:
        match message:
            case TrialBegan(uid):
                self._latest_uid = uid
            case Note(text):
                self._monitor.note_once(text)
            case TrialEnded(outcome):
                self._monitor.count_outcome(self._plan, self._latest_uid, outcome)
                self._monitor.listener.tick()

    def poll(self, timeout: float | None) -> bool:
        is_waiting_to_continue = timeout is None
        return is_waiting_to_continue or self._monitor.is_interrupted()

    def recv(self) -> Order:
        return Order.INTERRUPT if self._monitor.is_interrupted() else Order.CONTINUE
