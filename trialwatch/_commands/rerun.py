"""`trialwatch rerun`: trains the best trials again under new seeds, and tells if the lead is real.

1. Choose the best trials of the search, which are here called the originals.
2. Launch a rerun of each under each seed. `_study.reruns` queues those that are not stored yet.
3. Rank the originals by the mean of their reruns.
4. Compare the first with the second, by a t-test on their differences under the same seeds.
"""

import math
from argparse import Namespace
from dataclasses import dataclass
from functools import partial
from statistics import fmean, stdev
from typing import Any

from trialwatch._commands.formatting import json_text, no_winner_text, pairs_text
from trialwatch._commands.run import Signalled, launch_with_progress
from trialwatch._commands.tables import table
from trialwatch._core import keys
from trialwatch._core.errors import InputError
from trialwatch._core.names import nested
from trialwatch._core.ranking import Ranking, as_losses
from trialwatch._core.text import format_value, printable
from trialwatch._storage.records import StoredTrial
from trialwatch._study.locate import load
from trialwatch._study.reruns import open_reruns
from trialwatch._study.results import Results, searched_params

CONFIDENCE = 0.95

# Relative. Values this close differ only by the rounding that threads bring to any sum.
ROUNDING_TOLERANCE = 1e-7


@dataclass
class Reruns:
    """What one trial of the search scored when it was trained again under each new seed."""

    original: StoredTrial
    values_by_seed: list[list[float] | None]  # None where the rerun has no value that counts
    changed_constants: dict[str, Any]  # those that differ from the original's
    params: dict[str, Any]  # as the reruns got them
    ran_out_of_time: bool  # whether `time_per_trial` ended any of them

    def samples(self, objective: int) -> list[float]:
        """One objective's value under each seed that gave one."""
        return [values[objective] for values in self.values_by_seed if values]

    @property
    def n_missing(self) -> int:
        return self.values_by_seed.count(None)

    @property
    def means(self) -> list[float]:
        """Each objective's mean, or NaN if no seed gave a value."""
        return [fmean(samples) if samples else math.nan for samples in self._samples_by_objective()]

    @property
    def stds(self) -> list[float]:
        """Each objective's standard deviation, or NaN if fewer than two seeds gave a value."""
        return [
            stdev(samples) if len(samples) > 1 else math.nan
            for samples in self._samples_by_objective()
        ]

    def as_json(self) -> dict[str, Any]:
        return {
            "uid": self.original.uid,
            "params": self.params,
            "values": [_unwrap_single(values) for values in self.values_by_seed],
            "mean": _unwrap_single(self.means),
            "std": _unwrap_single(self.stds),
        }

    def _samples_by_objective(self) -> list[list[float]]:
        return [self.samples(objective) for objective in range(len(self.original.values))]


def _unwrap_single(values: list[float] | None) -> float | list[float] | None:
    """Values as JSON has them: a number for one objective, and a list for several."""
    return values[0] if values and len(values) == 1 else values


def rerun(arguments: Namespace) -> int:
    study = load(arguments.study, arguments.overrides)
    search = Results(study)
    originals = _best_distinct_trials(search)[: arguments.n]
    if not originals:
        raise InputError(f"{no_winner_text(search)} So there is none to run again.")

    phase = partial(open_reruns, originals, arguments.seeds, search.stored.id)
    ended = launch_with_progress(study.for_single_trials(), phase, arguments.verbose)
    if isinstance(ended, Signalled):
        return ended.exit_status

    trials = [ended.results.by_number[number] for number in ended.plan.reruns]
    ranked = _rank_by_mean(originals, trials, arguments.seeds, ended.results.ranking)
    if arguments.json:
        print(json_text([reruns.as_json() for reruns in ranked]))
    else:
        print(_reruns_text(search, ranked))
    return 0 if any(ranked[0].values_by_seed) else 1


def _best_distinct_trials(search: Results) -> list[StoredTrial]:
    """The search's ranking with each point once, as `suggest_*` may have drawn one twice."""
    by_point: dict[str, StoredTrial] = {}
    for trial in search.ranked():
        point = repr(sorted(trial.params.items()))
        by_point.setdefault(point, trial)
    return list(by_point.values())


def _rank_by_mean(
    originals: list[StoredTrial], trials: list[StoredTrial], n_seeds: int, ranking: Ranking
) -> list[Reruns]:
    """Each original's reruns among `trials`, with the best mean first.

    An original that lacks a value under some seed comes last, because its mean flatters it.
    """
    gathered = []
    for original in originals:
        own = [trial for trial in trials if trial.system_attrs[keys.RERUN]["uid"] == original.uid]
        gathered.append(_gather(original, own, n_seeds, ranking))
    return sorted(
        gathered, key=lambda reruns: (reruns.n_missing, as_losses(reruns.means, ranking.maximize))
    )


def _gather(
    original: StoredTrial, trials: list[StoredTrial], n_seeds: int, ranking: Ranking
) -> Reruns:
    """Sum up the trials that are reruns of one original."""
    values_by_seed: list[list[float] | None] = [None] * n_seeds
    groups = dict(original.system_attrs.get(keys.GROUPS, {}))
    for trial in trials:
        groups |= trial.system_attrs.get(keys.GROUPS, {})
        if ranking.ranks(trial):
            seed_index = trial.system_attrs[keys.RERUN]["repeat"]
            values_by_seed[seed_index] = trial.values
    constants = trials[0].system_attrs[keys.RERUN].get("constants", {})
    return Reruns(
        original,
        values_by_seed,
        changed_constants=constants,
        params=nested(original.params | constants, groups),
        ran_out_of_time=any(trial.own_attrs.get("reason") == "time" for trial in trials),
    )


def _reruns_text(search: Results, ranked: list[Reruns]) -> str:
    """The table of the reruns, and below it what they show."""
    remarks = []
    if any(reruns.n_missing for reruns in ranked):
        remarks.append("Some repeats failed, were stopped or were infeasible, and are in no mean.")
    if any(reruns.ran_out_of_time for reruns in ranked):
        remarks.append(
            "Some repeats were ended by time_per_trial. Raise it to train them for longer."
        )
    if _seeds_changed_nothing(ranked):
        remarks.append(
            "The seeds changed nothing, so there is no verdict. If the function sets a seed of its "
            "own, use run.seed there."
        )
    elif len(ranked) > 1:
        remarks.append(_verdict_text(search, ranked[0], ranked[1]))
    winner = search.ranked()[0]
    if not search.is_multi_objective and ranked[0].original.number != winner.number:
        remarks.append(f"The search's winner, {winner.uid}, is not the best on average.")
    return "\n".join([_reruns_table(search, ranked), "", *map(printable, remarks)]).rstrip()


def _reruns_table(search: Results, ranked: list[Reruns]) -> str:
    mean_titles = [f"mean {metric} ± std" for metric in search.metrics]
    rows = [["trial", "in the search", *mean_titles, "seeds", "parameters"]]
    for reruns in ranked:
        original = reruns.original
        in_search = ", ".join(map(format_value, original.values))
        means = [
            f"{_number_text(mean)} ± {_number_text(std)}"
            for mean, std in zip(reruns.means, reruns.stds, strict=True)
        ]
        seeds = f"{len(reruns.samples(0))}/{len(reruns.values_by_seed)}"
        params = pairs_text(searched_params(original) | reruns.changed_constants)
        rows.append([original.uid, in_search, *means, seeds, params])
    return table(rows)


def _number_text(number: float) -> str:
    return "?" if math.isnan(number) else format_value(number)


def _seeds_changed_nothing(ranked: list[Reruns]) -> bool:
    """Whether there are seeds to compare, and every original scored the same under all of its."""
    comparable = [reruns.samples(0) for reruns in ranked if len(reruns.samples(0)) > 1]
    if not comparable:
        return False
    return all(
        math.isclose(min(samples), max(samples), rel_tol=ROUNDING_TOLERANCE)
        for samples in comparable
    )


def _verdict_text(search: Results, first: Reruns, second: Reruns) -> str:
    """Whether the first leads the second by more than the noise, in the first metric."""
    sign = 1 if search.maximize[0] else -1
    leads = []
    for first_values, second_values in zip(
        first.values_by_seed, second.values_by_seed, strict=True
    ):
        if first_values and second_values:
            leads.append(sign * (first_values[0] - second_values[0]))
    if len(leads) < 2:
        return "It takes two seeds or more to tell a lead from noise."
    lead = fmean(leads)
    margin = margin_of_error(leads)
    verdict = "more than the noise." if lead > margin else "within the noise."
    return (
        f"{first.original.uid} leads {second.original.uid} in {search.metrics[0]} by "
        f"{format_value(lead)} ± {format_value(margin)} ({CONFIDENCE:.0%}, paired by seed): "
        f"{verdict}"
    )


def margin_of_error(samples: list[float]) -> float:
    """Half the width of the confidence interval of the samples' mean, by Student's t."""
    from scipy.special import stdtrit  # slow to import, and the launch need not wait for it

    degrees_of_freedom = len(samples) - 1
    critical_value = float(stdtrit(degrees_of_freedom, (1 + CONFIDENCE) / 2))
    standard_error = stdev(samples) / math.sqrt(len(samples))
    return critical_value * standard_error
