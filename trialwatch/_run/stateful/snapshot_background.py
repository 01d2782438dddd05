"""One write at a time, beside the training."""

import threading
from collections.abc import Callable
from time import perf_counter


class Background:
    def __init__(self) -> None:
        self._idle = threading.Event()
        self._idle.set()
        self._error: BaseException | None = None
        self.rested_at = 0.0  # when it has been idle for as long as its last write took

    @property
    def is_busy(self) -> bool:
        return not self._idle.is_set()

    def start(self, write: Callable[[], None]) -> None:
        waiting = [write]  # so that the thread holds nothing of a write that is done
        idle = threading.Event()

        def work() -> None:
            started = perf_counter()
            try:
                waiting.pop()()
            except BaseException as error:
                self._error = error
            self.rested_at = 2 * perf_counter() - started
            idle.set()

        threading.Thread(target=work, name="trialwatch-checkpoint", daemon=True).start()
        self._idle = idle  # only now: an interruption before this leaves nothing to wait for

    def wait(self) -> None:
        self._idle.wait()

    def check(self) -> None:
        """Raise what a write has raised, once."""
        error, self._error = self._error, None
        if error is not None:
            raise error
