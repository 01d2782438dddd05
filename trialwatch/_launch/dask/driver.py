"""Stands in for the supervisor on the launching host: one Dask task for each worker."""

import os
import queue
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from math import inf
from typing import Any

from trialwatch._config import packing
from trialwatch._config.document import Document
from trialwatch._config.settings import Settings
from trialwatch._config.space import Space
from trialwatch._config.study_file import Definition, StudyFile
from trialwatch._core.errors import SearchError, describe_error
from trialwatch._launch.backend import LaunchMonitor
from trialwatch._launch.dask.cluster import Renewal, connect
from trialwatch._launch.messages import Ending
from trialwatch._launch.supervisor import GRACE, TICK
from trialwatch._storage.database import Database
from trialwatch._storage.leases import lease_seconds
from trialwatch._study.scheduling.scheduler import Plan

PATIENT = 10.0  # seconds without a Dask worker before that is said
_FOR_A_SUPERVISOR = ("ranks", "gpus_per_trial", "trial_timeout", "max_failures")


class Driver:
    def __init__(self, study: StudyFile, pickled_study: bytes, monitor: LaunchMonitor) -> None:
        self._study, self._pickled, self._monitor = study, pickled_study, monitor
        self._listener, self._interrupted = monitor.listener, monitor.interrupted
        self._stack = ExitStack()
        self._events: queue.SimpleQueue[tuple[str, str]] = queue.SimpleQueue()
        self._futures: list[Any] = []
        self._at_work: set[str] = set()
        self._client: Any = None

    def start(self) -> Definition | None:
        """The objective is imported on the cluster: this host need not be able to."""
        lease, study = lease_seconds(), self._study
        self._client = connect(study, self._stack, self._interrupted)
        from trialwatch._launch.dask.task import Job

        self._renewal = Renewal(self._client)
        kept: dict[str, Any] = {key: getattr(study.settings, key) for key in _FOR_A_SUPERVISOR}
        settings, document = Settings.model_construct(**kept), Document({}, "the study")
        bare = replace(study, settings=settings, document=document, space=Space())
        topic = f"trialwatch-{os.urandom(6).hex()}"
        packed = packing.pack(study)
        packed.files |= packing.configs_named_by(study)
        self._job = Job(bare, self._pickled, packed, topic, lease)
        self._client.subscribe_topic(topic, lambda event: self._events.put(event[1]))
        self._submit(None)
        started, definition = time.monotonic(), None
        while definition is None and not self._interrupted():
            definition = self._step(None)
            if not self._at_work and time.monotonic() - started > PATIENT:
                self._monitor.note_once("Waiting for a free Dask worker.")
            if not self._at_work and time.monotonic() - started > (study.settings.timeout or inf):
                raise SearchError("No Dask worker came free within `timeout`.")
        return definition

    def run(self, plan: Plan, database: Database) -> Ending | None:
        """A worker ends only when no trial is left or running, so the first speaks for all."""
        for _ in range(self._study.settings.workers):
            self._submit(plan)
        end = time.monotonic() + (self._study.settings.timeout or inf)
        ending = None
        while ending is None and not self._interrupted():
            ending = Ending.TIMEOUT if time.monotonic() >= end else self._step(plan)
            self._listener.tick()
            if time.monotonic() - self._renewal.had_workers > PATIENT:
                self._monitor.note_once("The cluster has no Dask worker left. Waiting for one.")
        return ending

    def stop(self) -> None:
        with self._stack:
            if self._futures and self._client.status == "running":
                with suppress(OSError):
                    self._client.cancel(self._futures)
                end = time.monotonic() + GRACE + 2
                self._hear()
                while self._at_work and time.monotonic() < end:  # a lost host never answers
                    self._hear()

    def _submit(self, plan: Plan | None) -> None:
        from trialwatch._launch.dask.task import serve

        key = f"trialwatch-{os.urandom(8).hex()}"
        self._futures.append(self._client.submit(serve, self._job, plan, key=key))

    def _step(self, plan: Plan | None) -> Any:
        """What a task that has ended returned. One that was cut off is submitted again."""
        from distributed import KilledWorker

        self._hear()
        with suppress(OSError):  # a lost scheduler shows in the futures
            self._renewal.tick()
        for future in [future for future in self._futures if future.done()]:
            self._futures.remove(future)
            try:
                result = future.result()
            except KilledWorker:
                result = None
            except Exception as error:
                raise SearchError(
                    f"Dask could not run a worker ({describe_error(error)}). Is the scheduler up, "
                    "and this version of trialwatch installed on every host?"
                ) from None
            if isinstance(result, Exception):
                raise result if plan is None else SearchError(str(result))
            if result is Ending.EDITED and self._futures:  # the others finish their trials
                self._monitor.note_once(result.value)
                continue
            if result is not None:
                return result
            self._submit(plan)
        return None

    def _hear(self) -> None:
        with suppress(queue.Empty):
            wait = TICK
            while True:
                kind, text = self._events.get(timeout=wait)
                wait = 0
                {
                    "began": self._at_work.add,
                    "ended": self._at_work.discard,
                    "note": self._monitor.note_once,
                    "printed": self._listener.printed,
                }[kind](text)
