"""What the best trials scored under new seeds, and whether the winner's lead is real."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from trialwatch._commands.formatting import pairs_text, table
from trialwatch._core import keys
from trialwatch._core.names import nested
from trialwatch._core.ranking import as_losses
from trialwatch._core.text import format_value, printable
from trialwatch._storage.records import StoredTrial
from trialwatch._study.results import Results

_SAME = (
    "The seeds changed nothing, so there is no verdict. If the function sets a seed of its own, "
    "use run.seed there."
)


@dataclass
class Repeats:
    original: StoredTrial
    values: list[list[float] | None]  # by seed; None where the repeat did not complete
    constants: dict[str, Any]  # in which the repeats differ from the original
    params: dict[str, Any]  # as they got them
    out_of_time: bool

    def of(self, objective: int) -> list[float]:
        return [values[objective] for values in self.values if values]

    @property
    def means(self) -> list[float]:
        found = map(self.of, range(len(self.original.values)))
        return [fmean(values) if values else math.nan for values in found]

    @property
    def spreads(self) -> list[float]:
        found = map(self.of, range(len(self.original.values)))
        return [stdev(values) if len(values) > 1 else math.nan for values in found]

    def as_json(self) -> dict[str, Any]:
        def one_or_all(values: list[float] | None) -> Any:
            return values[0] if values and len(values) == 1 else values

        return {
            "uid": self.original.uid,
            "params": self.params,
            "values": list(map(one_or_all, self.values)),
            "mean": one_or_all(self.means),
            "std": one_or_all(self.spreads),
        }


def gather(
    reruns: Results, numbers: Collection[int], originals: list[StoredTrial], seeds: int
) -> list[Repeats]:
    """Best mean first. One with a repeat missing comes last: its mean flatters it."""
    asked, found = [reruns.by_number[number] for number in numbers], []
    for original in originals:
        own = [t for t in asked if t.system_attrs[keys.RERUN]["uid"] == original.uid]
        values = {
            t.system_attrs[keys.RERUN]["repeat"]: t.values for t in own if reruns.ranking.ranks(t)
        }
        constants = own[0].system_attrs[keys.RERUN].get("constants", {})
        groups = {
            n: p for t in (original, *own) for n, p in t.system_attrs.get(keys.GROUPS, {}).items()
        }
        params = nested(original.params | constants, groups)
        by_seed, late = (
            list(map(values.get, range(seeds))),
            any(t.own_attrs.get("reason") == "time" for t in own),
        )
        found.append(Repeats(original, by_seed, constants, params, late))
    return sorted(found, key=lambda r: (r.values.count(None), as_losses(r.means, reruns.maximize)))


def reruns_text(results: Results, ranked: list[Repeats]) -> str:
    means = [f"mean {metric} ± std" for metric in results.metrics]
    rows = [["trial", "in the search", *means, "seeds", "parameters"]]
    for repeats in ranked:
        trial, pairs = repeats.original, zip(repeats.means, repeats.spreads, strict=True)
        rows.append(
            [trial.uid, ", ".join(map(format_value, trial.values))]
            + [
                f"{format_value(mean)} ± {format_value(spread)}".replace("nan", "?")
                for mean, spread in pairs
            ]
            + [
                f"{len(repeats.of(0))}/{len(repeats.values)}",
                pairs_text(results.searched(trial) | repeats.constants),
            ]
        )
    lines = [table(rows), ""]
    if any(None in repeats.values for repeats in ranked):
        lines.append("Some repeats failed, were stopped or were infeasible, and are in no mean.")
    if any(repeats.out_of_time for repeats in ranked):
        lines.append(
            "Some repeats were ended by time_per_trial. Raise it to train them for longer."
        )
    if _seeds_changed_nothing(ranked):
        lines.append(_SAME)
    elif len(ranked) > 1:
        lines.append(printable(_verdict(results, ranked[0], ranked[1])))
    winner = results.ranked()[0]
    if len(results.metrics) == 1 and ranked[0].original.number != winner.number:
        lines.append(printable(f"The search's winner, {winner.uid}, is not the best on average."))
    return "\n".join(lines).rstrip()


def _seeds_changed_nothing(ranked: list[Repeats]) -> bool:
    """But for rounding, which threads bring to any sum."""
    repeated = [values for repeats in ranked if len(values := repeats.of(0)) > 1]
    return bool(repeated) and all(math.isclose(min(v), max(v), rel_tol=1e-7) for v in repeated)


def _verdict(results: Results, first: Repeats, second: Repeats) -> str:
    pairs = zip(first.values, second.values, strict=True)
    sign = 1 if results.maximize[0] else -1
    leads = [sign * (ours[0] - theirs[0]) for ours, theirs in pairs if ours and theirs]
    if len(leads) < 2:
        return "It takes two seeds or more to tell a lead from noise."
    lead, noise = fmean(leads), margin_of_error(leads)
    return (
        f"{first.original.uid} leads {second.original.uid} in {results.metrics[0]} by "
        f"{format_value(lead)} ± {format_value(noise)} (95%, paired by seed): "
        + ("more than the noise." if lead > noise else "within the noise.")
    )


def margin_of_error(samples: list[float]) -> float:
    """Half the width of the 95% confidence interval of the samples' mean, by Student's t."""
    from scipy.special import stdtrit

    critical = float(stdtrit(len(samples) - 1, 0.975))
    return critical * stdev(samples) / math.sqrt(len(samples))
