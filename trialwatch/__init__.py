"""trialwatch watches the trials of a hyperparameter search: PyTorch, on Optuna."""

import importlib
from typing import TYPE_CHECKING, Any

from trialwatch._version import __version__ as __version__

if TYPE_CHECKING:
    from trialwatch import observers as observers
    from trialwatch._errors import InputError as InputError
    from trialwatch._errors import SearchError as SearchError
    from trialwatch._evaluation.evaluation import Evaluation as Evaluation
    from trialwatch._evaluation.evaluation import evaluate as evaluate
    from trialwatch._evaluation.retrieval import retrieval_recall as retrieval_recall
    from trialwatch._evaluation.steps import classification as classification
    from trialwatch._evaluation.steps import regression as regression
    from trialwatch._metrics.history_file import read_history as read_history
    from trialwatch._objectives.watch import watch as watch
    from trialwatch._run.observer import Metric as Metric
    from trialwatch._run.observer import Observer as Observer
    from trialwatch._run.run import Run as Run
    from trialwatch._search import load as load
    from trialwatch._search import search as search

# Imported on first use, so that the command starts quickly.
_HOMES = {
    "Evaluation": "_evaluation.evaluation",
    "InputError": "_errors",
    "Metric": "_run.observer",
    "Observer": "_run.observer",
    "Run": "_run.run",
    "SearchError": "_errors",
    "classification": "_evaluation.steps",
    "evaluate": "_evaluation.evaluation",
    "load": "_search",
    "read_history": "_metrics.history_file",
    "regression": "_evaluation.steps",
    "retrieval_recall": "_evaluation.retrieval",
    "search": "_search",
    "watch": "_objectives.watch",
}
__all__ = [*_HOMES, "observers"]


def __getattr__(name: str) -> Any:
    if name == "observers":
        return importlib.import_module("trialwatch.observers")
    if name not in _HOMES:
        raise AttributeError(f"module 'trialwatch' has no attribute '{name}'")
    found = globals()[name] = getattr(importlib.import_module(f"trialwatch.{_HOMES[name]}"), name)
    return found


def __dir__() -> list[str]:
    return __all__
