"""Notices a program that has resumed from the checkpoint of another trial or repeat.

Many scripts go on from the last checkpoint in their output folder. If all runs share that folder,
each later one finds its training done, and only evaluates the first one's weights.
"""

import math

from trialwatch._core.errors import SearchError
from trialwatch._run.metrics.rows import bare_key
from trialwatch._run.state import RunState

SAME_WITHIN = 1e-3  # relative. A closing evaluation may be printed with more digits than a curve.


class SharedCheckpointCheck:
    """Remembers the latest run that had a whole curve, and compares later runs with it."""

    def __init__(self) -> None:
        self._last_count: dict[str, float] = {}  # the epoch and step at which the curve ended
        self._values: list[float] = []  # the whole curve, as a checkpoint may hold any epoch

    def check(self, state: RunState) -> None:
        """Raise `SearchError` if a complete run has only evaluated the remembered run's weights.

        Such a run has one row, at the epoch or step where that curve ended, with a value from it.
        """
        metric = state.goal.metric_of_epochs
        if metric is None or not state.program_counts:
            return
        key = bare_key(metric)
        values = [row[key] for row in state.history if key in row]
        count = dict(state.program_counts[-1])
        if len(values) > 1:
            self._last_count = count
            self._values = values
        elif values and self._is_of_the_earlier_run(count, values[0]):
            earlier = "trial or repeat" if state.goal.repeats > 1 else "trial"
            raise SearchError(
                f"The program gave only one row, at the end of an earlier {earlier} and with its "
                f"{metric}. So it has resumed from that one's checkpoint, and trained nothing. "
                "Give it {directory} as its output folder."
            )

    def _is_of_the_earlier_run(self, count: dict[str, float], value: float) -> bool:
        is_at_the_end = bool(count) and count.items() <= self._last_count.items()
        if not is_at_the_end:
            return False
        return any(math.isclose(value, each, rel_tol=SAME_WITHIN) for each in self._values)
