"""What each pruner would have saved and lost, on the curves that a study recorded."""

import warnings
from typing import Any

import optuna
from optuna.trial import TrialState

from trialwatch._commands.formatting import table
from trialwatch._core import keys, optuna_private
from trialwatch._core.errors import InputError
from trialwatch._core.text import counted
from trialwatch._objectives.components import PRUNERS, default_options
from trialwatch._storage.records import StoredTrial
from trialwatch._study.results import Results
from trialwatch._study.scheduling.pruners import ask_pruner
from trialwatch.pruning import OutlookPruner

REPLAYED = ("none", "outlook", "median", "percentile", "asha", "hyperband")


def replayed_trials(results: Results, most: int) -> list[StoredTrial]:
    """The first that finished, and the winners: the median's cost grows with their square."""
    finished = results.complete_and_pruned
    chosen = {trial.number: trial for trial in finished[:most] + _winners(results)}
    trials = [chosen[number] for number in sorted(chosen)]
    results.read_reports(trials)
    if not any(len(trial.curve) > 1 for trial in trials):
        raise InputError("No finished trial has a curve to replay: report a metric each epoch.")
    return [trial for trial in trials if trial.curve]


def replay(results: Results, trials: list[StoredTrial]) -> list[dict[str, Any]]:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        names = REPLAYED if len(results.metrics) == 1 else REPLAYED[:2]
        return [_replay(name, results, trials) for name in names]


def _winners(results: Results) -> list[StoredTrial]:
    return results.ranked()[: 1 if len(results.metrics) == 1 else None]


def _replay(name: str, results: Results, trials: list[StoredTrial]) -> dict[str, Any]:
    # The model behind `auto` judges only the points that it has drawn, so it cannot be replayed.
    kind = OutlookPruner if name == "outlook" else PRUNERS[name]
    pruner = kind(**default_options(name, results.settings.get("report_every")))
    study = optuna.create_study(
        study_name=results.stored.name,  # Hyperband's brackets depend on it
        directions=results.directions,
        sampler=optuna.samplers.RandomSampler(0),
        pruner=pruner,
    )
    winners = {trial.number for trial in _winners(results)}
    least = most = unpruned = 0.0
    undecided, lost = 0, False
    for trial in trials:
        recorded, full = results.trained(trial), results.full_length(trial)
        stopped_at = _offer(study, trial)
        spent = recorded * (stopped_at or len(trial.curve)) / len(trial.curve)
        goes_on = stopped_at is None and full > recorded  # past the end of what was recorded
        least, most, unpruned = least + spent, most + (full if goes_on else spent), unpruned + full
        undecided += goes_on
        lost |= stopped_at is not None and trial.number in winners
    return {
        "pruner": name,
        "trials": len(trials),
        "epochs_unpruned": round(unpruned),
        "epochs_saved": round(unpruned - most),
        "epochs_saved_at_most": 0 if name == "none" else round(unpruned - least),
        "lost_winner": lost,
        "cut_short": undecided,
    }


def _offer(study: optuna.Study, trial: StoredTrial) -> int | None:
    """Report the trial's curve. Return after how many reports the pruner stops it, if it does."""
    live, curve = study.ask(), trial.curve
    if keys.LAST_STEP in trial.system_attrs:
        optuna_private.set_system_attr(live, keys.LAST_STEP, trial.system_attrs[keys.LAST_STEP])
    for name, excess in trial.constraints.items():
        live.set_constraint(name, excess)
    complete = trial.state == TrialState.COMPLETE
    for position, (step, values) in enumerate(curve.items(), 1):
        if len(values) == 1:
            live.report(values[0], step)
        else:
            optuna_private.set_system_attr(live, f"{keys.CURVE}{step}", values)
        ending = complete and position == len(curve)
        if not ending and ask_pruner(live, values).prunes:
            study.tell(live, state=TrialState.PRUNED)
            return position
    study.tell(live, trial.values if complete else None, trial.state)
    return None


def replay_text(results: Results, found: list[dict[str, Any]]) -> str:
    trials, unpruned = found[0]["trials"], found[0]["epochs_unpruned"]
    rows = [["pruner", "epochs saved", "", "the winner", "curves cut short"]]
    for entry in found[1:]:
        ends = dict.fromkeys([entry["epochs_saved"], entry["epochs_saved_at_most"]])
        saved = " to ".join(f"{end:,}" for end in ends)
        share = " to ".join(f"{end / (unpruned or 1):.0%}" for end in ends)
        fate = "LOST" if entry["lost_winner"] else "kept"
        rows.append([entry["pruner"], saved, share, fate, str(entry["cut_short"])])
    some = f" of {results.done:,} (see -n)" if trials < results.done else ""
    lines = [f"{counted(trials, 'trial')}{some}; unpruned, {counted(unpruned, 'epoch')}.", ""]
    lines += [table(rows), ""]
    if any(entry["cut_short"] for entry in found[1:]):
        lines.append(
            "A curve is cut short where the search pruned a trial that this pruner would have let\n"
            "go on. Its cost lies in the range shown, and nobody knows whether it would have won."
        )
    lines.append("The trials are those that were drawn: another pruner also changes what is drawn.")
    return "\n".join(lines)
