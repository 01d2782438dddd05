"""What a study is, once its objective has been imported."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Definition:
    """Plain data, for a supervisor that has imported none of the user's code."""

    metrics: list[str]
    space: dict[str, dict[str, Any]]  # each parameter's long form
    labels: dict[str, list[Any]]  # each choice as Optuna stores it
    queue: list[dict[str, Any]]  # the points to try first
    source: str | None  # a hash of the objective's file, to compare with an earlier release's
    remarks: list[str]  # on what may not mean what was meant
    example: str = ""  # a command line
    defaults: dict[str, Any] = field(default_factory=dict)  # the function's, or the config's
