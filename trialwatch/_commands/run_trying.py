"""`trialwatch try`."""

import sys
from argparse import Namespace
from typing import Any

from optuna.trial import TrialState

from trialwatch._commands.formatting import STATES, pairs_text
from trialwatch._commands.show import rows_text
from trialwatch._config.study_file import StudyFile
from trialwatch._core.errors import SearchError, their_traceback
from trialwatch._core.serialization import as_stored
from trialwatch._core.text import printable, printable_lines
from trialwatch._launch.foreground import try_one
from trialwatch._study.results import Results


def try_(study: StudyFile, arguments: Namespace) -> int:
    original = Results(study).named(arguments.trial) if arguments.trial else None
    if study.settings.ranks > 1:
        _say("This runs on one rank, so its numbers differ from those of a search.")

    def began(params: dict[str, Any], seed: int) -> None:
        which = f"trial {original.uid}" if original else "a draw"
        _say(f"Trying {which}, with the seed {seed}: {pairs_text(as_stored(params))}")

    def shown(line: str, values: dict[str, float]) -> None:
        _say(f"  read {pairs_text(values)}" + f"  from: {line.strip()[:60]}" * bool(line))

    outcome = try_one(study.apart_from_the_search(), original, began, shown)
    if isinstance(error := outcome.error, KeyboardInterrupt):
        raise error
    if outcome.rows:
        print(rows_text(outcome.rows, study.settings.metric))
    if isinstance(error, SearchError):
        raise error
    if error and outcome.state == TrialState.FAIL and (trace := their_traceback(error)):
        print(printable_lines(trace.rstrip()), file=sys.stderr)
    said = [", ".join(map(repr, outcome.values or ())), outcome.reason, outcome.detail]
    said += [f"infeasible: {text}" for text in outcome.breaches.values() if not outcome.detail]
    if original and original.state == TrialState.COMPLETE:
        said.append(f"in the search it had {', '.join(map(repr, original.values))}")
    print(printable(f"{STATES[outcome.state]}: {'; '.join(filter(None, said))}"))
    return int(outcome.state == TrialState.FAIL)


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr)
