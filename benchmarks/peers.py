"""The searches that ours is measured against, each driven through its own ask-and-tell interface.

    tpe          Optuna's default: TPE with the median pruner
    gp           Optuna's GPSampler with the median pruner
    asha         TPE with successive halving
    random       random points, with no pruning
    priorband    NePS's PriorBand, whose promoted trials go on from where they paused
    cqr          Syne Tune's ASHACQR

None of them knows its budget, so one long search also gives the result of every shorter one. The
last two need the `peers` extra, and are imported only when they are asked for.
"""

import itertools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import optuna
from optuna import distributions, pruners, samplers
from optuna.trial import TrialState

from benchmarks.problems import Point, Problem, Space, is_whole, lowest
from benchmarks.rows import Result, Row
from trialwatch._core.seeds import derive_seed, seed_everything

FIDELITY = "epoch"  # the name under which NePS and Syne Tune are told how far a trial has come


class Evaluation(NamedTuple):
    """One stretch of training that a peer asked for."""

    point: Point
    epochs: int  # that it cost
    value: float  # the lowest so far
    # Optuna recommends its best complete trial. NePS and Syne Tune recommend the lowest value that
    # they were told, however short its training.
    can_win: bool


def search(
    problem: Problem, rows: Sequence[Row], seed: int, baseline: Point | None = None
) -> dict[Row, Result]:
    """The result of each row, from one search. The rows differ only in their limits."""
    evaluations = PEERS[rows[0].method](problem, seed, baseline)
    history: list[Evaluation] = []
    histories: dict[Row, list[Evaluation]] = {}
    spent = 0
    for evaluation in evaluations:
        history.append(evaluation)
        spent += evaluation.epochs
        for row in rows:
            is_at_limit = spent >= row.epochs(problem) or len(history) >= row.trials
            if is_at_limit and row not in histories:
                histories[row] = list(history)
        if histories.keys() == set(rows):
            break

    true_values: dict[str, float] = {}  # a winner often stays, and is then trained again only once
    results = {}
    for row in rows:
        done = histories.get(row, history)  # a grid may be used up before the limit
        winner = min([each for each in done if each.can_win] or done, key=lambda each: each.value)
        key = repr(winner.point)
        if key not in true_values:
            true_values[key] = problem.true_value(winner.point, seed)
        trainings = sum(each.epochs for each in done) / problem.epochs
        results[row] = Result(winner.point, winner.value, true_values[key], trainings)
    return results


# --- Optuna --------------------------------------------------------------------------------------


def optuna_study(method: str, seed: int) -> optuna.Study:
    """A new study in memory, with the sampler and pruner of one of Optuna's methods."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    match method:
        case "tpe":
            sampler, pruner = samplers.TPESampler(seed=seed), pruners.MedianPruner()
        case "gp":
            sampler, pruner = samplers.GPSampler(seed=seed), pruners.MedianPruner()
        case "asha":
            sampler = samplers.TPESampler(seed=seed)
            pruner = pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=3)
        case "random":
            sampler, pruner = samplers.RandomSampler(seed=seed), pruners.NopPruner()
    return optuna.create_study(sampler=sampler, pruner=pruner)


def optuna_trials(study: optuna.Study, problem: Problem, seed: int) -> Iterator[Evaluation]:
    """Train one trial of the study after another, until a grid is used up or for ever.

    Optuna may draw a point of a grid twice. That would waste its budget, so a random untried point
    takes the place of a repeat.
    """
    search_space = _optuna_space(problem.space)
    tried: list[Point] = []
    random = np.random.default_rng(seed)
    while True:
        untried = [point for point in problem.grid if point not in tried]
        if problem.grid and not untried:
            return
        trial = study.ask(search_space)
        if problem.grid and trial.params in tried:
            study.tell(trial, state=TrialState.FAIL)  # which samplers and pruners ignore
            study.enqueue_trial(untried[random.integers(len(untried))])
            continue
        tried.append(trial.params)
        if problem.is_missing(trial.params):
            study.tell(trial, state=TrialState.PRUNED)
            continue
        yield _train_optuna_trial(trial, problem, derive_seed(seed, trial.number))


def _train_optuna_trial(trial: optuna.Trial, problem: Problem, seed: int) -> Evaluation:
    values = []
    is_pruned = False
    for epoch, value in enumerate(problem.curve(trial.params, seed)):
        values.append(value)
        trial.report(value, epoch)
        has_diverged = not math.isfinite(value)
        is_pruned = has_diverged or (not problem.is_last(epoch) and trial.should_prune())
        if is_pruned:
            break
    if is_pruned:
        trial.study.tell(trial, state=TrialState.PRUNED)
    else:
        trial.study.tell(trial, lowest(values))
    return Evaluation(trial.params, len(values), lowest(values), can_win=not is_pruned)


def _optuna(
    method: str, problem: Problem, seed: int, baseline: Point | None
) -> Iterator[Evaluation]:
    study = optuna_study(method, seed)
    if baseline:
        study.enqueue_trial(baseline)
    return optuna_trials(study, problem, seed)


def _optuna_space(space: Space) -> dict[str, distributions.BaseDistribution]:
    search_space: dict[str, distributions.BaseDistribution] = {}
    for name, form in space.items():
        if isinstance(form, list):
            search_space[name] = distributions.CategoricalDistribution(form)
        elif is_whole(form):
            search_space[name] = distributions.IntDistribution(**form)
        else:
            search_space[name] = distributions.FloatDistribution(**form)
    return search_space


# --- NePS ----------------------------------------------------------------------------------------


def _priorband(problem: Problem, seed: int, baseline: Point | None) -> Iterator[Evaluation]:
    """PriorBand, with the baseline as its prior and its first point. With none, it is Hyperband."""
    import neps

    parameters: dict[str, Any] = {}
    for name, form in problem.space.items():
        prior = baseline[name] if baseline else None
        if isinstance(form, list):
            parameters[name] = neps.HPOCategorical(form, prior=prior)
        else:
            number = neps.HPOInteger if is_whole(form) else neps.HPOFloat
            is_log = form.get("log", False)
            parameters[name] = number(form["low"], form["high"], log=is_log, prior=prior)
    parameters[FIDELITY] = neps.HPOInteger(1, int(problem.epochs), is_fidelity=True)

    seed_everything(seed)  # NePS draws from the global generators
    first = "highest_fidelity" if baseline else False  # the others train it whole, too
    algorithm = neps.algorithms.priorband(neps.SearchSpace(parameters), sample_prior_first=first)
    optimizer = neps.AskAndTell(algorithm)
    paused: dict[str, tuple[Iterator[float], list[float]]] = {}  # each curve, and its values so far
    for number in itertools.count():
        trial = optimizer.ask()
        point = {name: trial.config[name] for name in problem.space}
        if trial.metadata.previous_trial_id is None:
            curve, values = problem.curve(point, derive_seed(seed, number)), []
        else:
            curve, values = paused.pop(trial.metadata.previous_trial_id)

        epochs_before = len(values)
        while len(values) < trial.config[FIDELITY] and all(map(math.isfinite, values)):
            values.append(next(curve))
        paused[trial.id] = (curve, values)

        is_sound = all(map(math.isfinite, values))
        optimizer.tell(trial, lowest(values) if is_sound else math.inf)
        yield Evaluation(point, len(values) - epochs_before, lowest(values), can_win=is_sound)


# --- Syne Tune -----------------------------------------------------------------------------------


def _asha_cqr(problem: Problem, seed: int, baseline: Point | None) -> Iterator[Evaluation]:
    """ASHACQR with its defaults, called as Syne Tune's `Tuner` calls a scheduler."""
    from syne_tune.backend.trial_status import Trial
    from syne_tune.optimizer.baselines import ASHACQR
    from syne_tune.optimizer.scheduler import SchedulerDecision

    logging.getLogger("syne_tune").setLevel(logging.ERROR)  # it warns of its own arguments
    seed_everything(seed)  # a few of its draws are from NumPy's global generator
    scheduler = ASHACQR(
        {name: _syne_tune_domain(form) for name, form in problem.space.items()},
        metric="loss",
        time_attr=FIDELITY,
        max_t=int(problem.epochs),
        random_seed=seed,
        points_to_evaluate=[baseline] if baseline else None,
    )
    for number in itertools.count():
        point = scheduler.suggest().config
        trial = Trial(number, point, datetime.now())
        scheduler.on_trial_add(trial)
        values = []
        for value in problem.curve(point, derive_seed(seed, number)):
            values.append(value)
            has_diverged = not math.isfinite(value)
            # Its model takes no NaN, and would learn nothing from a trial that failed.
            report = {"loss": problem.worst if has_diverged else value, FIDELITY: len(values)}
            decision = scheduler.on_trial_result(trial, report)
            if has_diverged or decision == SchedulerDecision.STOP:  # as it is at `max_t`
                break
        scheduler.on_trial_remove(trial)
        yield Evaluation(point, len(values), lowest(values), can_win=not has_diverged)


def _syne_tune_domain(form: Any) -> Any:
    from syne_tune import config_space

    if isinstance(form, list):
        return config_space.choice(form)
    if is_whole(form):
        domain = config_space.lograndint if form.get("log") else config_space.randint
    else:
        domain = config_space.loguniform if form.get("log") else config_space.uniform
    return domain(form["low"], form["high"])


PEERS: dict[str, Callable[[Problem, int, Point | None], Iterator[Evaluation]]] = {
    **{method: partial(_optuna, method) for method in ("tpe", "gp", "asha", "random")},
    "priorband": _priorband,
    "cqr": _asha_cqr,
}

# The module that each of these peers imports. Both need to be told a training's length.
MULTI_FIDELITY_MODULES = {"priorband": "neps", "cqr": "syne_tune"}
