"""trialwatch watches the trials of a hyperparameter search: PyTorch, on Optuna."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from trialwatch import observers
    from trialwatch._errors import InputError, SearchError
    from trialwatch._run.evaluation import Evaluation, evaluate
    from trialwatch._run.history_file import read_history
    from trialwatch._run.observer import Metric, Observer
    from trialwatch._run.retrieval import retrieval_recall
    from trialwatch._run.run import Run
    from trialwatch._run.steps import classification, regression
    from trialwatch._search import search
    from trialwatch._tuning.watch import watch

__all__ = [
    "Evaluation",
    "InputError",
    "Metric",
    "Observer",
    "Run",
    "SearchError",
    "classification",
    "evaluate",
    "observers",
    "read_history",
    "regression",
    "retrieval_recall",
    "search",
    "watch",
]

# Imported on first use, so that the command starts quickly.
_HOMES = {
    "Evaluation": "_run.evaluation",
    "InputError": "_errors",
    "Metric": "_run.observer",
    "Observer": "_run.observer",
    "Run": "_run.run",
    "SearchError": "_errors",
    "classification": "_run.steps",
    "evaluate": "_run.evaluation",
    "read_history": "_run.history_file",
    "regression": "_run.steps",
    "retrieval_recall": "_run.retrieval",
    "search": "_search",
    "watch": "_tuning.watch",
}


def __getattr__(name: str) -> Any:
    if name == "observers":
        return importlib.import_module("trialwatch.observers")
    if name not in _HOMES:
        raise AttributeError(f"module 'trialwatch' has no attribute '{name}'")
    found = globals()[name] = getattr(importlib.import_module(f"trialwatch.{_HOMES[name]}"), name)
    return found


def __dir__() -> list[str]:
    return __all__
