"""One launch of a study: check it, open it, run its workers, and leave it tidy."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib.machinery import PathFinder
from typing import Protocol

import cloudpickle

from trialwatch._config.study_file import StudyFile
from trialwatch._core.errors import InputError, SearchError, describe_error, outage_cause
from trialwatch._launch import torchrun
from trialwatch._launch.backend import Backend, LaunchMonitor, Listener
from trialwatch._launch.dask.driver import Driver
from trialwatch._launch.messages import Ending
from trialwatch._launch.resources import environments
from trialwatch._launch.supervisor import NewProcesses, Supervisor
from trialwatch._launch.worker_processes import WorkerProcesses
from trialwatch._storage.database import Database
from trialwatch._storage.leases import lease_seconds
from trialwatch._study.changes import CurrentSetup
from trialwatch._study.code.fingerprint import fingerprint
from trialwatch._study.finish import clean_finished_trials
from trialwatch._study.open import open_study, refuse_edits
from trialwatch._study.scheduling.scheduler import Plan

Phase = Callable[[CurrentSetup, Database], tuple[Plan, list[str]]]
NewBackend = Callable[[StudyFile, LaunchMonitor], Backend]


@dataclass
class LaunchResult:
    signal: int | None = None
    error: str | None = None


class View(Listener, Protocol):
    def starting(self) -> None: ...
    def begin(self, plan: Plan) -> None: ...
    def end(self) -> None: ...


def launch(study: StudyFile, view: View, phases: Sequence[Phase] = (open_study,)) -> LaunchResult:
    if not torchrun.under_torchrun():
        return launch_on(backend_for, study, view, phases)
    study, mailbox = torchrun.adapted(study), torchrun.Mailbox()
    if mailbox.rank:
        torchrun.follow(mailbox, study, pickled(study))
        raise SystemExit(0)  # rank 0 has the result
    try:
        spread = partial(backend_for, new_processes=partial(torchrun.SpreadProcesses, mailbox))
        return launch_on(spread, study, view, phases)
    finally:
        mailbox.dismiss()


def launch_on(
    new_workers: NewBackend, study: StudyFile, view: View, phases: Sequence[Phase] = (open_study,)
) -> LaunchResult:
    result = LaunchResult()
    for phase in phases:
        result = _run_phase(new_workers, study, view, phase)
        if result.signal is not None or result.error is not None:
            break
    return result


def _run_phase(
    new_workers: NewBackend, study: StudyFile, view: View, opener: Phase
) -> LaunchResult:
    database, result, plan, ending = Database(study.location), LaunchResult(), None, None
    monitor = LaunchMonitor(view, lambda: result.signal is not None, study.settings.max_failures)
    workers = new_workers(study, monitor)
    with _catching_signals(result, database):
        try:
            view.starting()
            code = fingerprint(study)  # before any worker reads it, so that no edit goes unseen
            if (definition := workers.start()) is not None:
                plan, warnings = opener(CurrentSetup(study, definition, code), database)
                for warning in warnings:
                    view.note(warning)
                view.begin(plan)
                ending = workers.run(plan, database)
        except (SearchError, OSError) as error:
            result.error = outage_cause(error) or str(error)
        finally:
            database.hurry = True
            workers.stop()
            view.end()
    if ending is Ending.SIGINT:
        result.signal = result.signal or signal.SIGINT
    elif ending and ending.value and ending is not Ending.EDITED:
        view.note(ending.value)
    with closing(database):
        if plan is not None:
            with suppress(SearchError, OSError):
                clean_finished_trials(database, plan)
            if ending is Ending.EDITED and result.signal is None:
                refuse_edits(study, database, plan)
    return result


def backend_for(
    study: StudyFile, monitor: LaunchMonitor, new_processes: NewProcesses = WorkerProcesses
) -> Backend:
    settings = study.settings
    if settings.cluster:
        return Driver(study, pickled(study), monitor)
    shares = environments(study, settings.workers)
    return Supervisor(settings, pickled(study), monitor, shares, lease_seconds(), new_processes)


def pickled(study: StudyFile) -> bytes:
    """A function from a notebook or a script travels by value, so workers never run the script."""
    module = sys.modules.get(getattr(study.settings.objective, "__module__", ""))
    by_value = module and module.__name__ != "__main__"
    by_value = by_value and module and not PathFinder.find_spec(module.__name__.split(".")[0])
    try:
        if by_value:
            cloudpickle.register_pickle_by_value(module)
        return bytes(cloudpickle.dumps(study))
    except Exception as error:
        raise InputError(
            f"The objective cannot be sent to a worker process ({describe_error(error)}). "
            "Create open files, locks and the like inside the function, or move it to a file."
        ) from None
    finally:
        if by_value:
            cloudpickle.unregister_pickle_by_value(module)


@contextmanager
def _catching_signals(result: LaunchResult, database: Database) -> Iterator[None]:
    def remember(number: int, frame: object) -> None:
        result.signal = result.signal or number
        database.hurry = True

    in_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main else ()
    before = {number: signal.signal(number, remember) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
