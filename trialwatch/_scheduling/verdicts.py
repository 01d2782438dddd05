"""Asks a study's pruner, and puts its answer into words."""

import optuna

from trialwatch._run.verdict import GO_ON, Verdict, prune
from trialwatch._storage import optuna_private
from trialwatch._text import short
from trialwatch.pruning import OutlookPruner


def explanation(trial: optuna.Trial) -> str | None:
    """Why `auto` prunes the trial, if it is the study's pruner and does."""
    if not isinstance(pruner := trial.study.pruner, OutlookPruner):
        return None
    return pruner.explain(trial.study, optuna_private.frozen(trial))


def ask_pruner(trial: optuna.Trial, values: list[float]) -> Verdict:
    pruner, why = trial.study.pruner, explanation(trial)
    if not isinstance(pruner, OutlookPruner) and len(values) == 1 and trial.should_prune():
        why = f"{type(pruner).__name__} judged {short(values[0])} not good enough"
    return prune("pruned", why) if why else GO_ON
