"""`torchrun -m trialwatch study.yaml`: each of torchrun's processes keeps one rank as a child.

A trial that breaks then costs only those children. Rank 0's process is the supervisor, and reaches
the others through torchrun's store.
"""

import os
import pickle
import signal
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from trialwatch._config.study_file import StudyFile
from trialwatch._core.errors import SearchError
from trialwatch._launch.messages import Hello, RankLeft
from trialwatch._launch.resources import RENDEZVOUS, environments
from trialwatch._launch.worker_processes import WorkerProcesses
from trialwatch._study.scheduling.scheduler import Plan

POLL = 0.02
# Seconds without a sign of life from a rank's process.
SILENT_AFTER_A_BREAK, SILENT = 0.4, 120.0  # until its trial is given up
GONE = 5.0  # until no new trial is begun


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and "RANK" in os.environ


def adapted(study: StudyFile) -> StudyFile:
    """torchrun decides the ranks, and their GPUs."""
    if study.settings.workers > 1 or study.settings.cluster:
        key = "cluster" if study.settings.cluster else "workers"
        study.document.refuse(
            (key,), "torchrun's processes form one worker. Remove it, or torchrun."
        )
    gpus = 0 if study.settings.gpus_per_trial == 0 else None
    changes = {"ranks": int(os.environ["WORLD_SIZE"]), "gpus_per_trial": gpus}
    return replace(study, settings=study.settings.model_copy(update=changes))


class Mailbox:
    """Queues between rank 0's process and each of the others."""

    def __init__(self) -> None:
        from torch import distributed

        store, self.rank, self.size = next(distributed.rendezvous("env://"))
        self._name = f"trialwatch/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self._name += f"/{store.add(f'{self._name}/launches/{self.rank}', 1)}"
        self._store = distributed.PrefixStore(self._name, store)
        self._sent, self._read = Counter[str](), Counter[str]()
        self._pulses: dict[int, tuple[int, float]] = {}
        self.generation = 0

    def send(self, queue: str, *message: Any) -> None:
        with suppress(RuntimeError):  # a lost store shows in `receive`
            self._store.set(f"{queue}/{self._sent[queue]}", pickle.dumps(message))  # type: ignore[arg-type]
        self._sent[queue] += 1

    def receive(self, queue: str) -> Iterator[tuple[Any, ...]]:
        try:
            while self._store.check([key := f"{queue}/{self._read[queue]}"]):
                self._read[queue] += 1
                yield pickle.loads(self._store.get(key))
        except RuntimeError:
            raise SearchError("torchrun's store is gone. Run the same command to go on.") from None

    def pulse(self) -> None:
        with suppress(RuntimeError):
            self._store.add(f"pulse/{self.rank}", 1)

    def silence(self, rank: int) -> float:
        """Seconds since that rank's process was last seen alive."""
        with suppress(RuntimeError):
            count = self._store.add(f"pulse/{rank}", 0)
            if self._pulses.get(rank, (None,))[0] != count:
                self._pulses[rank] = (count, time.monotonic())
        return time.monotonic() - self._pulses.get(rank, (0, 0.0))[1]

    def is_gone(self, rank: int) -> bool:
        while SILENT_AFTER_A_BREAK < (silence := self.silence(rank)) < GONE:
            time.sleep(POLL)
        return silence >= GONE

    def child_environment(self, environment: dict[str, str]) -> dict[str, str]:
        return environment | {RENDEZVOUS: f"{self._name}/group/{self.generation}"}

    def dismiss(self) -> None:
        """Stay until the others have heard: this process may be holding the store."""
        for rank in range(1, self.size):
            self.send(f"to/{rank}", "leave", None)
        while any(self.silence(rank) < 10 * POLL for rank in range(1, self.size)):
            time.sleep(POLL)


class SpreadProcesses(WorkerProcesses):
    """Rank 0 as a child here, and the other ranks as children of torchrun's other processes."""

    def __init__(self, mailbox: Mailbox, environment: dict[str, str], ranks: int) -> None:
        self._mailbox, self._rank_left = mailbox, False
        self._codes: dict[int, int | None] = dict.fromkeys(range(1, ranks))
        if mailbox.generation and (gone := [rank for rank in self._codes if mailbox.is_gone(rank)]):
            raise SearchError(f"The process of rank {gone[0]} is gone. Run it again to go on.")
        mailbox.generation += 1
        self._order("start", mailbox.generation)
        super().__init__(mailbox.child_environment(environment), 1)

    def _order(self, kind: str, content: Any = None) -> None:
        for rank in self._codes:
            self._mailbox.send(f"to/{rank}", kind, content)

    def tell(self, message: Any, everyone: bool = True) -> None:
        super().tell(message)
        if everyone:  # each process has read the study for itself
            self._order("tell", None if isinstance(message, Hello) else message)

    def messages(self) -> Iterator[tuple[int, Any]]:
        arrived = list(super().messages())
        for rank in self._codes:
            for generation, message in self._mailbox.receive(f"from/{rank}"):
                if generation == self._mailbox.generation and isinstance(message, int):
                    self._codes[rank] = message
                elif generation == self._mailbox.generation:
                    arrived.append((rank, message))
        self._rank_left |= any(isinstance(message, RankLeft) for _, message in arrived)
        return iter(arrived)

    def exit_codes(self) -> list[int | None]:
        limit = SILENT_AFTER_A_BREAK if self._rank_left else SILENT
        for rank, code in self._codes.items():
            if code is None and self._mailbox.silence(rank) > limit:
                self._codes[rank] = -signal.SIGKILL
        return [*super().exit_codes(), *self._codes.values()]

    def ask_to_stop(self) -> None:
        super().ask_to_stop()
        self._order("stop")
        self._codes = dict.fromkeys(self._codes, 0)  # only rank 0 has anything to write

    def kill(self) -> None:
        self._order("kill")
        super().kill()


def follow(mailbox: Mailbox, study: StudyFile, pickled: bytes) -> None:
    """The life of a process other than rank 0's."""
    child: WorkerProcesses | None = None
    try:
        while True:
            mailbox.pulse()
            for kind, content in mailbox.receive(f"to/{mailbox.rank}"):
                if kind == "leave":
                    return
                if kind == "start":
                    mailbox.generation = content
                    child = WorkerProcesses(mailbox.child_environment(environments(study, 1)[0]), 1)
                elif child and kind == "tell":
                    if isinstance(content, Plan):
                        content = replace(content, folder=study.output / content.folder.name)
                    child.tell(content or Hello(pickled, None))
                elif child and kind == "stop":
                    child.ask_to_stop()
                elif child:
                    child.kill()
                    child = None
            child = child and _report(mailbox, child)
            time.sleep(POLL)
    finally:
        if child:
            child.kill()


def _report(mailbox: Mailbox, child: WorkerProcesses) -> WorkerProcesses | None:
    (code,) = child.exit_codes()
    os.write(2, child.printed().encode())
    for _, message in child.messages():
        mailbox.send(f"from/{mailbox.rank}", mailbox.generation, message)
    if code is None:
        return child
    mailbox.send(f"from/{mailbox.rank}", mailbox.generation, code)
    child.kill()
    return None
