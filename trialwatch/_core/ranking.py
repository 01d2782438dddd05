"""The one rule for which trials rank, and in what order, for one objective or several."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from optuna.trial import TrialState

from trialwatch._core.names import in_snake_case
from trialwatch._core.text import did_you_mean

Losses = tuple[float, ...]  # a trial's values, signed so that lower is better
EXCLUDED = "trialwatch:excluded"  # the study lists these trials, and reading marks them


class AnyTrial(Protocol):
    """Optuna's `FrozenTrial`, or our `StoredTrial`."""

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
    """As in Optuna, a constraint above 0 is broken."""
    return not any(excess > 0 for excess in trial.constraints.values())


def is_excluded(trial: AnyTrial) -> bool:
    return EXCLUDED in trial.system_attrs


def nearest_to_feasible(trials: Sequence[Trial]) -> Trial:
    """Each constraint counts by the share that it has of its worst breach: their units differ."""
    worst: dict[str, float] = {}
    for trial in trials:
        worst |= {key: max(v, worst.get(key, 0.0)) for key, v in trial.constraints.items()}
    return min(
        trials, key=lambda t: sum(min(1, v / worst[k]) for k, v in t.constraints.items() if v > 0)
    )


def as_losses(values: Sequence[float], maximize: Sequence[bool]) -> Losses:
    return tuple([-v if up else v for v, up in zip(values, maximize, strict=True)])


def weakly_dominates(one: Sequence[float], other: Sequence[float]) -> bool:
    """Whether `one` is at least as good in every objective."""
    return all(ours <= theirs for ours, theirs in zip(one, other, strict=True))


@dataclass(frozen=True)
class Ranking:
    maximize: tuple[bool, ...]

    @classmethod
    def of(cls, directions: Iterable[Any]) -> "Ranking":
        """From Optuna's directions, or their names in any case."""
        return cls(tuple(getattr(d, "name", d).lower() == "maximize" for d in directions))

    def ranks(self, trial: AnyTrial) -> bool:
        complete = trial.state == TrialState.COMPLETE and bool(trial.values)
        return complete and is_feasible(trial) and not is_excluded(trial)

    def losses(self, trial: AnyTrial) -> Losses:
        return as_losses(trial.values, self.maximize)

    def best_first(self, trials: Iterable[Trial]) -> list[Trial]:
        return sorted(filter(self.ranks, trials), key=lambda t: (self.losses(t), t.number))

    def winners(self, trials: Iterable[Trial]) -> list[Trial]:
        """Best first; with several objectives, only those that no other beats in all of them."""
        if len(self.maximize) == 1:
            return self.best_first(trials)
        kept: list[tuple[Losses, Trial]] = []
        for trial in self.best_first(trials):
            point = self.losses(trial)
            if not any(
                other != point and weakly_dominates(other, point) for other, _ in reversed(kept)
            ):
                kept.append((point, trial))
        return [trial for _, trial in kept]

    def leaders(self, trials: Sequence[Trial], most: int) -> set[int]:
        """The numbers of the `most` best, filled up from behind a front that is smaller."""
        front = self.winners(trials) if most and len(self.maximize) > 1 else []
        chosen = {trial.number for trial in front}
        behind = [t.number for t in self.best_first(trials) if t.number not in chosen]
        return chosen.union(behind[: max(0, most - len(chosen))])


# Which way is better: the words for it, and what a metric's name says.

_DIRECTIONS = {
    spelling: f"{stem}imize"
    for stem in ("min", "max")
    for spelling in (stem, f"{stem}imize", f"{stem}imise")
}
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


def parse_direction(word: object) -> str:
    """`minimize` or `maximize`."""
    spelling = str(getattr(word, "name", word)).strip().lower()  # Optuna's enum has a name
    if spelling not in _DIRECTIONS:
        hint = did_you_mean(word, ["minimize", "maximize"])
        raise ValueError(f"{word!r} is not a direction. {hint}")
    return _DIRECTIONS[spelling]


def higher_is_better_by_name(key: str) -> bool | None:
    """Whether higher is better for a metric of this name, or None if its name does not tell."""
    words = re.findall(r"[a-z]+\d*", in_snake_case(key.removesuffix("/mean").rpartition("/")[2]))
    if {"neg", "negative", "minus", "inv", "inverse"} & set(words):
        return None
    if any(map(_LOWER_IS_BETTER.fullmatch, words)):  # first, for top1_error and brier_score
        return False
    return True if any(map(_HIGHER_IS_BETTER.fullmatch, words)) else None
