"""The keys that a command's study and a function's have in common, each with its comment."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from trialwatch._commands.init.draft import Draft, Entry
from trialwatch._commands.init.length import Length
from trialwatch._commands.init.metric.names import is_a_return
from trialwatch._commands.init.space import NO_VALUE, ProposedRange
from trialwatch._config.settings import Budget
from trialwatch._core.text import counted, format_duration

TRAININGS = 10  # that a search may spend
SEEDS = 3  # for the winner and for the baseline, in the confirmation
# With fewer rows than this, pruning saves too little for a budget to buy more trials.
FEWEST_ROWS_FOR_A_BUDGET = 3
# About so many trials are started for each training of a budget, since most are pruned early.
TRIALS_PER_TRAINING = 2
MOST_UNKNOWN_PARAMETERS = 6  # that are listed where none is known

# Seeds, lengths, sizes of data, and how the work is done.
_IS_NEVER_SEARCHED = re.compile(
    "seed|random.state|epoch|steps|iter|episode|fold|samples|examples|classes|split|batch|"
    "worker|thread|jobs|gpu|device|rank|world|port|interval|every|freq|verbos|patience|timeout"
)

FILL_IN = "???"  # stands for a number that the user must write

_PHASE_COMMENTS = {
    "val": "a validation figure",
    "test": "a test figure",
    "train": "a training figure",
    None: "check that it is not of the training data",
}
_PHASE_REMARKS = {
    "test": "{key} is a test figure, and no validation figure was seen. A search on it makes it "
    "too optimistic, so report the winner on data that the search has not used.",
    "train": "{key} is a training figure, and no validation figure was seen. A search on it "
    "favours overfitting, so validate after each epoch if you can.",
}


def add_metric(
    draft: Draft, key: str, direction: str | None, phase: str | None, other_keys: Sequence[str]
) -> None:
    comment = "an episode's return" if is_a_return(key) and not phase else _PHASE_COMMENTS[phase]
    if other_keys:
        comment += f"; init --metric also takes {', '.join(other_keys)}"
    draft.entries.append(Entry("metric", key, comment))
    add_direction(draft, direction, key)
    if phase in _PHASE_REMARKS:
        draft.remarks.append(_PHASE_REMARKS[phase].format(key=key))


def add_direction(draft: Draft, direction: str | None, name: str) -> None:
    """Add the direction that a figure's name tells, or leave it for the user."""
    if direction is None:
        comment = f"write minimize or maximize: which is better for {name} is not known"
        draft.entries.append(Entry("direction", None, comment, is_unfinished=True))
    else:
        draft.entries.append(Entry("direction", direction, "from its name"))


def add_limit(draft: Draft, length: Length | None, is_confirmed: bool) -> None:
    """Add the `budget` or the `trials`, and say what the whole study will take."""
    reruns = 2 * SEEDS if is_confirmed else 0
    rows = length.rows if length else None
    has_a_budget = rows is not None and rows >= FEWEST_ROWS_FOR_A_BUDGET
    if rows and has_a_budget:
        comment = f"{TRAININGS} trainings of {rows:,} evaluations; a pruned trial spends less"
        draft.entries.append(Entry("budget", Budget(TRAININGS * rows, in_seconds=False), comment))
    else:
        draft.entries.append(Entry("trials", TRAININGS, "each is one training at most"))

    total = f"That is {counted(TRAININGS + reruns, 'training')}"
    if reruns:
        total += f" ({TRAININGS} to search, {reruns} to confirm)"
    if length is None:
        draft.total = f"{total}."
    elif length.is_a_lower_bound:
        so_far = format_duration(length.seconds)
        draft.total = f"{total}. Each takes more than {so_far}: its length was not found."
    else:
        seconds = (TRAININGS + reruns) * length.seconds
        if has_a_budget:
            seconds += (TRIALS_PER_TRAINING - 1) * TRAININGS * length.startup_seconds
        draft.total = f"{total}, in about {format_duration(seconds)}."


def add_confirm(draft: Draft, why_not: str = "") -> None:
    if why_not:
        draft.entries.append(Entry("confirm", SEEDS, why_not, is_active=False))
    else:
        draft.entries.append(Entry("confirm", SEEDS, "new seeds, for the winner and the baseline"))


def add_space(draft: Draft, proposals: Sequence[ProposedRange], values: Mapping[str, Any]) -> None:
    for proposal in proposals:
        comment = proposal.reason
        if not proposal.is_searched and values[proposal.name] is not NO_VALUE:
            comment = f"today {values[proposal.name]}"
        draft.space.append(Entry(proposal.name, proposal.range, comment, proposal.is_searched))


def unknown_parameters(values: Mapping[str, Any]) -> list[str]:
    """The numbers that may be worth a search, though their names are not known. Floats first."""
    floats = [name for name, value in values.items() if type(value) is float]
    integers = [name for name, value in values.items() if type(value) is int and value > 0]
    names = [name for name in floats + integers if not _IS_NEVER_SEARCHED.search(name.lower())]
    return names[:MOST_UNKNOWN_PARAMETERS]


def add_unknown_space(draft: Draft, names: Sequence[str], values: Mapping[str, Any]) -> None:
    """Add a range for the user to fill in, for the first of some unknown parameters."""
    first, *others = names
    unknown = {"low": FILL_IN, "high": FILL_IN}
    comment = f"write a range: it is {values[first]} today, and its name is not known"
    draft.space.append(Entry(first, unknown, comment, is_unfinished=True))
    for name in others:
        draft.space.append(Entry(name, unknown, f"today {values[name]}", is_active=False))
