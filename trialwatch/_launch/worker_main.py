"""Where a worker's process starts."""

import gc
import os
import pickle
import signal
import sys
import warnings
from multiprocessing.connection import Connection

import optuna

from trialwatch._config import packing as sources
from trialwatch._core.errors import InputError, Interrupted, SearchError, outage
from trialwatch._launch import resources_process_group as process_group
from trialwatch._launch.isolation import OwnProcess
from trialwatch._launch.isolation_spawning import send_by_value
from trialwatch._launch.messages import Ending, Fatal, Hello, Note, Order, Ready
from trialwatch._launch.trial_runner import TrialRunner
from trialwatch._launch.worker import Worker
from trialwatch._objectives.prepare import prepare
from trialwatch._storage.database import Database
from trialwatch._storage.worker_storage import WorkerStorage
from trialwatch._study.scheduling.scheduler import Plan

USUAL_THRESHOLD = 700  # Python's, for collecting garbage


def main(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    channel = Connection(descriptor)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
    process = OwnProcess(lambda text: channel.send(Note(text)))
    try:
        channel.send(_serve(channel, process))
    except InputError as error:
        channel.send(Fatal(str(error), bad_input=True))
    except (Interrupted, KeyboardInterrupt):
        if process.signal == signal.SIGTERM:
            sys.exit(128 + signal.SIGTERM)
        channel.send(Ending.SIGINT)
    except (SearchError, OSError) as error:
        channel.send(Fatal(outage(error) or str(error)))
    process.signal = process.signal or signal.SIGTERM  # on its way out already


def _serve(channel: Connection, process: OwnProcess) -> Ending:
    hello: Hello = channel.recv()
    sources.adopt()
    send_by_value()
    try:
        study = pickle.loads(hello.pickled_study)
    except Exception as error:
        raise InputError(f"A worker could not load the objective: {error!r}") from None
    process_group.join()
    prepared = prepare(study)
    gc.freeze()  # what the imports made lives on, and would slow every later collection
    gc.set_threshold(USUAL_THRESHOLD)
    channel.send(Ready(prepared.definition))
    if not isinstance(plan := channel.recv(), Plan):
        return Ending.DONE
    runner = TrialRunner(prepared.objective, study.settings, plan, process, channel)
    if runner.ranks.rank or hello.owner is None:
        runner.follow()
        return Ending.DONE
    storage = WorkerStorage(Database(study.location), plan.study_id, hello.owner)
    worker = Worker(runner, prepared.strategy, storage)
    ending = worker.work()
    runner.ranks.share(Order.STOP)
    return ending
