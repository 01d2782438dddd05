"""The best trials, as a table."""

import math
import shlex
from collections.abc import Iterable, Iterator

from trialwatch._commands.formatting import counts_text, no_winner_text, params_text, table
from trialwatch._config.parameters import Range
from trialwatch._config.space import Space
from trialwatch._config.study_file import StudyFile
from trialwatch._core import keys
from trialwatch._core.ownership import Weights, weights_in
from trialwatch._core.text import counted, format_size, format_value, printable
from trialwatch._storage.records import StoredTrial
from trialwatch._study.finish import folders_to_clean, keepers
from trialwatch._study.results import Results, with_prefix

# The weights in a study's folder: whether the winner has any, and what `clean` would free.

KEEP_BEST = 3  # for a study that has stored none


def kept_by_clean(results: Results) -> set[int]:
    """The numbers of the trials whose weights `clean` spares."""
    study, keep = results.study, results.settings.get("keep_best", KEEP_BEST)
    if isinstance(study, StudyFile) and "keep_best" in study.document.data:
        # One that the file has raised since must not lose its weights.
        least = 0 if study.document.is_overridden(("keep_best",)) else keep
        keep = max(least, study.settings.keep_best)
    return keepers(results.ranking, results.trials, keep)


def spare_weights(results: Results, kept: set[int], delete: bool = False) -> Iterator[Weights]:
    for folder in folders_to_clean(results.trials, results.folder, kept):
        yield from weights_in(folder, delete)


def amount_text(files: Iterable[Weights]) -> str:
    listed = list(files)
    freed = sum(file.size for file in listed if not file.is_shared)
    return f"{format_size(freed)} in {counted(len(listed), 'file')}"


def no_weights_text(results: Results, trial: StoredTrial) -> str | None:
    """Why a complete trial's folder holds no weights, and how to get them. None if it has some."""
    directory = results.directory(trial)
    if directory is None or not directory.is_dir() or results.has_weights(trial):
        return None
    if keys.HAD_WEIGHTS in trial.system_attrs:
        return (
            f"Trial {trial.uid} has no weights any more: they were deleted while it was not among "
            "the `keep_best`. `trialwatch rerun` trains its parameters again."
        )
    said = f"Trial {trial.uid} has no weights in its folder."
    if "command" in results.settings:
        return f"{said} Its program saved none to {{directory}}, or they have been cleaned."
    return f"{said} To keep them, name the model: run.epochs(n, model=model)."


# Notices a winner at the edge of a range, and suggests the override that widens it.

NEAR = 0.05  # of the range, on its own scale


def edge_hints(space: Space, winner: StoredTrial) -> list[str]:
    hints = []
    for name, value in winner.params.items():
        kind = space.parameters.get(name)
        if not isinstance(kind, Range) or not kind.spans(value) or (kind.size or 3) < 3:
            continue
        scale = math.log if kind.log else float
        place = (scale(value) - scale(kind.low)) / (scale(kind.high) - scale(kind.low))
        end = "low" if place <= NEAR else "high" if place >= 1 - NEAR else None
        if end and (wider := _wider(kind, end)) != getattr(kind, end):
            override = shlex.quote(f"space.{name}.{end}={wider}")
            hint = f"{name}={format_value(value)} is at the {end} edge of its range."
            hint += f" To widen it: {override}"
            hints.append(printable(hint))
    return hints


def _wider(kind: Range, end: str) -> float:
    """A bound further out. It does not cross 0, nor 1 in what looks like a fraction."""
    low, high, step = kind.low, kind.high, kind.step
    fraction = not kind.whole and low >= 0 and high <= 1 and (0.5 <= high < 1 or not kind.log)
    if kind.log:
        factor = 2 if kind.whole else 10
        wanted = low / factor if end == "low" else high * factor
    elif end == "low":
        wanted = max(low - (high - low) / 2, low / 4) if low >= 0 else low - (high - low) / 2
    else:
        wanted = high + (high - low) / 2 if high > 0 else min(high + (high - low) / 2, high / 4)
    if end == "high" and fraction:
        wanted = min(wanted, (high + 1) / 2)
    if step is None:
        return getattr(kind, end) if wanted == getattr(kind, end) else float(f"{wanted:.6g}")
    steps = (wanted - low) / step  # the steps that were tried stay on the grid
    return kind.at(math.ceil(steps - 1e-9) if end == "low" else math.floor(steps + 1e-9))


SHOWN, MOST_BEST_COLUMNS = 5, 3


def best_trials(results: Results, most: int | None = None) -> list[StoredTrial]:
    return results.ranked()[: most or (SHOWN if len(results.metrics) == 1 else None)]


def best_text(results: Results, trials: list[StoredTrial]) -> str:
    if not trials:
        return no_winner_text(results)
    others = [key for key in with_prefix(trials[0], "best/") if key not in results.metrics]
    others = others[:MOST_BEST_COLUMNS]
    rows = [["trial", *results.metrics, *(f"best {key}" for key in others), "parameters"]]
    for trial in trials:
        bests = [format_value(trial.own_attrs.get(f"best/{key}", "")) for key in others]
        rows.append(
            [trial.uid, *map(format_value, trial.values), *bests, params_text(results, trial)]
        )
    title = "Best trials" if len(results.metrics) == 1 else "The Pareto front"
    lines = table(rows)
    if missing := no_weights_text(results, trials[0]):
        lines += f"\n\n{printable(missing)}"
    if len(results.metrics) == 1 and (hints := edge_hints(results.space, trials[0])):
        lines += "\n\n" + "\n".join(hints)
    return f"{title} of {printable(results.stored.name)} ({counts_text(results)}):\n{lines}"
