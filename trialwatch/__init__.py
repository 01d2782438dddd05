"""trialwatch watches the trials of a hyperparameter search: PyTorch, on Optuna.

    def train(run, lr):
        for epoch in run.epochs(20):
            ...
            run.log("val", loss=loss)

    study = trialwatch.search("study.yaml", trials=50)

The public names are those below, and the packages `pruning` and `integrations`. Each is imported
on first use, so that the `trialwatch` command starts quickly, and only what trains imports torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from trialwatch._core.version import __version__ as __version__

if TYPE_CHECKING:
    from trialwatch import observers as observers
    from trialwatch._commands.api import load as load
    from trialwatch._commands.api import rerun as rerun
    from trialwatch._commands.api import search as search
    from trialwatch._commands.study_results import results as results
    from trialwatch._core.errors import InputError as InputError
    from trialwatch._core.errors import SearchError as SearchError
    from trialwatch._objectives.watch import watch as watch
    from trialwatch._run.metrics.evaluation import Evaluation as Evaluation
    from trialwatch._run.metrics.evaluation import evaluate as evaluate
    from trialwatch._run.metrics.history_file import read_history as read_history
    from trialwatch._run.metrics.steps import classification as classification
    from trialwatch._run.metrics.steps import regression as regression
    from trialwatch._run.metrics.steps import retrieval_recall as retrieval_recall
    from trialwatch._run.observer import Metric as Metric
    from trialwatch._run.observer import Observer as Observer
    from trialwatch._run.run import Run as Run

# The module that defines each public name. Type checkers read the same list above.
_MODULE_OF = {
    "Evaluation": "_run.metrics.evaluation",
    "InputError": "_core.errors",
    "Metric": "_run.observer",
    "Observer": "_run.observer",
    "Run": "_run.run",
    "SearchError": "_core.errors",
    "classification": "_run.metrics.steps",
    "evaluate": "_run.metrics.evaluation",
    "load": "_commands.api",
    "read_history": "_run.metrics.history_file",
    "regression": "_run.metrics.steps",
    "rerun": "_commands.api",
    "results": "_commands.study_results",
    "retrieval_recall": "_run.metrics.steps",
    "search": "_commands.api",
    "watch": "_objectives.watch",
}
__all__ = [*_MODULE_OF, "observers"]


def __getattr__(name: str) -> Any:
    """Import a public name on its first use."""
    if name == "observers":
        return importlib.import_module("trialwatch.observers")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'trialwatch' has no attribute '{name}'")
    module = importlib.import_module(f"trialwatch.{_MODULE_OF[name]}")
    value = getattr(module, name)
    globals()[name] = value  # so that later uses do not come here
    return value


def __dir__() -> list[str]:
    return __all__
