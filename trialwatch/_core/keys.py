"""The attributes that trialwatch adds to Optuna's. They are part of the stored format."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

from trialwatch._core import ranking

FORMAT_VERSION = 1

# A study's user attributes: the dashboard's rename drops system attributes.
FORMAT = "trialwatch:format"
SEED = "trialwatch:seed"
LAUNCH = "trialwatch:launch:"  # + the launch's number
EXCLUDED = ranking.EXCLUDED  # their numbers
CODE = "trialwatch:code"  # what trains it. On a trial: the version of that under which it began.
SET_ASIDE = "trialwatch:set_aside"  # the name that it had before `changed: fresh`
WARM_FROM = "trialwatch:warm_from"  # the study that was set aside for this one

RERUNS_SUFFIX = ".rerun"  # after a study's name, it names the study of its reruns

# A trial's system attributes.
LEASE = "trialwatch:lease"
PARAMS = "trialwatch:params"  # as the function got them, constants too
GROUPS = "trialwatch:groups"  # the path of each parameter that is in a group
RUN_SEED = "trialwatch:seed"
LAST_STEP = "trialwatch:last_step"  # the step at which the current loop plans to end
PACE = "trialwatch:pace"  # [epochs planned, samples a second], for the live view
CURVE = "trialwatch:curve:"  # + step: the reports of a multi-objective trial
RERUN = "trialwatch:rerun"  # {uid, params} of its original; {repeat, constants, seconds, code}
RETRY = "trialwatch:retry"  # the number of the trial whose point it tries again
HAD_WEIGHTS = "trialwatch:had_weights"  # it completed with a best.pt, which may be gone by now
DOUBTED = "trialwatch:doubted"  # the file that was edited before it had surely read it
FOLDS = "trialwatch:folds"  # its reports are folds of a cross-validation, and no learning curve
STOP = "trialwatch:stop"  # someone has asked for its end
SECONDS = "trialwatch:seconds"  # of training, over all attempts
FORECAST = "trialwatch:forecast"  # what the sampler leaves for the pruner
CONSTRAINED = "trialwatch:constrained"  # it has constraints, whose values are not known yet

# A trial's user attributes. What the user sets under one of these names goes to THEIRS + name.
RESERVED = ("uid", "epochs", "reason")
RESERVED_PREFIXES = ("best/", "best_epoch/", "at_best/", "final/")
USERS_PREFIX = "user/"

# Optuna's own. Their names are private to it, so a test holds them to its behaviour.
FIXED_PARAMS = "fixed_params"
METRIC_NAMES = "study:metric_names"
CONSTRAINTS = "constraints"  # a list; or, with ":" and a name, one value
RUNG = "completed_rung_"
ARTIFACT = "artifacts:"
NOTE = ("dashboard:{}:note_ver", "dashboard:{}:note_str:0")  # of a study; {} is a trial's id


def constraints_in(system_attrs: Mapping[str, Any]) -> dict[str, float]:
    """As `FrozenTrial.constraints`."""
    found = {str(index): v for index, v in enumerate(system_attrs.get(CONSTRAINTS) or ())}
    named = f"{CONSTRAINTS}:"
    return found | {k[len(named) :]: v for k, v in system_attrs.items() if k.startswith(named)}


def kind_of_rerun(about: Mapping[str, Any]) -> str:
    """Equal for repeats that may be compared."""
    kind = [about.get("constants", {}), about.get("seconds"), about.get("code")]
    return json.dumps(kind, sort_keys=True)


def is_reserved(key: str) -> bool:
    return key in RESERVED or str(key).startswith(RESERVED_PREFIXES)


def new_uid(number: int) -> str:
    return f"{number:04d}-{os.urandom(4).hex()}"  # not `random`, which the run's seed fixes


def is_uid(text: object, number: int) -> bool:
    """Whether it is a uid of ours for this trial, and so safe as a folder's name."""
    start, _, suffix = str(text).partition("-")
    return start == f"{number:04d}" and re.fullmatch("[0-9a-f]{8}", suffix) is not None


def own_attrs(trial: ranking.AnyTrial) -> dict[str, Any]:
    """A trial's user attributes, if trialwatch ran it. Those of others may only look like ours."""
    is_ours = PARAMS in trial.system_attrs or is_uid(trial.user_attrs.get("uid"), trial.number)
    return trial.user_attrs if is_ours else {}


def closed_epochs(trial: ranking.AnyTrial) -> int:
    """The epochs that a trial has closed. For one that plain Optuna ran, its reports."""
    attrs = own_attrs(trial)
    closed = attrs.get("epochs", 0) if attrs else None
    return closed if type(closed) is int else len(trial.intermediate_values)


def planned_epochs(trial: ranking.AnyTrial) -> int | None:
    """The epochs after which a trial's loop was to end, once its first epoch has told."""
    planned: int | None = trial.system_attrs.get(PACE, [None])[0]
    return planned
