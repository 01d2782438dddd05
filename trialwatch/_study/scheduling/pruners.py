"""Asks a study's pruner, and puts its answer into words."""

from weakref import WeakKeyDictionary

import optuna
from optuna.pruners import NopPruner
from optuna.trial import FrozenTrial

from trialwatch._core import optuna_private
from trialwatch._core.ranking import is_feasible
from trialwatch._core.text import format_value
from trialwatch._run.outcome import GO_ON, Decision, prune
from trialwatch.pruning import OutlookPruner

_KNOWN: WeakKeyDictionary[optuna.Study, tuple[object, int, set[int]]] = WeakKeyDictionary()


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
        if out := _infeasible(study, trials) - {trial.number}:
            study = optuna_private.study_view(
                study, lambda _: [t for t in trials if t.number not in out]
            )
    return pruner.prune(study, optuna_private.frozen(trial))


def _infeasible(study: optuna.Study, trials: list[FrozenTrial]) -> set[int]:
    """Those before the first unfinished trial are looked at once, and not at every report."""
    identity = optuna_private.study_identity(study)
    whose, settled, found = _KNOWN.get(study, (None, 0, set()))
    settled, found = (settled, found) if whose == identity else (0, set())
    found = {number for number in found if number < settled}
    found |= {other.number for other in trials[settled:] if not is_feasible(other)}
    while settled < len(trials) and trials[settled].state.is_finished():
        settled += 1
    _KNOWN[study] = (identity, settled, found)
    return found


def ask_pruner(trial: optuna.Trial, values: list[float]) -> Decision:
    pruner, why = trial.study.pruner, None
    if len(values) > 1 or type(pruner).prune is OutlookPruner.prune:
        why = explanation(trial)
    elif should_prune(trial):
        why = f"{type(pruner).__name__} judged {format_value(values[0])} not good enough"
    return prune("pruned", why) if why else GO_ON
