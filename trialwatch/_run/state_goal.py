"""What a study wants of a run."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from trialwatch._core.ranking_directions import direction
from trialwatch._run.introspection_bytecode import FunctionFacts


@dataclass(frozen=True)
class Goal:
    metrics: tuple[str, ...] = ()
    maximize: tuple[bool, ...] = ()
    report_every: int | None = None
    patience: int | None = None
    plain: bool = False  # a plain Optuna objective, which reports and prunes by itself
    limits: Mapping[str, Mapping[str, float]] = field(default_factory=dict)  # min, max by key
    skips_nan: bool = False
    seconds: float | None = None  # of training, after which the loop ends
    function: FunctionFacts = field(default_factory=FunctionFacts)

    def summary(self) -> list[object]:
        """What a curve means. A checkpoint is of no use under another."""
        return [[key.removesuffix("/mean") for key in self.metrics], bool(self.report_every)]


def checked_best(best: Mapping[str, str] | None) -> dict[str, str]:
    """Each key with `minimize` or `maximize`."""
    if not isinstance(best or {}, Mapping):
        raise TypeError("`best` maps keys to directions, such as {'val/acc': 'maximize'}.")
    return {key: direction(word) for key, word in (best or {}).items()}
