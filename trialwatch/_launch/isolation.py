"""A worker's hold on its process: its output, its signals and its memory."""

import faulthandler
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any

from trialwatch._core.errors import Interrupted, Notice, TrialTimeout
from trialwatch._launch.isolation_leftovers import Leftovers

_HANDLED = (signal.SIGINT, signal.SIGTERM, signal.SIGALRM)


class Process:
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


class OwnProcess(Process):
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
