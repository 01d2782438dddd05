"""What a trial changes in torch for its whole process, and that would slow the next."""

import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from trialwatch._core.libraries import PACKAGE_FOLDER
from trialwatch._run.distributed_relaunch import refuse_relaunching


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
