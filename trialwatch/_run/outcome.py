"""How a trial ended, whatever kind of objective ran it."""

import enum
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from trialwatch._core import keys
from trialwatch._core.secrets import without_secrets
from trialwatch._core.text import format_value


@dataclass(frozen=True)
class Outcome:
    state: TrialState  # WAITING, for one that was only interrupted
    reason: str | None = None
    values: list[float] | None = None  # of a complete trial
    rows: Sequence[dict[str, Any]] | None = None  # None where only its history.csv has them
    error: BaseException | None = None
    agreed: bool = False  # whether every rank met that error at the same point
    detail: str = ""  # why it was pruned
    breaches: Mapping[str, str] = field(default_factory=dict)  # the study's constraints, in words

    def bare(self) -> "Outcome":
        """Fit to keep, or to send: an error holds on to every local of the function."""
        return Outcome(self.state, self.reason, self.values, detail=self.detail)

    def ending_attrs(self, trial: FrozenTrial) -> dict[str, Any]:
        """`detail` and `feasible`. What the user has under those names moves aside."""
        broken = breaches(constraints := trial.constraints, self.breaches)
        said = [self.detail, *(text for text in broken if text not in self.detail)]
        attrs: dict[str, Any] = {}
        if detail := " ".join(without_secrets("; ".join(filter(None, said))).split()):
            attrs["detail"] = detail[:500]
        if constraints:
            attrs["feasible"] = not broken
        theirs = {k: v for k, v in trial.user_attrs.items() if k in attrs and v != attrs[k]}
        return attrs | {keys.USERS_PREFIX + key: value for key, value in theirs.items()}


def breaches(constraints: Mapping[str, float], said: Mapping[str, str]) -> list[str]:
    return [
        said.get(key) or f"the constraint {key} is broken by {format_value(float(excess))}"
        for key, excess in constraints.items()
        if excess > 0
    ]


def last_report(reports: Mapping[int, float]) -> float | None:
    """What Optuna stores as a pruned trial's value."""
    last = reports[max(reports)] if reports else math.nan
    return None if math.isnan(last) else last


# The answer to a report: go on, stop and complete, or prune.


class Action(enum.IntEnum):
    GO_ON = 0
    STOP = 1
    PRUNE = 2


@dataclass(frozen=True)
class Decision:
    action: Action = Action.GO_ON
    reason: str | None = None
    detail: str = ""

    def __or__(self, later: "Decision") -> "Decision":
        """The harsher of the two; the earlier, if they are alike."""
        return later if later.action > self.action else self

    @property
    def prunes(self) -> bool:
        return self.action is Action.PRUNE

    @property
    def stops(self) -> bool:
        return self.action is Action.STOP

    def enforce(self) -> bool:
        """Raise if the trial is pruned. Else return whether its loop goes on."""
        if self.prunes:
            raise optuna.TrialPruned(self.detail)
        return not self.stops


GO_ON = Decision()


def stop(reason: str) -> Decision:
    return Decision(Action.STOP, reason)


def prune(reason: str, detail: str) -> Decision:
    return Decision(Action.PRUNE, reason, detail)


STOPPED_BY_HAND = prune("stopped by hand", "stopped by hand")
