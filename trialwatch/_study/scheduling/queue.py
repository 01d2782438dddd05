"""Tries the best points of earlier studies first, under any sampler."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from optuna.distributions import CategoricalDistribution
from optuna.trial import FrozenTrial

from trialwatch._core import keys
from trialwatch._core.unit_cube import from_unit, to_unit
from trialwatch._storage.cache import TrialCache
from trialwatch.pruning._context import EarlierStudy

EACH, MOST = 2, 4


class WarmPoints:
    def __init__(self, earlier: Sequence[EarlierStudy], cache: TrialCache) -> None:
        ranked = [study.ranking.best_first(study.trials) for study in earlier]
        by_turns = [
            trials[at].params for at in range(EACH) for trials in ranked if at < len(trials)
        ]
        self._points, self._cache = by_turns[: max(MOST, len(earlier))], cache

    def value(self, trial: FrozenTrial, name: str, kind: Any, proposal: Any) -> Any:
        """The nearest that today's range has to the point whose turn it is; else the proposal."""
        drawn = (t for t in self._cache.trials if keys.FIXED_PARAMS not in t.system_attrs)
        turns = zip(islice(drawn, len(self._points)), self._points, strict=False)
        point = next((point for other, point in turns if other.number == trial.number), {})
        if name not in point:
            return proposal
        if isinstance(kind, CategoricalDistribution):
            return next((choice for choice in kind.choices if choice == point[name]), proposal)
        if type(point[name]) not in (int, float):
            return proposal
        value = min(max(point[name], kind.low), kind.high)
        return from_unit(to_unit([value], kind)[0], kind) if kind.step else float(value)
