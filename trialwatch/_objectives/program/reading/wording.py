"""What a line without the metric says of the training, by its words alone.

A log has millions of lines in a few wordings, so each wording is looked at once.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from trialwatch._objectives.program.reading.counts import LOOKED_AT, count_in
from trialwatch._objectives.program.reading.sources import Source, last_phase_in, phase_of_key

_DIGITS_AS_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_OF_ANOTHER_EPOCH = re.compile(
    r"best|sav(?:ed|ing)|improv|reduc|loaded|loading|resum|restor|stopping|checkpoint"
)
_LOADS_THE_BEST = re.compile(
    r"\b(?:validating|testing|evaluating|loading|loaded|restoring|restored)\b.*\bbest"
)
_KEY = re.compile(r"[\w/.-]+(?=['\"]? ?[=:] ?['\"]?[-.0])")


class Wording(NamedTuple):
    text: bytes  # the same for lines that differ only in their digits
    gives_the_count: bool  # `Saved epoch 3` does not
    loads_the_best: bool
    source: Source  # with only its phase


def wording_of(line: str) -> Wording:
    return _looked_at(line[:LOOKED_AT].encode(errors="replace").translate(_DIGITS_AS_ZERO))


@lru_cache(maxsize=1024)
def _looked_at(wording: bytes) -> Wording:
    text = wording.decode().lower()
    phases = filter(None, [last_phase_in(text), *map(phase_of_key, _KEY.findall(text))])
    return Wording(
        wording,
        gives_the_count=bool(count_in(text)) and not _OF_ANOTHER_EPOCH.search(text),
        loads_the_best=_LOADS_THE_BEST.search(text) is not None,
        source=Source(phase=next(phases, None)),
    )
