"""Checks the `cluster` key, and connects to what it names."""

import importlib.util
import inspect
import ipaddress
import logging
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.machinery import ModuleSpec
from typing import Any

from trialwatch._config import imports
from trialwatch._config.study_file import StudyFile
from trialwatch._core.errors import InputError, SearchError, describe_error
from trialwatch._core.text import did_you_mean

NEEDS_POSTGRES = (
    "workers on other hosts cannot share a SQLite file, as its locks do not hold over a network. "
    "Set `storage` to PostgreSQL."
)
CONNECT_TRIES, CONNECT_WAIT = 6, 5
_NO_PAGES = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
_NO_ROUTES: dict[str, Any] = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
}


def checked_cluster(study: StudyFile) -> Any:
    """The scheduler's address, or the class to call. Nothing is started."""
    (name, options), refuse = study.settings.cluster, study.document.refuse  # type: ignore[misc]
    if importlib.util.find_spec("distributed") is None:
        refuse(("cluster",), "it needs Dask: pip install distributed")
    if isinstance(name, str) and ("://" in name or name.rpartition(":")[2].isdecimal()):
        if options:
            refuse(("cluster",), "a scheduler's address takes no options.")
        host = name.rpartition("://")[2].rpartition(":")[0].strip("[]")
        named, local = name, _is_loopback(host)
    else:
        if isinstance(name, str) and ":" not in name:
            refuse(("cluster",), "write tcp://host:8786, or a class: distributed:LocalCluster.")
        named = imports.resolve(name, study, ("cluster",))
        if not isinstance(named, type) or not hasattr(named, "scale"):
            refuse(("cluster",), "it must name a Dask cluster class: distributed:LocalCluster.")
        if local := _is_local_cluster(named):
            _check_local_options(named, options, study)
    if not local and not isinstance(study.location, str):
        refuse(("cluster",), NEEDS_POSTGRES)
    return named


def _check_local_options(kind: type, options: dict[str, Any], study: StudyFile) -> None:
    """What LocalCluster does not know it hands to its workers, which then fail to start."""
    from distributed import LocalCluster, Nanny, Worker

    takers = (kind, LocalCluster, Nanny, Worker)
    accepted = {name for taker in takers for name in inspect.signature(taker).parameters}
    for option, value in options.items():
        keys = ("cluster", option)
        if option not in accepted:
            study.document.refuse(keys, f"no such option. {did_you_mean(option, accepted)}")
        if option in ("n_workers", "threads_per_worker") and (type(value) is not int or value < 1):
            study.document.refuse(keys, "it must be a whole number, 1 or more.")


def connect(study: StudyFile, stack: ExitStack, give_up: Callable[[], bool]) -> Any:
    """A Dask client. `stack` closes it, and a cluster that was started for it."""
    target = checked_cluster(study)
    import dask
    import distributed

    try:
        if not isinstance(target, str):
            stack.enter_context(dask.config.set(_NO_ROUTES if not _wants_pages(study) else {}))
            stack.enter_context(_main_not_imported_again())
            target = stack.enter_context(_started(target, study))
        for tries_left in reversed(range(CONNECT_TRIES)):  # in short tries, to hear Ctrl-C
            try:
                client = distributed.Client(target, timeout=CONNECT_WAIT, set_as_default=False)
                return stack.enter_context(client)
            except OSError:
                if give_up() or not tries_left:
                    raise
    except (TypeError, ValueError) as error:
        raise InputError(study.document.describe(("cluster",), describe_error(error))) from None
    except (OSError, RuntimeError) as error:
        cause = describe_error(error.__cause__ or error)
        raise SearchError(f"The Dask cluster cannot be reached or started: {cause}") from None


def _started(kind: type, study: StudyFile) -> Any:
    options, workers = study.settings.cluster[1], study.settings.workers  # type: ignore[index]
    pages = {} if _wants_pages(study) else _NO_PAGES
    if not _is_local_cluster(kind):
        if "scheduler_options" in inspect.signature(kind).parameters:
            options = options | {"scheduler_options": pages | options.get("scheduler_options", {})}
        cluster = kind(**options)
        if "n_workers" not in options:
            cluster.scale(workers)
        return cluster
    size = options.get("n_workers") or workers
    usual = {"n_workers": size, "threads_per_worker": -(-workers // size), "protocol": "tcp://"}
    usual |= {"silence_logs": logging.ERROR}
    options = options | {"scheduler_kwargs": pages | options.get("scheduler_kwargs", {})}
    usual |= {} if "interface" in options else {"host": "127.0.0.1"}
    usual |= {"protocol": None} if options.get("security") else {}
    with _children_ignore_ctrl_c():
        return kind(**usual | options)


def _wants_pages(study: StudyFile) -> bool:
    options = study.settings.cluster[1]  # type: ignore[index]
    places = [options, options.get("scheduler_options"), options.get("scheduler_kwargs")]
    return any(isinstance(place, dict) and place.get("dashboard_address") for place in places)


def _is_local_cluster(kind: type) -> bool:
    from distributed import LocalCluster

    return issubclass(kind, LocalCluster)


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


@contextmanager
def _main_not_imported_again() -> Iterator[None]:
    """Dask spawns processes, each of which would run a script that has no main guard."""
    main = sys.modules["__main__"]
    spec, main.__spec__ = getattr(main, "__spec__", None), ModuleSpec("__main__", None)
    try:
        yield
    finally:
        main.__spec__ = spec


@contextmanager
def _children_ignore_ctrl_c() -> Iterator[None]:
    """So that we can stop their trials in good order."""
    with ExitStack() as stack:
        with suppress(ValueError):  # not in the main thread
            stack.callback(
                signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.SIG_IGN)
            )
        yield


# Replaces a cluster's jobs when they end, as at a time limit. Dask's `scale` does not.

LOOK_EVERY, GONE_AFTER = 1.0, 5.0  # seconds; a nanny brings its worker back sooner


class Renewal:
    def __init__(self, client: Any) -> None:
        self._client, self._cluster = client, client.cluster
        self._seen: dict[Any, float] = {}  # when each job last had a worker
        self._looked = self.had_workers = time.monotonic()

    def tick(self) -> None:
        if (now := time.monotonic()) - self._looked < LOOK_EVERY:
            return
        self._looked = now
        if self._client.status == "running" and self._client.nthreads():
            self.had_workers = now
        if (jobs := getattr(self._cluster, "worker_spec", None)) is None:
            return  # it is not ours, or it has an operator that does this
        names = {
            str(each["name"]) for each in list(self._cluster.scheduler_info["workers"].values())
        }
        for job, spec in list(jobs.items()):
            if names & {f"{job}{suffix}" for suffix in spec.get("group", [""])}:
                self._seen[job] = now
            elif now - self._seen.get(job, now) > GONE_AFTER:
                jobs.update(self._cluster.new_worker_spec())  # first, or it gets the same name
                del self._seen[job], jobs[job]
                self._cluster.scale(len(self._cluster.plan))
