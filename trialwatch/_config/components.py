"""Builds the study's pruner."""

from typing import Any, cast

from optuna import pruners
from optuna.pruners import BasePruner

from trialwatch._config import imports
from trialwatch._config.study_file import StudyFile
from trialwatch.pruning import OutlookPruner

KNOWN: dict[str, type[BasePruner]] = {
    "auto": OutlookPruner,
    "none": pruners.NopPruner,
    "median": pruners.MedianPruner,
    "percentile": pruners.PercentilePruner,
    "asha": pruners.SuccessiveHalvingPruner,
    "hyperband": pruners.HyperbandPruner,
    "threshold": pruners.ThresholdPruner,
}


def default_options(name: Any, report_every: int | None) -> dict[str, Any]:
    if name in ("asha", "hyperband"):  # left to itself, each worker would guess its own
        return {"min_resource": report_every or 1}
    return {"percentile": 25.0} if name == "percentile" else {}


def build_pruner(study: StudyFile) -> BasePruner:
    name, options = study.settings.pruner
    kind = KNOWN.get(name) if isinstance(name, str) else None
    options = default_options(name, study.settings.report_every) | options
    named = kind or imports.resolve(name, study, ("pruner",))
    return cast(BasePruner, imports.instance(named, options, BasePruner, study, ("pruner",)))
