"""Pruning and sampling that save epochs, for any Optuna study.

study = optuna.create_study(sampler=ForecastSampler(), pruner=ForecastPruner())
"""

from trialwatch.pruning._forecast import ForecastPruner, ForecastSampler
from trialwatch.pruning._outlook import OutlookPruner, OutlookSampler

__all__ = ["ForecastPruner", "ForecastSampler", "OutlookPruner", "OutlookSampler"]
