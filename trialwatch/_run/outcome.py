"""Whether a trial goes on, and how it ended, whatever kind of objective runs it.

A `Decision` is made while the trial runs: go on, stop and complete, or prune. An `Outcome` is made
once, at the end, and is what the study stores.
"""

import enum
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from trialwatch._core import keys
from trialwatch._core.curves import mean_of
from trialwatch._core.repeats import ended_repeats, repeat_values
from trialwatch._core.secrets import without_secrets
from trialwatch._core.text import format_value

# In characters. A user's `TrialPruned` may have any text, and each view of a study reads them all.
LONGEST_DETAIL = 500


class Action(enum.IntEnum):
    """What a decision does to its trial, from the mildest to the harshest."""

    GO_ON = 0
    COMPLETE_EARLY = 1  # the loop ends, and the trial completes, as after `run.stop()`
    PRUNE = 2


@dataclass(frozen=True)
class Decision:
    """An action, and why it is taken. The pruner, the observers and the user all make these."""

    action: Action = Action.GO_ON
    reason: str | None = None  # a word or two, such as "diverged": the trial's attribute `reason`
    detail: str = ""  # such as "at epoch 3, val/loss is nan"

    def __or__(self, later: "Decision") -> "Decision":
        """The harsher of two decisions; the earlier, if their action is the same."""
        return later if later.action > self.action else self

    @property
    def prunes(self) -> bool:
        return self.action is Action.PRUNE

    @property
    def stops(self) -> bool:
        return self.action is Action.COMPLETE_EARLY

    def enforce(self) -> bool:
        """Raise `optuna.TrialPruned` if this prunes. Else return whether the loop goes on."""
        if self.prunes:
            raise optuna.TrialPruned(self.detail)
        return not self.stops


def stop(reason: str) -> Decision:
    """The decision to end the loop early, and let the trial complete."""
    return Decision(Action.COMPLETE_EARLY, reason)


def prune(reason: str, detail: str) -> Decision:
    """The decision to end the trial as pruned."""
    return Decision(Action.PRUNE, reason, detail)


GO_ON = Decision()
STOPPED_BY_HAND = prune("stopped by hand", "stopped by hand")  # `trialwatch stop` prunes


@dataclass(frozen=True)
class Outcome:
    """How one attempt at a trial ended."""

    state: TrialState  # WAITING, for a trial that was only interrupted
    reason: str | None = None
    values: list[float] | None = None  # of a complete trial
    rows: Sequence[dict[str, Any]] | None = None  # None where only its history.csv has them
    error: BaseException | None = None
    is_on_every_rank: bool = False  # whether every rank met that error at the same point
    detail: str = ""  # why it was pruned
    breaches: Mapping[str, str] = field(default_factory=dict)  # broken constraints, in words

    def without_rows_and_error(self) -> "Outcome":
        """A small copy to keep or to send, without the rows and the error.

        An error holds on to every local variable of the function, the model among them.
        """
        return Outcome(self.state, self.reason, self.values, detail=self.detail)

    def ending_attrs(self, trial: FrozenTrial) -> dict[str, Any]:
        """The user attributes `detail` and `feasible`, for a trial that has ended so.

        What the user has stored under those names is among them too, with a prefix.
        """
        constraints = trial.constraints
        broken = describe_breaches(constraints, self.breaches)
        attrs: dict[str, Any] = {}
        detail = self._detail_with(broken)
        if detail:
            attrs["detail"] = detail
        if constraints:
            attrs["feasible"] = not broken
        displaced = {
            keys.USERS_PREFIX + key: value
            for key, value in trial.user_attrs.items()
            if key in attrs and value != attrs[key]
        }
        return attrs | displaced

    def _detail_with(self, broken_constraints: list[str]) -> str:
        """The detail, and the broken constraints that it does not mention, as one line."""
        parts = [self.detail] if self.detail else []
        parts += [text for text in broken_constraints if text not in self.detail]
        words = without_secrets("; ".join(parts)).split()
        return " ".join(words)[:LONGEST_DETAIL]


def describe_breaches(
    constraints: Mapping[str, float], descriptions: Mapping[str, str]
) -> list[str]:
    """A phrase for each constraint that is broken: its own from `descriptions`, or a general one.

    As in Optuna, a constraint is broken if its value is above 0.
    """
    return [
        descriptions.get(key) or f"the constraint {key} is broken by {format_value(float(excess))}"
        for key, excess in constraints.items()
        if excess > 0
    ]


def last_report(reports: Mapping[int, float]) -> float | None:
    """What Optuna stores as a pruned trial's value: its report at the highest step, unless NaN."""
    if not reports:
        return None
    last = reports[max(reports)]
    return None if math.isnan(last) else last


def value_when_pruned(trial: FrozenTrial) -> float | None:
    """A pruned trial's value: its last report, or under `value: {last: N}` the mean of N.

    If any of its repeats have ended, it is their mean.
    """
    if ended := ended_repeats(trial):
        has_one_objective = len(ended[0]["values"]) == 1
        return mean_of(repeat_values(trial)) if has_one_objective else None
    reports = trial.intermediate_values
    last = last_report(reports)
    window = trial.system_attrs.get(keys.VALUE_WINDOW)
    if last is None or not window:
        return last
    return mean_of([reports[step] for step in sorted(reports)[-window:]])
