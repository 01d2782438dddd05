"""What a trial leaves behind in its worker's process. What cannot be cleared ends the worker."""

import gc
import os
import re
import sys
import threading
from contextlib import suppress

import psutil

from trialwatch._core.errors import is_out_of_memory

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
