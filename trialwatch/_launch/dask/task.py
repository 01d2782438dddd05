"""What runs inside a Dask worker: a supervisor with one ordinary worker under it."""

import fcntl
import itertools
import os
import socket
import tempfile
import zlib
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from distributed import get_worker

from trialwatch._config.packing import Sources
from trialwatch._config.study_file import Definition, StudyFile
from trialwatch._core.errors import InputError, SearchError, describe_error, outage_cause
from trialwatch._launch.backend import LaunchMonitor
from trialwatch._launch.dask.cluster import NEEDS_POSTGRES
from trialwatch._launch.messages import Ending
from trialwatch._launch.resources import environment_of_slot
from trialwatch._launch.supervisor import Supervisor
from trialwatch._storage.database import Database
from trialwatch._study.open import make_folders
from trialwatch._study.scheduling.scheduler import Plan


@dataclass(repr=False)  # Dask logs a task's arguments, and these may hold a password
class Job:
    study: StudyFile  # without the user's objects, which only the worker's process loads
    pickled: bytes
    sources: Sources
    topic: str
    lease: float
    host: str = field(default_factory=socket.gethostname)


class _Relay:
    """Passes a supervisor's words on to the launching host."""

    def __init__(self, topic: str) -> None:
        self.worker, self._topic = get_worker(), topic

    def send(self, kind: str, text: str) -> None:
        self.worker.log_event(self._topic, [kind, text])

    def note(self, text: str) -> None:
        self.send("note", text)

    def printed(self, text: str) -> None:
        self.send("printed", text)

    def tick(self) -> None:
        pass


def serve(job: Job, plan: Plan | None) -> Definition | Ending | Exception | None:
    """With no plan, return the definition; else why the work ended. An error is returned too."""
    relay, name = _Relay(job.topic), os.urandom(6).hex()
    task = relay.worker.state.tasks[relay.worker.get_current_task()]

    def unwanted() -> bool:  # the launch has cancelled it or is gone, or this host is going
        return task.state == "cancelled" or relay.worker.status.name not in ("running", "paused")

    relay.send("began", name)
    try:
        with ExitStack() as stack:
            if not isinstance(job.study.location, str) and socket.gethostname() != job.host:
                raise InputError(f"cluster: {NEEDS_POSTGRES}")
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="trialwatch-")))
            environment = environment_of_slot(job.study, _free_slot(job.topic, stack))
            environment |= job.sources.unpack(scratch)
            monitor = LaunchMonitor(relay, unwanted, job.study.settings.max_failures)
            supervisor = Supervisor(
                job.study.settings, job.pickled, monitor, [environment], job.lease
            )
            database = stack.enter_context(closing(Database(job.study.location)))
            stack.callback(supervisor.stop)
            definition = supervisor.start()
            if plan is None or definition is None:
                return definition
            return supervisor.run(make_folders(plan), database)
    except InputError as error:
        return InputError(str(error))
    except Exception as error:
        cause = outage_cause(error) or (
            str(error) if isinstance(error, SearchError) else describe_error(error)
        )
        return SearchError(f"On {socket.gethostname()}: {cause}")
    finally:
        relay.send("ended", name)


def _free_slot(launch: str, stack: ExitStack) -> int:
    """This task's place among those of the launch that see the same GPUs on this host."""
    devices = [os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "SLURM_JOB_ID")]
    stem = f"{tempfile.gettempdir()}/{launch}-{zlib.crc32(repr(devices).encode())}"
    for slot in itertools.count():
        lock = stack.enter_context(open(f"{stem}-{slot}", "a"))  # noqa: SIM115
        with suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            stack.callback(Path(lock.name).unlink, missing_ok=True)
            break
    return slot
