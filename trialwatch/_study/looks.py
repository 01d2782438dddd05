"""Keeps account of the verdicts that a study has asked of its reruns.

A *look* compares a finalist with a rival, which is the baseline if there is one, over some seeds.
It is stored before those seeds are trained, and is never changed. So the finalist cannot have been
picked by the very values that judge it, and each later look knows how many came before.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypedDict

from trialwatch._core import keys
from trialwatch._storage import writes
from trialwatch._storage.database import Sql
from trialwatch._storage.records import StoredStudy, StoredTrial
from trialwatch._study.significance import LookSize, confidence_of_next


class LookRecord(TypedDict):
    """One entry of a study's `keys.LOOKS`. Its keys are part of the stored format."""

    finalist: str  # a uid, as are the next two
    rival: str
    winner: str | None  # of the search, at that time
    rival_is_baseline: bool
    kinds: list[str]  # `keys.kind_of_rerun`: under what conditions each of the two is trained
    first_seed: int  # an index among the new seeds, as a rerun's `repeat` is
    seeds: int
    confidence: float


class Pair(NamedTuple):
    """The two trials that reruns are to give a verdict on."""

    finalist: StoredTrial
    rival: StoredTrial
    winner: StoredTrial | None  # of the search
    # Those of the two that the search's own ranking would not have put here.
    picked_by_hand: tuple[StoredTrial, ...] = ()


def looks_of(search: StoredStudy) -> list[LookRecord]:
    """The study's looks, oldest first."""
    return list(search.user_attrs.get(keys.LOOKS, ()))


def series_of(look: LookRecord) -> tuple[str, ...]:
    """What two looks share if the larger only adds seeds to the smaller."""
    return (look["finalist"], look["rival"], *look["kinds"])


def seeds_of(look: LookRecord) -> range:
    return range(look["first_seed"], look["first_seed"] + look["seeds"])


def record_look(
    sql: Sql,
    search: StoredStudy,
    pair: Pair,
    kinds: list[str],
    n_seeds: int,
    reruns: Sequence[StoredTrial],
) -> LookRecord:
    """Store a look at the pair, unless it is stored already, and return it.

    `reruns` are all that the study has so far. The search must be locked.
    """
    looks = looks_of(search)
    series = (pair.finalist.uid, pair.rival.uid, *kinds)
    same_series = [look for look in looks if series_of(look) == series]
    for look in same_series:
        if look["seeds"] == n_seeds:
            return look

    rival_is_baseline = keys.is_baseline(pair.rival)
    # Those at a former baseline count too, or an edit of it would give noise a new first chance.
    earlier = [
        LookSize(series_of(look), look["seeds"])
        for look in looks
        if look["rival_is_baseline"] == rival_is_baseline
    ]
    first_seed = same_series[0]["first_seed"] if same_series else _first_unseen_seed(pair, reruns)
    look = LookRecord(
        finalist=pair.finalist.uid,
        rival=pair.rival.uid,
        winner=pair.winner.uid if pair.winner else None,
        rival_is_baseline=rival_is_baseline,
        kinds=kinds,
        first_seed=first_seed,
        seeds=n_seeds,
        confidence=confidence_of_next(earlier, LookSize(series, n_seeds)),
    )
    writes.set_study_attrs(sql, search.id, "user", {keys.LOOKS: [*looks, look]})
    return look


def _first_unseen_seed(pair: Pair, reruns: Sequence[StoredTrial]) -> int:
    """0, unless one of the pair may have been picked for its reruns. Then it needs new seeds."""
    records = [trial.system_attrs[keys.RERUN] for trial in reruns]
    picked = {trial.uid for trial in pair.picked_by_hand}
    if not any(record["uid"] in picked for record in records):
        return 0
    both = (pair.finalist.uid, pair.rival.uid)
    return 1 + max(int(record["repeat"]) for record in records if record["uid"] in both)
