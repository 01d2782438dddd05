"""Keeps a function that draws its own discrete parameters from training a point twice.

Nobody knows its space beforehand, so it is learnt as a tree: each draw is a fork.
"""

import math
import random
from dataclasses import dataclass, field
from typing import Any

from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial, TrialState

from trialwatch._core.unit_cube import index_of, size_of, value_at
from trialwatch._storage.mirror import Mirror
from trialwatch._study.scheduling.scheduler import Plan

Path = tuple[tuple[str, int], ...]  # each parameter that was drawn, with its value's index


@dataclass
class _Fork:
    name: str
    size: float
    taken: set[int] = field(default_factory=set)


class Paths:
    def __init__(self, mirror: Mirror, declared: set[str], plan: Plan) -> None:
        self._mirror, self._declared, self._plan = mirror, declared, plan
        self._forks: dict[Path, _Fork] = {}
        self._ends: set[Path] = set()
        self._counted, self._draws_its_own = 0, False

    def any_left(self) -> bool:
        self._learn()
        return not self._draws_its_own or self._has_room((), self._open_paths(None))

    def may_repeat(self, trial: FrozenTrial, name: str, kind: BaseDistribution) -> bool:
        self._learn()
        beyond = self._draws_its_own or name not in self._declared
        return beyond and bool(size_of(kind)) and len(_path(trial)) == len(trial.params)

    def untried(self, trial: FrozenTrial, name: str, kind: BaseDistribution, proposal: Any) -> Any:
        """The proposal if a new point lies that way, and else a value behind which one does."""
        self._learn()
        here, others, size = _path(trial), self._open_paths(trial), size_of(kind) or 1
        if self._has_room((*here, (name, index_of(proposal, kind))), others):
            return proposal
        first = random.Random(f"{self._plan.seed} {trial.number} {name}").randrange(size)
        for index in ((first + offset) % size for offset in range(size)):
            if self._has_room((*here, (name, index)), others):
                return value_at(index, kind)
        return proposal

    def _has_room(self, path: Path, others: list[Path]) -> bool:
        """Each running trial that has come this way will take one point."""
        wanted = 1 + sum(other[: len(path)] == path for other in others)
        return self._left(path, wanted) >= wanted

    def _left(self, path: Path, enough: float) -> float:
        """The points that are sure to be left behind it, counted until there are enough."""
        if (fork := self._forks.get(path)) is None:
            return path not in self._ends
        left = fork.size - len(fork.taken)
        for index in fork.taken:
            if left >= enough:
                break
            left += self._left((*path, (fork.name, index)), enough - left)
        return left

    def _open_paths(self, besides: FrozenTrial | None) -> list[Path]:
        running = self._mirror.select([TrialState.RUNNING])
        return [_path(trial) for trial in running if trial is not besides]

    def _learn(self) -> None:
        for trial in self._mirror.finished[self._counted :]:
            if trial.number < self._plan.since or trial.number in self._plan.failed_before:
                continue  # other code may have drawn it, or it deserves another try
            varied = {name for name, kind in trial.distributions.items() if not kind.single()}
            self._draws_its_own |= not varied <= self._declared
            path = _path(trial)
            for depth, (name, kind) in enumerate(
                list(trial.distributions.items())[: len(path) + 1]
            ):
                size = size_of(kind) or math.inf
                fork = self._forks.setdefault(path[:depth], _Fork(name, size))
                if (fork.name, fork.size) != (name, size) or depth == len(path):
                    fork.size = math.inf
                else:
                    fork.taken.add(path[depth][1])
            self._ends.add(path)
        self._counted = len(self._mirror.finished)


def _path(trial: FrozenTrial) -> Path:
    """Up to its first continuous parameter."""
    path = []
    for name, kind in trial.distributions.items():
        if not size_of(kind):
            break
        path.append((name, index_of(trial.params[name], kind)))
    return tuple(path)
