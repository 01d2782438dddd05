"""Refuses Lightning's way to more devices, which is to run the main script again."""

import os
import sys
from functools import cache
from typing import Any

from trialwatch._core.errors import SearchError

ADVICE = (
    "Write Trainer(devices=1), or set `ranks` in the study file and write "
    "Trainer(devices=run.world_size)."
)


@cache
def refuse_relaunching() -> None:
    """No callback is called before it does so, and a worker has no script to run."""
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "subprocess.Popen" and "LOCAL_RANK" in (arguments[3] or ()):
        spec = getattr(sys.modules["__main__"], "__spec__", None)
        again = ["-m", spec.name] if spec else [os.path.abspath(sys.argv[0])]
        if list(arguments[1][1 : len(again) + 1]) == again:
            raise SearchError(f"Lightning would start a process for each device. {ADVICE}")
