"""What a report is made from. It is read once, because ranking a large study takes time."""

from collections.abc import Sequence

from trialwatch._commands.report.launches import Launches
from trialwatch._study.results import Results
from trialwatch._study.standing import standing_of

# These keep the report of a large study short enough to read.
MAX_LEADERS = 10
MAX_FRONT = 100


class Source:
    """A study with its ranking, its verdict and its launches.

    `words` name the study on a command line, for the commands that the report suggests.
    """

    def __init__(self, results: Results, words: Sequence[str]) -> None:
        self.results = results
        self.words = words
        self.standing = standing_of(results)
        self.launches = Launches(results)
        self.ranked = results.ranked()  # with several objectives, the Pareto front
        self.leaders = self.ranked[: MAX_FRONT if results.is_multi_objective else MAX_LEADERS]
