"""The answer to a report: go on, stop and complete, or prune."""

import enum
from dataclasses import dataclass

import optuna


class Action(enum.IntEnum):
    GO_ON = 0
    STOP = 1
    PRUNE = 2


@dataclass(frozen=True)
class Verdict:
    action: Action = Action.GO_ON
    reason: str | None = None
    detail: str = ""

    def __or__(self, later: "Verdict") -> "Verdict":
        """The harsher of the two; the earlier, if they are alike."""
        return later if later.action > self.action else self

    @property
    def prunes(self) -> bool:
        return self.action is Action.PRUNE

    @property
    def stops(self) -> bool:
        return self.action is Action.STOP

    def obey(self) -> bool:
        """Raise if the trial is pruned. Else return whether its loop goes on."""
        if self.prunes:
            raise optuna.TrialPruned(self.detail)
        return not self.stops


GO_ON = Verdict()


def stop(reason: str) -> Verdict:
    return Verdict(Action.STOP, reason)


def prune(reason: str, detail: str) -> Verdict:
    return Verdict(Action.PRUNE, reason, detail)


BY_HAND = prune("stopped by hand", "stopped by hand")
