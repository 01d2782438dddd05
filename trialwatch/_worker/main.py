"""Where a worker's process starts."""

import gc
import os
import pickle
import signal
import sys
import warnings
from contextlib import suppress
from multiprocessing.connection import Connection

import optuna

from trialwatch._config import sources
from trialwatch._errors import (
    DatabaseError,
    InputError,
    Interrupted,
    LeaseLost,
    SearchError,
    outage,
)
from trialwatch._objectives.prepare import prepare
from trialwatch._worker import process_group
from trialwatch._worker.messages import Fatal, Finished, Note, Plan, Ready, Refused
from trialwatch._worker.process import Process
from trialwatch._worker.trial_runner import Seat


def main(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    channel = Connection(descriptor)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
    process = Process(lambda text: channel.send(Note(text)))
    try:
        channel.send(Finished(_serve(channel, process)))
    except InputError as error:
        channel.send(Refused(str(error)))
    except (Interrupted, KeyboardInterrupt):
        if process.signal == signal.SIGTERM:
            sys.exit(128 + signal.SIGTERM)
        channel.send(Finished("SIGINT"))
    except (SearchError, OSError) as error:
        channel.send(Fatal(outage(error) or str(error)))
    process.signal = process.signal or signal.SIGTERM  # on its way out already


def _serve(channel: Connection, process: Process) -> str:
    pickled, owner = channel.recv()
    sources.adopt()
    try:
        study = pickle.loads(pickled)
    except Exception as error:
        raise InputError(f"A worker could not load the objective: {error!r}") from None
    process_group.join()
    prepared = prepare(study)
    channel.send(Ready(prepared.findings))
    from trialwatch._worker.worker import Worker  # now, while the supervisor opens the study

    if not isinstance(plan := channel.recv(), Plan):
        return "DONE"
    seat = Seat(study, prepared, plan, process, channel)
    if seat.ranks.rank:
        seat.follow()
        return "DONE"
    worker = Worker(seat, owner)
    gc.freeze()  # what the imports made lives on, and would slow every later collection
    try:
        why = worker.work()
    except Interrupted:
        worker.storage.database.hurry = True
        with suppress(LeaseLost, DatabaseError):
            worker.storage.commit(now=True)
        raise
    finally:
        worker.storage.let_go()
        worker.storage.database.close()
    seat.ranks.share(None)
    return why
