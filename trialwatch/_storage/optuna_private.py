"""Every use of Optuna's private names. `tests/storage/test_optuna_private.py` holds them."""

import copy
from collections.abc import Callable, Container
from typing import Any, cast

import optuna
from optuna.samplers import QMCSampler, TPESampler
from optuna.study._frozen import FrozenStudy as FrozenStudy
from optuna.trial import FrozenTrial, TrialState

from trialwatch._storage import keys


def trial_id(trial: optuna.Trial | FrozenTrial) -> int:
    return trial._trial_id


def set_system_attr(trial: optuna.Trial, key: str, value: Any) -> None:
    trial.storage.set_trial_system_attr(trial._trial_id, key, value)


def frozen(trial: optuna.Trial) -> FrozenTrial:
    """The running trial as a pruner gets it."""
    return trial._get_latest_trial()


def open_trial(study: optuna.Study, trial_id: int) -> optuna.Trial:
    """`study.ask()` for a trial that is already claimed."""
    study._thread_local.cached_all_trials = None
    study._thread_local.in_optimize_loop = True  # so that `study.stop()` is allowed
    return optuna.Trial(study, trial_id)


def after_trial(trial: optuna.Trial, state: TrialState, values: list[float] | None) -> None:
    """The sampler's part of `study.tell()`."""
    trial.study._thread_local.cached_all_trials = None
    stored = trial.storage.get_trial(trial._trial_id)
    study = optuna.pruners._filter_study(trial.study, stored)
    study.sampler.after_trial(study, stored, state, values)


def stop_requested(study: optuna.Study) -> bool:
    return study._stop_flag


def pin_qmc(sampler: QMCSampler, seed: int, index: int) -> None:
    """Take point `index` of one sequence; the sampler's own counter races between workers."""
    sampler._seed = seed
    sampler._find_sample_id = lambda *_: index  # type: ignore[method-assign]


def share_search_space(sampler: TPESampler, other: TPESampler) -> None:
    """A new sampler would else compare the distributions of every trial again."""
    sampler._search_space = other._search_space


def schema(dialect: str) -> tuple[list[str], int]:
    """The statements that create Optuna's tables, and their schema version."""
    from optuna.storages._rdb import models
    from sqlalchemy import create_mock_engine

    made: list[Any] = []
    engine = create_mock_engine(f"{dialect}://", lambda statement, *_: made.append(statement))
    models.BaseModel.metadata.create_all(engine, checkfirst=False)
    return [str(each.compile(dialect=engine.dialect)) for each in made], int(models.SCHEMA_VERSION)


def seen_as(
    study: optuna.Study, change: Callable[[list[FrozenTrial]], list[FrozenTrial]]
) -> optuna.Study:
    """The study for a sampler to read, with its list of trials changed."""
    return cast(optuna.Study, _StudyView(study, change))


class _StudyView:
    def __init__(
        self, study: optuna.Study, change: Callable[[list[FrozenTrial]], list[FrozenTrial]]
    ) -> None:
        self._study, self._change = study, change
        self._changed: list[FrozenTrial] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._study, name)

    def _get_trials(
        self,
        deepcopy: bool = True,
        states: Container[TrialState] | None = None,
        use_cache: bool = False,
    ) -> list[FrozenTrial]:
        if self._changed is None:
            self._changed = self._change(self._study._get_trials(deepcopy=False))
        trials = [trial for trial in self._changed if states is None or trial.state in states]
        return copy.deepcopy(trials) if deepcopy else trials

    get_trials = _get_trials
    trials = property(_get_trials)


def set_metric_names(study: optuna.Study, names: list[str]) -> None:
    """`study.set_metric_names`, without its warning of being experimental."""
    study._storage.set_study_system_attr(study._study_id, keys.METRIC_NAMES, names)
