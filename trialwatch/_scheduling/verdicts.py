"""Asks a study's pruner, and puts its answer into words."""

import optuna
from optuna.pruners import NopPruner

from trialwatch._ranking import is_feasible
from trialwatch._run.verdict import GO_ON, Verdict, prune
from trialwatch._storage import optuna_private
from trialwatch._text import short
from trialwatch.pruning import OutlookPruner


def explanation(trial: optuna.Trial) -> str | None:
    """Why the study's pruner stops the trial, if it does and can say."""
    if not isinstance(pruner := trial.study.pruner, OutlookPruner):
        return None
    return pruner.explain(trial.study, optuna_private.frozen(trial))


def should_prune(trial: optuna.Trial) -> bool:
    """`trial.should_prune()`, with no infeasible trial to set the bar."""
    study, pruner = trial.study, trial.study.pruner
    if len(study.directions) > 1:
        return optuna.Trial.should_prune(trial)
    if not isinstance(pruner, (OutlookPruner, NopPruner)):
        trials = study.get_trials(deepcopy=False)
        kept = [other for other in trials if other.number == trial.number or is_feasible(other)]
        if len(kept) < len(trials):
            study = optuna_private.seen_as(study, lambda _: kept)
    return pruner.prune(study, optuna_private.frozen(trial))


def ask_pruner(trial: optuna.Trial, values: list[float]) -> Verdict:
    pruner, why = trial.study.pruner, None
    if len(values) > 1 or type(pruner).prune is OutlookPruner.prune:
        why = explanation(trial)
    elif should_prune(trial):
        why = f"{type(pruner).__name__} judged {short(values[0])} not good enough"
    return prune("pruned", why) if why else GO_ON
