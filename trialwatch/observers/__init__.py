"""The observers that make up a run's behaviour. One that you pass replaces its default."""

from trialwatch.observers._best import Best
from trialwatch.observers._history import History
from trialwatch.observers._parameters import Parameters
from trialwatch.observers._progress import Progress
from trialwatch.observers._pruning import Pruning
from trialwatch.observers._tensorboard import TensorBoard
from trialwatch.observers._throughput import Throughput

__all__ = ["Best", "History", "Parameters", "Progress", "Pruning", "TensorBoard", "Throughput"]
