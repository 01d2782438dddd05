"""Asks a study's Optuna pruner whether a trial goes on, and puts its answer into words."""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import optuna
from optuna.pruners import BasePruner, NopPruner
from optuna.trial import FrozenTrial

from trialwatch._core import optuna_private
from trialwatch._core.ranking import is_feasible
from trialwatch._core.text import format_value
from trialwatch._run.outcome import GO_ON, Decision, prune
from trialwatch.pruning import OutlookPruner


def ask_pruner(trial: optuna.Trial, values: list[float]) -> Decision:
    """The decision on the trial, now that it has reported `values`.

    Our own pruners say why they stop a trial, and are the only ones that judge several objectives.
    """
    pruner = trial.study.pruner
    why = None
    if _decides_by_explaining(pruner) or len(values) > 1:
        why = explanation(trial)
    elif should_prune(trial):
        why = f"{type(pruner).__name__} judged {format_value(values[0])} not good enough"
    return prune("pruned", why) if why else GO_ON


def _decides_by_explaining(pruner: BasePruner) -> bool:
    """True for `OutlookPruner` and its subclass `ForecastPruner`, which is `pruner: auto`.

    It is false for a subclass of the user's that overrides `prune`.
    """
    return type(pruner).prune is OutlookPruner.prune


def explanation(trial: optuna.Trial) -> str | None:
    """Why the study's pruner stops the trial, if it does and can say."""
    pruner = trial.study.pruner
    if not isinstance(pruner, OutlookPruner):
        return None
    return pruner.explain(trial.study, optuna_private.frozen(trial))


def should_prune(trial: optuna.Trial) -> bool:
    """`trial.should_prune()`, with the trials that broke a constraint hidden from the pruner.

    Optuna's pruners know no constraints, and would stop a trial for trailing one that cannot win.
    """
    study, pruner = trial.study, trial.study.pruner
    if len(study.directions) > 1:
        return optuna.Trial.should_prune(trial)  # which raises Optuna's own error
    if not isinstance(pruner, (OutlookPruner, NopPruner)):
        trials = study.get_trials(deepcopy=False)
        hidden = _infeasible_numbers(study, trials) - {trial.number}
        if hidden:
            shown = [other for other in trials if other.number not in hidden]
            study = optuna_private.study_view(study, lambda _: shown)
    return pruner.prune(study, optuna_private.frozen(trial))


@dataclass
class _SettledTrials:
    """What is known of the trials before a study's first unfinished one, which cannot change."""

    study_identity: object
    count: int = 0
    infeasible: set[int] = field(default_factory=set)


_SETTLED: WeakKeyDictionary[optuna.Study, _SettledTrials] = WeakKeyDictionary()


def _infeasible_numbers(study: optuna.Study, trials: list[FrozenTrial]) -> set[int]:
    """The trials that have broken a constraint. A settled one is not read again at each report."""
    identity = optuna_private.study_identity(study)
    settled = _SETTLED.get(study)
    if settled is None or settled.study_identity != identity:
        settled = _SETTLED[study] = _SettledTrials(identity)

    count = settled.count  # a local, as `study.optimize(n_jobs=…)` asks from several threads
    while count < len(trials) and trials[count].state.is_finished():
        if not is_feasible(trials[count]):
            settled.infeasible.add(trials[count].number)
        count += 1
    settled.count = count
    return settled.infeasible | {other.number for other in trials[count:] if not is_feasible(other)}
