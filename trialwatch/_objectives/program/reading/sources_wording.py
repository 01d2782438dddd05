"""What a line without the metric says of the training, by its words alone.

A log has millions of lines in a few wordings, so each wording is looked at once.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from trialwatch._objectives.program.reading.counts import LINE_START, count_in
from trialwatch._objectives.program.reading.sources import Source, last_phase_in, phase_of_key

_DIGITS_AS_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_LOADS_THE_BEST = re.compile(
    r"\b(?:validating|testing|evaluating|loading|loaded|restoring|restored)\b.*\bbest"
)
_HEADING = re.compile(r"\W*(?:(?:running|start\w*|final) )?[a-z]+(?: (?:set|results?|phase))?\W*")
_KEY = re.compile(r"[\w/.-]+(?=['\"]? ?[=:] ?['\"]?[-.0])")


class Wording(NamedTuple):
    text: bytes  # the same for lines that differ only in their digits
    gives_the_count: bool
    loads_the_best: bool
    source: Source  # with only its phase
    is_a_heading: bool  # of that phase, such as `Validation...`


def wording_of(line: str) -> Wording:
    return _looked_at(line[:LINE_START].encode(errors="replace").translate(_DIGITS_AS_ZERO))


@lru_cache(maxsize=1024)
def _looked_at(wording: bytes) -> Wording:
    text = wording.decode().lower()
    phase = last_phase_in(text)
    phases = filter(None, [phase, *map(phase_of_key, _KEY.findall(text))])
    return Wording(
        wording,
        gives_the_count=bool(count_in(text)),
        loads_the_best=_LOADS_THE_BEST.search(text) is not None,
        source=Source(phase=next(phases, None)),
        is_a_heading=bool(phase) and _HEADING.fullmatch(text) is not None,
    )
