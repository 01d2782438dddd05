"""Decides which trials count as results, and in what order, for one objective or several.

A trial ranks if it is complete, meets its constraints and is not excluded. Its values are compared
as losses: those to be maximized are negated, so that lower is always better.

    ranking = Ranking.of(study.directions)
    best = ranking.winners(study.trials)[0]

This module also reads a direction, from the word for it or from the name of a metric.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from optuna.trial import TrialState

from trialwatch._core.names import in_snake_case
from trialwatch._core.text import did_you_mean

Losses = tuple[float, ...]  # a trial's values, signed so that lower is better
EXCLUDED = "trialwatch:excluded"  # described in `keys`, which imports this module

_DIRECTION_BY_SPELLING = {
    "min": "minimize",
    "minimize": "minimize",
    "minimise": "minimize",
    "max": "maximize",
    "maximize": "maximize",
    "maximise": "maximize",
}
# Each of these matches one word of a metric's name.
_LOWER_IS_BETTER = re.compile(
    "loss(es)?|err(or)?s?|r?msl?e|mae|medae|s?mape|l1|l2|nll|ce|bce|kld?|ppl|perplexity|bp[bcd]|"
    "wer|cer|eer|ece|brier|fid|lpips|epe|dist(ance)?|divergence|regret|cost|latency|logloss"
)
_HIGHER_IS_BETTER = re.compile(
    r"acc(uracy)?\d*|top\d*|correct|hits?|match(es)?|em|f1|fbeta|precision|recall|sensitivity|"
    r"specificity|auc|auroc|auprc|ap\d*|map\d*|mrr|ndcg|m?iou|dice|jaccard|bleu\d*|rouge\w*|"
    r"meteor|cider|psnr|ssim|r2|mcc|kappa|pearsonr?|spearmanr?|corr(elation)?|sim(ilarity)?|"
    r"agreement|scores?|success|rewards?|returns?|quality"
)
_NEGATIONS = frozenset({"neg", "negative", "minus", "inv", "inverse"})


class AnyTrial(Protocol):
    """What Optuna's `FrozenTrial` and our `StoredTrial` have in common."""

    @property
    def number(self) -> int: ...
    @property
    def state(self) -> TrialState: ...
    @property
    def values(self) -> Any: ...
    @property
    def constraints(self) -> Mapping[str, float]: ...
    @property
    def intermediate_values(self) -> Mapping[int, float]: ...
    @property
    def user_attrs(self) -> dict[str, Any]: ...
    @property
    def system_attrs(self) -> Mapping[str, Any]: ...


Trial = TypeVar("Trial", bound=AnyTrial)


def is_feasible(trial: AnyTrial) -> bool:
    """Whether a trial meets all its constraints. As in Optuna, a value above 0 is a violation."""
    return not any(violation > 0 for violation in trial.constraints.values())


def is_excluded(trial: AnyTrial) -> bool:
    """Whether `trialwatch exclude` has taken the trial out of the results."""
    return EXCLUDED in trial.system_attrs


def nearest_to_feasible(trials: Sequence[Trial]) -> Trial:
    """The trial that violates its constraints least.

    Constraints differ in their units, so each violation counts as a fraction of the worst
    violation of that constraint among the trials.
    """
    worst: dict[str, float] = {}
    for trial in trials:
        for name, violation in trial.constraints.items():
            worst[name] = max(violation, worst.get(name, 0.0))

    def total_violation(trial: Trial) -> float:
        return sum(
            min(1, violation / worst[name])  # the quotient is NaN for an infinite violation
            for name, violation in trial.constraints.items()
            if violation > 0
        )

    return min(trials, key=total_violation)


def as_loss(value: float, maximize: bool) -> float:
    """A metric's value, with its sign turned if need be, so that lower is better."""
    return -value if maximize else value


def as_losses(values: Sequence[float], maximize: Sequence[bool]) -> Losses:
    """The values with those to be maximized negated, so that lower is better in each."""
    pairs = zip(values, maximize, strict=True)
    return tuple([-value if is_maximized else value for value, is_maximized in pairs])


def weakly_dominates(one: Sequence[float], other: Sequence[float]) -> bool:
    """Whether the losses `one` are at least as good as `other` in every objective."""
    return all(loss <= other_loss for loss, other_loss in zip(one, other, strict=True))


@dataclass(frozen=True)
class Ranking:
    """Orders the trials of a study whose objectives have these directions."""

    maximize: tuple[bool, ...]  # for each objective, whether higher is better

    @classmethod
    def of(cls, directions: Iterable[Any]) -> "Ranking":
        """Build one from Optuna's `StudyDirection`s, or from their names in any case."""
        names = [getattr(direction, "name", direction) for direction in directions]
        return cls(tuple(name.lower() == "maximize" for name in names))

    def ranks(self, trial: AnyTrial) -> bool:
        """Whether a trial counts as a result: it is complete, feasible and not excluded."""
        is_complete = trial.state == TrialState.COMPLETE and bool(trial.values)
        return is_complete and is_feasible(trial) and not is_excluded(trial)

    def losses(self, trial: AnyTrial) -> Losses:
        return as_losses(trial.values, self.maximize)

    def best_first(self, trials: Iterable[Trial]) -> list[Trial]:
        """The trials that rank, by the first objective, then by the next, and then by number."""
        ranked = filter(self.ranks, trials)
        return sorted(ranked, key=lambda trial: (self.losses(trial), trial.number))

    def winners(self, trials: Iterable[Trial]) -> list[Trial]:
        """As `best_first`, but with several objectives only the trials on the Pareto front."""
        ordered = self.best_first(trials)
        if len(self.maximize) == 1:
            return ordered
        front: list[Trial] = []
        front_losses: list[Losses] = []
        for trial in ordered:  # in this order, a trial can be dominated only by an earlier one
            losses = self.losses(trial)
            is_dominated = any(
                other != losses and weakly_dominates(other, losses)
                for other in reversed(front_losses)
            )
            if not is_dominated:
                front.append(trial)
                front_losses.append(losses)
        return front

    def leaders(self, trials: Sequence[Trial], most: int) -> set[int]:
        """The numbers of the `most` best trials.

        With several objectives those are the whole Pareto front, even if it has more than `most`.
        A smaller front is filled up with the best of the other trials.
        """
        numbers: set[int] = set()
        if most and len(self.maximize) > 1:
            numbers = {trial.number for trial in self.winners(trials)}
        others = [trial.number for trial in self.best_first(trials) if trial.number not in numbers]
        n_missing = max(0, most - len(numbers))
        return numbers.union(others[:n_missing])


def parse_direction(word: object) -> str:
    """Read any spelling of a direction, or Optuna's enum, as `minimize` or `maximize`."""
    spelling = str(getattr(word, "name", word)).strip().lower()
    if spelling not in _DIRECTION_BY_SPELLING:
        hint = did_you_mean(word, ["minimize", "maximize"])
        raise ValueError(f"{word!r} is not a direction. {hint}")
    return _DIRECTION_BY_SPELLING[spelling]


def higher_is_better_by_name(key: str) -> bool | None:
    """Whether higher is better for a metric of this name, or None if its name does not tell."""
    name = key.removesuffix("/mean").rpartition("/")[2]
    words = re.findall(r"[a-z]+\d*", in_snake_case(name))
    if not _NEGATIONS.isdisjoint(words):
        return None
    if any(map(_LOWER_IS_BETTER.fullmatch, words)):  # first, for top1_error and brier_score
        return False
    if any(map(_HIGHER_IS_BETTER.fullmatch, words)):
        return True
    return None
