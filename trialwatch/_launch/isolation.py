"""A worker's hold on its process: its output, its signals and its memory."""

import faulthandler
import gc
import os
import re
import signal
import sys
import sysconfig
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from types import FunctionType
from typing import Any

import cloudpickle
import psutil

from trialwatch._core.errors import Interrupted, Notice, TrialTimeout, is_out_of_memory
from trialwatch._core.libraries import PACKAGE_FOLDER
from trialwatch._run.distributed import refuse_relaunching

# What a trial leaves behind in its worker's process. What cannot be cleared ends the worker.

# Libraries start these once, and keep them for later calls.
_KEPT = re.compile("resource_tracker|forkserver|loky|compile_worker|torch_shm_manager|wandb")
_KEPT_THREADS = ("ThreadPoolExecutor", "ExecutorManagerThread")


class Leftovers:
    def __init__(self) -> None:
        """What the imports have started belongs to no trial."""
        self._folder, self._before = os.getcwd(), _running()

    def clear(self, failure: str | None) -> bool:
        """Return whether the process is fit for another trial."""
        if failure and (is_out_of_memory(failure) or "Too many open files" in failure):
            return False  # perhaps for what earlier trials leaked
        with suppress(OSError):
            os.chdir(self._folder)
        torch = sys.modules.get("torch")
        on_gpu = torch is not None and torch.cuda.is_initialized()
        if failure or on_gpu or _running() - self._before:
            gc.collect()  # a DataLoader's workers end with it
        if torch is not None and on_gpu:
            try:
                torch.cuda.synchronize()
                torch.cuda.empty_cache()
            except RuntimeError:  # the trial has spoilt the CUDA context
                return False
        return not _running() - self._before


def _running() -> set[object]:
    found: set[object] = {
        thread
        for thread in threading.enumerate()
        if not thread.daemon and not thread.name.startswith(_KEPT_THREADS)
    }
    with suppress(ChildProcessError):
        if hasattr(os, "waitid"):  # it raises if there is no child, far sooner than psutil can tell
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        for child in psutil.Process().children():
            with suppress(psutil.Error):
                if child.status() != psutil.STATUS_ZOMBIE and not _KEPT.search(
                    str(child.cmdline())
                ):
                    found.add(child)
    return found


_HANDLED = (signal.SIGINT, signal.SIGTERM, signal.SIGALRM)


class SharedProcess:
    """One that the worker shares with its launch: only what Python prints is caught."""

    signal: int | None = None  # the one that asked it to stop
    timed_out = False

    def __init__(self, notify: Callable[[str], None]) -> None:
        self._notify = notify

    @contextmanager
    def writing_to(self, log: Path) -> Iterator[None]:
        with (
            log.open("a", buffering=1, errors="backslashreplace") as file,
            redirect_stdout(file),
            redirect_stderr(file),
            warnings.catch_warnings(),
        ):
            self._pass_notices_on()
            yield

    @contextmanager
    def limited_to(self, seconds: float | None) -> Iterator[None]:
        yield

    def set_clock(self, seconds: float) -> float:
        """Return the seconds that were left of the limit. 0 stops the clock."""
        return 0

    def hears_sigterm(self) -> bool:
        return True

    def die_of(self, number: int) -> None:
        raise Interrupted

    def tidy_up(self, failure: str | None) -> bool:
        """Give back what the last trial held. False if the process is unfit for another."""
        return True

    def _pass_notices_on(self) -> None:
        show = warnings.showwarning

        def pass_on(message: Any, category: type[Warning], *rest: Any, **named: Any) -> None:
            if issubclass(category, Notice):
                print(f"warning: {message}", file=sys.stderr)
                self._notify(str(message))
            else:
                show(message, category, *rest, **named)

        warnings.showwarning = pass_on
        warnings.simplefilter("always", Notice)


class OwnProcess(SharedProcess):
    def __init__(self, notify: Callable[[str], None]) -> None:
        super().__init__(notify)
        self._timing = False
        self._own_output = os.dup(2)
        self._leftovers: Leftovers | None = None
        faulthandler.enable()  # so that a segmentation fault leaves a traceback
        for stream in (sys.stdout, sys.stderr):
            stream.reconfigure(line_buffering=True, errors="backslashreplace")  # type: ignore[union-attr]
        self._listen()
        os.register_at_fork(after_in_child=_default_signals)
        self._pass_notices_on()

    @contextmanager
    def writing_to(self, log: Path) -> Iterator[None]:
        """By file descriptor, so that C code and child processes are caught too."""
        descriptor = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        _redirect(descriptor)
        os.close(descriptor)
        try:
            yield
        finally:
            _redirect(self._own_output)

    @contextmanager
    def limited_to(self, seconds: float | None) -> Iterator[None]:
        self._listen()  # an earlier trial's framework may have taken the signals
        self._leftovers = self._leftovers or Leftovers()
        self.timed_out = False
        if seconds:
            self._timing = True
            signal.setitimer(signal.ITIMER_REAL, seconds)
        try:
            yield
        finally:
            if seconds:
                self._timing = False
                signal.setitimer(signal.ITIMER_REAL, 0)

    def hears_sigterm(self) -> bool:
        return bool(signal.getsignal(signal.SIGTERM) == self._on_signal)

    def set_clock(self, seconds: float) -> float:
        return signal.setitimer(signal.ITIMER_REAL, seconds)[0]

    def die_of(self, number: int) -> None:
        _default_signals()
        os.kill(os.getpid(), number)

    def tidy_up(self, failure: str | None) -> bool:
        # The timer's exception may have struck anywhere, in the storage too.
        return not self.timed_out and (self._leftovers is None or self._leftovers.clear(failure))

    def _listen(self) -> None:
        for number in _HANDLED:
            signal.signal(number, self._on_signal)

    def _on_signal(self, number: int, frame: object) -> None:
        if number == signal.SIGALRM:
            if self._timing:
                self.timed_out = True
                raise TrialTimeout("the trial ran past trial_timeout")
        elif self.signal is None:
            self.signal = number
            raise Interrupted


def _redirect(descriptor: int) -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)


def _default_signals() -> None:
    with suppress(ValueError):  # forked from another thread
        for number in _HANDLED:
            signal.signal(number, signal.SIG_DFL)


# What a trial changes in torch for its whole process, and that would slow the next.


@contextmanager
def fresh_torch() -> Iterator[None]:
    if sys.modules.keys() & {"lightning", "lightning_fabric"}:
        refuse_relaunching()
    # torch.compile gives up on a function after 8 variants, and each trial's model is one.
    if (dynamo := sys.modules.get("torch._dynamo.utils")) and any(dynamo.counters.values()):
        sys.modules["torch"].compiler.reset()
    before, imported = _switches(), len(sys.modules)
    try:
        yield
    finally:
        if before and before != _switches() and not _imported_own_code(imported):
            torch, (threads, anomalies, deterministic, warn_only, gradients) = (
                sys.modules["torch"],
                before,
            )
            torch.set_num_threads(threads)
            torch.set_anomaly_enabled(anomalies)
            torch.set_grad_enabled(gradients)
            if deterministic != torch.are_deterministic_algorithms_enabled():
                torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)


def _switches() -> tuple[Any, ...]:
    if not hasattr(torch := sys.modules.get("torch"), "get_num_threads") or torch is None:
        return ()
    return (
        torch.get_num_threads(),
        torch.is_anomaly_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        torch.is_grad_enabled(),
    )


def _imported_own_code(since: int) -> bool:
    """What that set while it was imported is meant for every trial, and is not set again."""
    libraries = (*sysconfig.get_paths().values(), PACKAGE_FOLDER)
    files = [
        getattr(module, "__dict__", {}).get("__file__")
        for module in list(sys.modules.values())[since:]
    ]
    return any(file and not str(file).startswith(libraries) for file in files)


# Lets what a script or a notebook defines reach DataLoader workers that are spawned.
#
# It came here by value, so they cannot import it by its name.


def send_by_value() -> None:
    ForkingPickler.reducer_override = _reduce  # type: ignore[method-assign]


def _reduce(pickler: object, thing: Any) -> Any:
    if isinstance(thing, (type, FunctionType)) and isinstance(module := thing.__module__, str):
        registered = module in cloudpickle.list_registry_pickle_by_value()
        if module == "__main__" or module not in sys.modules or registered:
            return _load, (cloudpickle.dumps(thing),)
    return NotImplemented


def _load(pickled: bytes) -> Any:
    send_by_value()  # its batches may hold such classes too
    return cloudpickle.loads(pickled)
