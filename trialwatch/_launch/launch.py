"""One launch of a study: check it, open it, run its workers, and leave it tidy."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib.machinery import PathFinder
from typing import Any, Protocol

import cloudpickle

from trialwatch._config.study_file import StudyFile
from trialwatch._errors import InputError, SearchError, describe, outage
from trialwatch._launch import torchrun
from trialwatch._launch.dask.driver import Driver
from trialwatch._launch.resources import environments
from trialwatch._launch.supervisor import Listener, NewCrew, Supervisor
from trialwatch._launch.worker_processes import Crew
from trialwatch._storage.database import Database
from trialwatch._storage.leases import lease_seconds
from trialwatch._study import retention
from trialwatch._study.open import open_study
from trialwatch._worker.messages import Plan

Opener = Callable[[StudyFile, dict[str, Any], Database], tuple[Plan, list[str]]]
_ENDINGS = {
    "USED_UP": "Every point of the space has been tried, so the study ends here.",
    "TIMEOUT": "The timeout is reached. Run the same command to go on.",
    "STOPPED": "The objective or the sampler called study.stop().",
}


@dataclass
class Outcome:
    signal: int | None = None
    error: str | None = None


class View(Listener, Protocol):
    def starting(self) -> None: ...
    def begin(self, plan: Plan) -> None: ...
    def end(self) -> None: ...


def launch(study: StudyFile, listener: View, opener: Opener = open_study) -> Outcome:
    if not torchrun.under_torchrun():
        return _launch(study, listener, opener, Crew)
    study, post = torchrun.adapted(study), torchrun.Post()
    if post.rank:
        torchrun.follow(post, study, pickled(study))
        raise SystemExit(0)  # rank 0 has the result
    try:
        return _launch(study, listener, opener, partial(torchrun.SpreadCrew, post))
    finally:
        post.dismiss()


def _launch(study: StudyFile, listener: View, opener: Opener, new_crew: NewCrew) -> Outcome:
    database, outcome, plan = Database(study.location), Outcome(), None
    supervisor = _supervisor(study, listener, lambda: outcome.signal is not None, new_crew)
    with _catching_signals(outcome, database):
        try:
            listener.starting()
            findings = supervisor.start(pickled(study))
            if findings is not None:
                plan, warnings = opener(study, findings, database)
                for warning in warnings:
                    listener.note(warning)
                listener.begin(plan)
                supervisor.run(plan, database)
        except (SearchError, OSError) as error:
            outcome.error = outage(error) or str(error)
        finally:
            database.hurry = True
            supervisor.stop()
            listener.end()
    if supervisor.why == "SIGINT":
        outcome.signal = signal.SIGINT
    elif plan and not plan.is_rerun and supervisor.why in _ENDINGS and not outcome.error:
        listener.note(_ENDINGS[supervisor.why])
    if plan is not None:
        maximize = [word == "maximize" for word in study.settings.direction]
        with suppress(SearchError, OSError):
            retention.sweep(
                database, plan.study_id, plan.folder, maximize, study.settings.keep_best
            )
    database.close()
    return outcome


def _supervisor(
    study: StudyFile, listener: Listener, interrupted: Callable[[], bool], new_crew: NewCrew
) -> Supervisor | Driver:
    if study.settings.cluster:
        return Driver(study, listener, interrupted)
    shares = environments(study, study.settings.workers)
    return Supervisor(study, listener, interrupted, shares, lease_seconds(), new_crew)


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
            f"The objective cannot be sent to a worker process ({describe(error)}). Create open "
            "files, locks and the like inside the function, or move it to a file."
        ) from None
    finally:
        if by_value:
            cloudpickle.unregister_pickle_by_value(module)


@contextmanager
def _catching_signals(outcome: Outcome, database: Database) -> Iterator[None]:
    def remember(number: int, frame: object) -> None:
        outcome.signal = outcome.signal or number
        database.hurry = True

    in_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main else ()
    before = {number: signal.signal(number, remember) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
