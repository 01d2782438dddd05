"""Pruning and sampling that save epochs, for any Optuna study.

study = optuna.create_study(sampler=OutlookSampler(), pruner=OutlookPruner())
"""

from trialwatch.pruning._pruner import OutlookPruner
from trialwatch.pruning._sampler import OutlookSampler

__all__ = ["OutlookPruner", "OutlookSampler"]
