"""The attributes that trialwatch adds to Optuna's. They are part of the stored format."""

import os
import re
from collections.abc import Mapping
from typing import Any

FORMAT_VERSION = 1

# A study's user attributes: the dashboard's rename drops system attributes.
FORMAT = "trialwatch:format"
SEED = "trialwatch:seed"
LAUNCH = "trialwatch:launch:"  # + the launch's number

# A trial's system attributes.
LEASE = "trialwatch:lease"
PARAMS = "trialwatch:params"  # as the function got them, constants too
RUN_SEED = "trialwatch:seed"
LAST_STEP = "trialwatch:last_step"  # the step at which the current loop plans to end
PACE = "trialwatch:pace"  # [epochs planned, samples a second], for the live view
CURVE = "trialwatch:curve:"  # + step: the reports of a multi-objective trial
RERUN = "trialwatch:rerun"  # {uid, repeat, params} of the trial that it repeats

# Optuna's own. Their names are private to it, so a test holds them to its behaviour.
FIXED_PARAMS = "fixed_params"
METRIC_NAMES = "study:metric_names"
RUNG = "completed_rung_"
ARTIFACT = "artifacts:"
NOTE = ("dashboard:{}:note_ver", "dashboard:{}:note_str:0")  # of a study; {} is a trial's id


def curve_in(system_attrs: Mapping[str, Any]) -> dict[int, list[float]]:
    found = [(key, value) for key, value in system_attrs.items() if key.startswith(CURVE)]
    return dict(sorted((int(key.removeprefix(CURVE)), value) for key, value in found))


def new_uid(number: int) -> str:
    return f"{number:04d}-{os.urandom(4).hex()}"  # not `random`, which the run's seed fixes


def is_uid(text: object, number: int) -> bool:
    """Whether it is a uid of ours for this trial, and so safe as a folder's name."""
    start, _, suffix = str(text).partition("-")
    return start == f"{number:04d}" and re.fullmatch("[0-9a-f]{8}", suffix) is not None
