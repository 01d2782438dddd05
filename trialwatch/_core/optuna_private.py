"""Every use of Optuna's private names. `tests/storage/test_optuna_private.py` holds them."""

import copy
from collections.abc import Callable, Container
from functools import partial
from typing import Any, cast

import optuna
from optuna.distributions import BaseDistribution
from optuna.samplers import QMCSampler, TPESampler
from optuna.samplers._lazy_random_state import LazyRandomState as LazyRandomState
from optuna.study._frozen import FrozenStudy as FrozenStudy
from optuna.trial import FrozenTrial, TrialState

from trialwatch._core import keys

Adjust = Callable[[str, BaseDistribution, Any], Any]  # from the value proposed to the one used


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


def suggest(trial: optuna.Trial, name: str, distribution: BaseDistribution, adjust: Adjust) -> Any:
    """`trial.suggest_*`, with the sampler's proposal adjusted before it is stored."""
    stored = trial._cached_frozen_trial.distributions
    if name not in stored and name not in trial._fixed_params and not distribution.single():
        if trial._is_relative_param(name, distribution):
            proposal = trial.relative_params[name]
        else:
            study = optuna.pruners._filter_study(trial.study, latest := frozen(trial))
            proposal = trial.study.sampler.sample_independent(study, latest, name, distribution)
        trial._fixed_params = trial._fixed_params | {name: adjust(name, distribution, proposal)}
    return optuna.Trial._suggest(trial, name, distribution)


def route_suggestions(trial: optuna.Trial, to: Callable[[str, BaseDistribution], Any]) -> None:
    override(trial, "_suggest", to)


def override(trial: optuna.Trial, method: str, replacement: Callable[..., Any]) -> None:
    """For this trial alone. Pickled or copied, it has Optuna's own method again."""
    setattr(trial, method, _Override(trial, method, replacement))


class _Override:
    def __init__(self, trial: optuna.Trial, method: str, replacement: Callable[..., Any]) -> None:
        self._trial, self._method, self._replacement = trial, method, replacement

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self._replacement(*arguments, **named)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (getattr(optuna.Trial, self._method), self._trial)


def study_identity(study: optuna.Study) -> tuple[object, ...]:
    """Equal for every object that stands for the same study, with the same trials excluded."""
    return study._storage, study._study_id, getattr(study._storage, "excluded", None)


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


def whole_study(study: optuna.Study) -> optuna.Study:
    """Under Hyperband, a sampler is given only a bracket of the study."""
    return getattr(study, "_study", study)


def set_system_attr_from_sampler(
    study: optuna.Study, trial: FrozenTrial, key: str, value: Any
) -> None:
    """A system attribute from a sampler. Optuna's copy of the running trial gets it too."""
    study._storage.set_trial_system_attr(trial._trial_id, key, value)
    trial.system_attrs[key] = value


def study_view(
    study: optuna.Study, change: Callable[[list[FrozenTrial]], list[FrozenTrial]]
) -> optuna.Study:
    """The study for a sampler or a pruner to read, with its list of trials changed."""
    view = copy.copy(whole_study(study))
    vars(view).update(stop=study.stop)
    view._storage = cast(Any, _StorageView(study._storage, change))
    return view


class _StorageView:
    def __init__(
        self, storage: Any, change: Callable[[list[FrozenTrial]], list[FrozenTrial]]
    ) -> None:
        self._storage, self._change = storage, change
        self._changed: list[FrozenTrial] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._storage, name)

    def get_all_trials(
        self, study_id: int, deepcopy: bool = True, states: Container[TrialState] | None = None
    ) -> list[FrozenTrial]:
        if self._changed is None:
            self._changed = self._change(self._storage.get_all_trials(study_id, deepcopy=False))
        trials = [trial for trial in self._changed if states is None or trial.state in states]
        return copy.deepcopy(trials) if deepcopy else trials


def set_metric_names(study: optuna.Study, names: list[str]) -> None:
    """`study.set_metric_names`, without its warning of being experimental."""
    study._storage.set_study_system_attr(study._study_id, keys.METRIC_NAMES, names)
