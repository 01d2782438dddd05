"""The observers that make up a run's behaviour. One that you pass replaces its default."""

from trialwatch._run.built_in.best import Best
from trialwatch._run.built_in.history import History
from trialwatch._run.built_in.parameters import Parameters
from trialwatch._run.built_in.progress import Progress
from trialwatch._run.built_in.pruning import Pruning
from trialwatch._run.built_in.throughput import Throughput
from trialwatch.observers._tensorboard import TensorBoard

__all__ = ["Best", "History", "Parameters", "Progress", "Pruning", "TensorBoard", "Throughput"]
