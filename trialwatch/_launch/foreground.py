"""One trial in this process, unpruned, with a study in memory and a folder that is thrown away."""

import os
import secrets
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import optuna

from trialwatch._config.parameters import Constant, suggested
from trialwatch._config.study_file import StudyFile
from trialwatch._core import keys, optuna_private
from trialwatch._core.masking import MaskedStream
from trialwatch._core.seeds import derive_seed, seed_everything
from trialwatch._launch.isolation import fresh_torch
from trialwatch._launch.resources import environments, join_process_group, rank_environment
from trialwatch._objectives.prepare import prepare
from trialwatch._objectives.program.objective import ProgramObjective
from trialwatch._objectives.program.reading.reader import Shown
from trialwatch._run.outcome import Outcome
from trialwatch._run.record import Record
from trialwatch._run.run import RunSpec
from trialwatch._storage.cache import freeze
from trialwatch._storage.records import StoredTrial
from trialwatch._study.reruns import params_of_rerun

Began = Callable[[dict[str, Any], int], None]  # is told the parameters and the seed


def try_one(study: StudyFile, original: StoredTrial | None, began: Began, shown: Shown) -> Outcome:
    seed = (
        secrets.randbits(31) if study.settings.seed is None else derive_seed(study.settings.seed, 0)
    )
    with tempfile.TemporaryDirectory(prefix="trialwatch-") as scratch, _as_a_worker(study, scratch):
        objective = prepare(study).objective
        if isinstance(objective, ProgramObjective):
            objective.shown = shown
        changed = {
            name: kind.value
            for name, kind in study.space.parameters.items()
            if isinstance(kind, Constant) and study.document.is_overridden(("space", name))
        }
        space, trial = objective.space, _trial_in_memory(study, original, seed, changed)
        if original is None:
            params = space.draw(trial)
        else:
            seed = original.system_attrs.get(keys.RUN_SEED, seed)
            params = params_of_rerun(space, freeze(original).params, original.params, changed)
        began(params, seed)
        seed_everything(seed)
        uid = keys.new_uid(trial.number)
        spec = RunSpec(uid, seed, Path(scratch, uid), objective.goal, Record(trial))
        with fresh_torch():
            return objective.run(spec, params)


def _trial_in_memory(
    study: StudyFile, original: StoredTrial | None, seed: int, changed: dict[str, Any]
) -> optuna.Trial:
    """It has the original's number and draws, for a function that asks for them."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    memory = optuna.create_study(
        directions=study.settings.direction,
        sampler=optuna.samplers.RandomSampler(seed),
        pruner=optuna.pruners.NopPruner(),
    )
    if original is not None:
        memory.add_trials(
            [optuna.create_trial(state=optuna.trial.TrialState.FAIL)] * original.number
        )
    memory.enqueue_trial((freeze(original).params if original else {}) | changed)
    trial = memory.ask()
    optuna_private.route_suggestions(trial, partial(suggested, trial))
    return trial


@contextmanager
def _as_a_worker(study: StudyFile, scratch: str) -> Iterator[None]:
    """With its threads and GPUs, on which the last digits depend; and one rank at most."""
    settings, before = study.settings, dict(os.environ)
    with ExitStack() as stack:
        stack.callback(os.environ.update, before)
        stack.callback(os.environ.clear)
        stack.callback(setattr, sys, "argv", sys.argv)
        sys.argv = sys.argv[:1]
        stack.enter_context(redirect_stdout(MaskedStream(sys.stdout)))
        stack.enter_context(redirect_stderr(MaskedStream(sys.stderr)))
        os.environ.update({} if settings.cluster else environments(study, settings.workers)[0])
        if settings.ranks > 1 and not settings.command:
            os.environ.update(rank_environment(0, 1, Path(scratch), 0))
            join_process_group()
            stack.callback(sys.modules["torch.distributed"].destroy_process_group)
        yield
