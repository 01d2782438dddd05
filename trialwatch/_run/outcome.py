"""How a trial ended, whatever kind of objective ran it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from optuna.trial import TrialState


@dataclass(frozen=True)
class Outcome:
    state: TrialState  # WAITING, for one that was only interrupted
    reason: str | None = None
    values: list[float] | None = None  # of a complete trial
    rows: Sequence[dict[str, Any]] | None = None  # None where only its history.csv has them
    error: BaseException | None = None
    agreed: bool = False  # whether every rank met that error at the same point

    def bare(self) -> "Outcome":
        """Fit to keep, or to send: an error holds on to every local of the function."""
        return Outcome(self.state, self.reason, self.values)


def last_report(reports: Mapping[int, float]) -> float | None:
    """What Optuna stores as a pruned trial's value."""
    last = reports[max(reports)] if reports else math.nan
    return None if math.isnan(last) else last
