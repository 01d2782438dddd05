"""Runs one worker across torchrun's processes: `torchrun ... -m trialwatch study.yaml`.

torchrun ends the whole job when one of its processes dies. So those processes do not train. Each
keeps one rank of the worker as a child, and a trial that breaks costs only those children:

    torchrun's process 0                          torchrun's process 1, 2, ...
    Supervisor, TorchrunProcesses  <- Mailbox ->  follow_rank_0
        child: the worker's rank 0                    child: the worker's rank 1, 2, ...

The `Mailbox` is a set of queues in torchrun's own key-value store. Each time that the worker is
replaced, its children are of a new *generation*, and what an older one has sent is dropped.
"""

import enum
import os
import pickle
import signal
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from trialwatch._config.study_file import StudyFile
from trialwatch._core.errors import SearchError
from trialwatch._launch.messages import FromWorker, Hello, Order, RankLeft, ToWorker
from trialwatch._launch.resources import RENDEZVOUS_VARIABLE, worker_environments
from trialwatch._launch.worker_processes import WorkerProcesses
from trialwatch._study.scheduling.scheduler import Plan

# How often a process reads its queue and sends a heartbeat.
POLL_SECONDS = 0.02
# The seconds without a heartbeat after which another of torchrun's processes is taken for
# - lost, so that its trial is given up. This is long, as a busy node may be slow.
LOST_AFTER = 120.0
# - lost, once a rank has left its trial, for which a lost node is a likely cause. This must be less
#   than the supervisor's `LAST_WRITE_SECONDS`, or the trial fails when it should resume.
SUSPECT_AFTER = 0.4
# - gone for good, so that no new worker is started.
GONE_AFTER = 5.0
# - having exited, once it has been told to.
EXITED_AFTER = 10 * POLL_SECONDS


@dataclass(frozen=True)
class _StartChild:
    generation: int


class _Request(enum.Enum):
    """What process 0 asks of the other processes, besides `_StartChild`."""

    GREET_CHILD = enum.auto()  # with a `Hello`, for which each has read the study by itself
    TERMINATE_CHILD = enum.auto()
    KILL_CHILD = enum.auto()
    EXIT = enum.auto()


# A `Plan` or an `Order` is to be passed on to the child.
_ToFollower = _StartChild | _Request | Plan | Order


@dataclass(frozen=True)
class _ChildExited:
    code: int


class _Report(NamedTuple):
    """What another process tells process 0 of its child."""

    generation: int
    content: FromWorker | _ChildExited


class _Heartbeat(NamedTuple):
    beats: int
    first_seen: float


def is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and "RANK" in os.environ


def adapt_study(study: StudyFile) -> StudyFile:
    """Return the study with torchrun's number of ranks, whose GPUs torchrun decides too."""
    settings = study.settings
    if settings.workers > 1 or settings.cluster:
        key = "cluster" if settings.cluster else "workers"
        study.document.refuse(
            (key,), "torchrun's processes form one worker. Remove it, or torchrun."
        )
    changes = {
        "ranks": int(os.environ["WORLD_SIZE"]),
        "gpus_per_trial": 0 if settings.gpus_per_trial == 0 else None,
    }
    return replace(study, settings=settings.model_copy(update=changes))


class Mailbox:
    """Carries messages and heartbeats between torchrun's process 0 and each of the others.

    The store raises `RuntimeError` once it is gone. Only reading a queue reports that.
    """

    def __init__(self) -> None:
        from torch import distributed

        store, self.rank, self._world_size = next(distributed.rendezvous("env://"))
        # The store outlives a restart by torchrun, and a script may launch several times.
        restart = f"trialwatch/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        launch_number = store.add(f"{restart}/launches/{self.rank}", 1)
        self._prefix = f"{restart}/{launch_number}"
        self._store = distributed.PrefixStore(self._prefix, store)
        self._n_sent = Counter[str]()  # by queue
        self._n_read = Counter[str]()
        self._heartbeats: dict[int, _Heartbeat] = {}  # the latest of each rank
        self.generation = 0

    @property
    def other_ranks(self) -> range:
        return range(1, self._world_size)

    def send_to_other_ranks(self, message: _ToFollower) -> None:
        for rank in self.other_ranks:
            self._put(f"to/{rank}", message)

    def receive_from_rank_0(self) -> Iterator[_ToFollower]:
        return self._take_all(f"to/{self.rank}")

    def send_to_rank_0(self, content: FromWorker | _ChildExited) -> None:
        self._put(f"from/{self.rank}", _Report(self.generation, content))

    def receive_from(self, rank: int) -> Iterator[FromWorker | _ChildExited]:
        """Yield what has come from the present generation's child on that rank."""
        for report in self._take_all(f"from/{rank}"):
            if report.generation == self.generation:
                yield report.content

    def send_heartbeat(self) -> None:
        with suppress(RuntimeError):
            self._store.add(f"pulse/{self.rank}", 1)

    def seconds_silent(self, rank: int) -> float:
        """The time since a new heartbeat of that rank's process was last seen."""
        latest = self._heartbeats.get(rank)
        with suppress(RuntimeError):
            beats = self._store.add(f"pulse/{rank}", 0)
            if latest is None or latest.beats != beats:
                latest = _Heartbeat(beats, time.monotonic())
                self._heartbeats[rank] = latest
        if latest is None:
            return float("inf")
        return time.monotonic() - latest.first_seen

    def is_gone(self, rank: int) -> bool:
        """Whether that rank's process is gone for good. While it is in doubt, this waits."""
        while True:
            silence = self.seconds_silent(rank)
            if silence <= SUSPECT_AFTER:
                return False
            if silence >= GONE_AFTER:
                return True
            time.sleep(POLL_SECONDS)

    def child_environment(self, environment: dict[str, str]) -> dict[str, str]:
        """Add the place in the store where the children of this generation find each other."""
        return environment | {RENDEZVOUS_VARIABLE: f"{self._prefix}/group/{self.generation}"}

    def dismiss_other_ranks(self) -> None:
        """Tell the other processes to exit, and wait for that: this one may host the store."""
        self.send_to_other_ranks(_Request.EXIT)
        while any(self.seconds_silent(rank) < EXITED_AFTER for rank in self.other_ranks):
            time.sleep(POLL_SECONDS)

    def _put(self, queue: str, message: _ToFollower | _Report) -> None:
        with suppress(RuntimeError):
            self._store.set(f"{queue}/{self._n_sent[queue]}", pickle.dumps(message))  # type: ignore[arg-type]
        self._n_sent[queue] += 1

    def _take_all(self, queue: str) -> Iterator[Any]:
        """Yield the messages that have come since the last call. It never waits for one."""
        try:
            while True:
                key = f"{queue}/{self._n_read[queue]}"
                if not self._store.check([key]):
                    return
                self._n_read[queue] += 1
                yield pickle.loads(self._store.get(key))
        except RuntimeError:
            raise SearchError("torchrun's store is gone. Run the same command to go on.") from None


class TorchrunProcesses(WorkerProcesses):
    """A worker whose rank 0 is a child here, and whose other ranks are reached by the `Mailbox`."""

    def __init__(self, mailbox: Mailbox, environment: dict[str, str], ranks: int) -> None:
        self._mailbox = mailbox
        self._has_lost_a_rank = False
        self._remote_exit_codes: dict[int, int | None] = dict.fromkeys(range(1, ranks))
        is_replacement = mailbox.generation > 0
        for rank in mailbox.other_ranks:
            if is_replacement and mailbox.is_gone(rank):
                raise SearchError(f"The process of rank {rank} is gone. Run it again to go on.")
        mailbox.generation += 1
        mailbox.send_to_other_ranks(_StartChild(mailbox.generation))
        super().__init__(mailbox.child_environment(environment), ranks=1)

    def send(self, message: ToWorker) -> None:
        super().send(message)
        if isinstance(message, Hello):
            self._mailbox.send_to_other_ranks(_Request.GREET_CHILD)
        else:
            self._mailbox.send_to_other_ranks(message)

    def receive(self) -> Iterator[tuple[int, FromWorker]]:
        arrived = list(super().receive())
        for rank in self._mailbox.other_ranks:
            for content in self._mailbox.receive_from(rank):
                if isinstance(content, _ChildExited):
                    self._remote_exit_codes[rank] = content.code
                else:
                    arrived.append((rank, content))
        if any(isinstance(message, RankLeft) for _, message in arrived):
            self._has_lost_a_rank = True
        return iter(arrived)

    def exit_codes(self) -> list[int | None]:
        """A rank whose process has gone silent counts as killed, so its trial resumes."""
        limit = SUSPECT_AFTER if self._has_lost_a_rank else LOST_AFTER
        for rank, code in self._remote_exit_codes.items():
            if code is None and self._mailbox.seconds_silent(rank) > limit:
                self._remote_exit_codes[rank] = -signal.SIGKILL
        return [*super().exit_codes(), *self._remote_exit_codes.values()]

    def terminate(self) -> None:
        super().terminate()
        self._mailbox.send_to_other_ranks(_Request.TERMINATE_CHILD)
        # Only rank 0 has anything to write, so nobody need wait for the others.
        self._remote_exit_codes = dict.fromkeys(self._remote_exit_codes, 0)

    def kill(self) -> None:
        self._mailbox.send_to_other_ranks(_Request.KILL_CHILD)
        super().kill()


def follow_rank_0(mailbox: Mailbox, study: StudyFile, pickled_study: bytes) -> None:
    """In any of torchrun's processes but the first: do what that one asks, until it is done."""
    follower = _Follower(mailbox, study, pickled_study)
    try:
        while True:
            mailbox.send_heartbeat()
            for message in mailbox.receive_from_rank_0():
                if message is _Request.EXIT:
                    return
                follower.handle(message)
            follower.report()
            time.sleep(POLL_SECONDS)
    finally:
        follower.kill_child()


class _Follower:
    """Keeps one rank of the worker as a child, on behalf of the supervisor in process 0."""

    def __init__(self, mailbox: Mailbox, study: StudyFile, pickled_study: bytes) -> None:
        self._mailbox = mailbox
        self._study = study
        self._pickled_study = pickled_study
        self._child: WorkerProcesses | None = None

    def handle(self, message: _ToFollower) -> None:
        """Act on a message from process 0."""
        if isinstance(message, _StartChild):
            self._mailbox.generation = message.generation
            (environment,) = worker_environments(self._study, workers=1)
            self._child = WorkerProcesses(self._mailbox.child_environment(environment), ranks=1)
            return
        if self._child is None:  # it has exited already
            return
        match message:
            case _Request.GREET_CHILD:
                self._child.send(Hello(self._pickled_study, owner=None))
            case Plan():  # the study's folder may have another path on this host
                self._child.send(replace(message, folder=self._study.output / message.folder.name))
            case Order():
                self._child.send(message)
            case _Request.TERMINATE_CHILD:
                self._child.terminate()
            case _Request.KILL_CHILD:
                self.kill_child()

    def report(self) -> None:
        """Show what the child has printed, and tell process 0 of its messages and its exit."""
        if self._child is None:
            return
        (code,) = self._child.exit_codes()  # first, so that all that a dead child sent is read
        os.write(2, self._child.read_output().encode())
        for _, message in self._child.receive():
            self._mailbox.send_to_rank_0(message)
        if code is not None:
            self._mailbox.send_to_rank_0(_ChildExited(code))
            self.kill_child()

    def kill_child(self) -> None:
        """Kill the child and all that it has started."""
        if self._child is not None:
            self._child.kill()
            self._child = None
