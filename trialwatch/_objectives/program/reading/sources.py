"""Tells one kind of line or record from another, by the words that label its number.

    12:30:05 INFO epoch 3 | lr 0.01 | valid loss: 0.52      has the label {valid, loss, epoch}

Times, log levels and other numbers with their names change from line to line, so they are no part
of a label.
"""

import calendar
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from trialwatch._objectives.program.reading.counts import LINE_START, Count, count_in, is_counter
from trialwatch._objectives.program.reading.parsing import NUMBER, Fields, numbers_in

AROUND = 300  # characters on each side of the number

_PHASE_WORD = (
    r"train(?:ing)?|e?val(?:id|idat(?:e|ing|ion)|uat(?:e|ing|ion))?|dev|test(?:ing)?|holdout"
)
_PHASES = {"tr": "train", "va": "val", "ev": "val", "de": "val", "te": "test", "ho": "test"}
_PHASE = re.compile(rf"(?<![a-z_/.])({_PHASE_WORD})(?:_?\d+)?(?![\w/]|\.py)", re.IGNORECASE)
_PHASE_IN_A_KEY = re.compile(rf"(?<![a-z])({_PHASE_WORD})(?![a-z])", re.IGNORECASE)
_PHASE_BEHIND = re.compile(  # 0.5 (test), 0.5 on the test set, split=test
    rf"(?:[(\[=]|: ['\"]|\bon (?:the )?)({_PHASE_WORD})\b(?![\w/ ]{{0,20}}[=:]| \w+ \d)",
    re.IGNORECASE,
)
_NUMBERED_SET = re.compile(  # a number that names data, where any other number counts or measures
    rf"(?<![a-z])(?:(?:{_PHASE_WORD})_?\d+(?![\d.])"
    r"|(?:class|task|split|set|dataset|loader|dataloader|idx)"
    r"['\"]?[ _=:#]{0,3}(?:\d+|(?<=[ _=:])[a-z])(?![\w.]))",
    re.IGNORECASE,
)
_NAME = r"[^\W\d][\w./@-]{0,63}+"
_OTHER_NUMBER = re.compile(rf"(?<![\w@]){_NAME}['\"]?[ =:\['\"]{{1,6}}(?={NUMBER})")
_TOKEN = re.compile(r"[\w@]+")
_DATES = (*calendar.day_abbr, *calendar.day_name, *calendar.month_abbr, *calendar.month_name)
_LEVELS = {"debug", "info", "warn", "warning", "error", "notice", "critical", "success"}
_TIMES = {"am", "pm", "utc", "gmt", "cet", "cest", "est", "edt", "pst", "pdt", "eta"}
_UNITS = {"ms", "us", "sec", "secs", "min", "mins", "it", "step", "steps"}
_FLAGS = {"true", "false", "yes", "none"}
_NOISE = {word.lower() for word in _DATES} | _LEVELS | _TIMES | _UNITS | _FLAGS
_GOOD_NEWS = re.compile(r"new|improv\w+|sav(?:ed|ing)|better")
_REMARK = re.compile(rf"{_GOOD_NEWS.pattern}|best|no|not|model|checkpoint|so|far|found|weights")
_BEFORE_TRAINING = re.compile(r"init\w*|before|prior|start\w*|zero|sanity|(un|pre)(trained)?")
_MEASURES_PROGRESS = re.compile(r"(\w*_)?(steps?|iters?|iterations|it|updates|samples|tokens|seen)")
_OTHER_WEIGHTS = re.compile(r"%? ?[(\[](ema|swa|averaged|teacher|student)\b", re.IGNORECASE)
_NUMBERED_WORD = re.compile(
    r"(?<![\w.:-])([^\W\d]+)(?:['\"]?[ =:#]{1,2})?\d{1,12}[km]?(?![\w.:/%-])"
)
_COUNTS_UP_AND_DOWN = re.compile(r"patience|wait|bad|counter|stall|time|eta")
_SHORT_TEXT = re.compile(r"[\w./-]{1,40}(?: (?:set|split|data))?")
BATCH = "[n/N]"  # in the label of a line that counts batches


@dataclass(frozen=True)
class Source:
    """One kind of line or record."""

    label: frozenset[str] = frozenset()
    phase: str | None = None  # train, val or test, where it is named
    key_names_phase: bool = False  # as val_loss does
    counts_an_evaluation: bool = False  # as in `Test: [3/10]`, where the phase comes first
    file_label: frozenset[str] | None = None  # for a record of a file
    keys: frozenset[str] = frozenset()  # of a record
    # Each name with a whole number, and their text: ("k", "k=10"). These may or may not name data.
    numbered: tuple[tuple[str, str], ...] = ()

    @property
    def is_evaluation(self) -> bool:
        return self.phase in ("val", "test")

    @property
    def evaluates_at_its_count(self) -> bool:
        """Whether the counter is the training's, as in `[200/1000] val loss: 0.5`."""
        return self.is_evaluation and not self.counts_an_evaluation

    def is_like(self, other: "Source") -> bool:
        if self.label != other.label or self.file_label != other.file_label:
            return False
        if self.is_of_another_phase(other):
            return False
        return self.key_names_phase or self.keys <= other.keys or other.keys <= self.keys

    def differs_by_a_remark(self, other: "Source") -> bool:
        """Whether only words such as `new best` or `no improvement` tell the two apart."""
        words = (self.label ^ other.label) - {"epoch", "step"}
        is_good_news = words == {"best"} or any(map(_GOOD_NEWS.fullmatch, words))
        return is_good_news and all(map(_REMARK.fullmatch, words))

    def is_from_before(self, other: "Source") -> bool:
        """Whether it may be the other's evaluation before training, and no target or teacher."""
        more = {word for word in self.label - other.label if not _PHASE.fullmatch(word)}
        return more <= {"baseline"} or any(map(_BEFORE_TRAINING.fullmatch, more))

    def is_further_than(self, other: "Source") -> bool:
        """Whether a number such as `tokens=2000` has grown, and shows that training went on."""
        theirs = dict(other.numbered)
        return any(
            name in theirs and _last_number(word) > _last_number(theirs[name])
            for name, word in self.numbered
            if _MEASURES_PROGRESS.fullmatch(name)
        )

    def is_of_another_phase(self, other: "Source") -> bool:
        """A number that names no phase is taken for the training's."""
        return (self.phase or "train") != (other.phase or "train")


def source_in_line(text: str, start: int, end: int, count: Count) -> Source:
    """The source of the number that stands at `text[start:end]`."""
    before = text[max(0, start - AROUND) : start]
    key = before.rstrip(" =:|│'\"([").rpartition(" ")[2]
    behind = _PHASE_BEHIND.search(text, end, end + AROUND)
    own_phase = phase_of_key(key) if not _PHASE.fullmatch(key) else None
    phase = own_phase or (_phase_named(behind[1]) if behind else last_phase_in(before))
    label = label_of(before)
    if behind:
        label |= {behind[1].lower()}
    if weights := _OTHER_WEIGHTS.match(text, end):
        label |= {weights[1].lower()}
    inner_at = count.inner_starts_at
    phase_first = inner_at is not None and last_phase_in(text[:inner_at]) in ("val", "test")
    counters = _counters(count) if own_phase is None else _counters(count) & {BATCH}
    numbered = _numbered_in(before)
    return Source(label | counters, phase, own_phase is not None, phase_first, numbered=numbered)


def source_of_record(
    key: str, fields: Fields, count: Count, before: str = "", behind: str = ""
) -> Source:
    """The source of a record's number. A printed one may have text `before` and `behind` it."""
    numbers = numbers_in(fields)
    texts = [before, *_PHASE_BEHIND.findall(behind)]
    for name, value in fields.items():
        if _NUMBERED_SET.fullmatch(pair := f"{name}={value}"):
            texts.append(pair)
        elif phase_of_key(name) and str(value).lower() in ("true", "false"):  # is_train
            texts.append(f"{name}_{value}")
        elif name not in numbers and isinstance(value, str) and _SHORT_TEXT.fullmatch(value):
            texts.append(as_words(value))
    text = " | ".join(texts)
    own_phase = phase_of_key(key)
    named_phase = last_phase_in(text)
    return Source(
        label_of(text),
        own_phase or named_phase,
        key_names_phase=own_phase is not None,
        counts_an_evaluation=count.batch is not None and named_phase in ("val", "test"),
        keys=frozenset(numbers),
        numbered=_numbered_in(
            " ".join([text, *(f"{k}={v}" for k, v in fields.items() if k != key)])
        ),
    )


def label_of(text: str) -> frozenset[str]:
    """The words of a text that stay the same from one epoch to the next."""
    words = {match[0].lower() for match in _NUMBERED_SET.finditer(text)}
    words |= {match[1].lower() for match in _PHASE.finditer(text)}
    for token in _TOKEN.findall(_OTHER_NUMBER.sub(" ", text).lower()):
        is_stable = len(token) > 1 and not any(map(str.isdigit, token))
        if is_stable and token not in _NOISE:
            words.add(token)
    return frozenset(words)


def _numbered_in(text: str) -> tuple[tuple[str, str], ...]:
    pairs = [(match[1], match[0]) for match in _NUMBERED_WORD.finditer(text[: 10 * AROUND].lower())]
    return tuple(
        (name, word)
        for name, word in pairs
        if not (is_counter(name) or _COUNTS_UP_AND_DOWN.search(name))
    )


def _last_number(word: str) -> int:
    return int(re.findall(r"\d+", word)[-1])


def as_words(name: str) -> str:
    """A file's path or a field's value, in which a phase may be one part: `tb/loss_val`."""
    return re.sub(r"[/.]|_(?!\d)", " ", name)


def phase_of_key(key: str) -> str | None:
    match = _PHASE_IN_A_KEY.search(key)
    return _phase_named(match[1]) if match else None


def last_phase_in(text: str) -> str | None:
    words = _PHASE.findall(text)
    return _phase_named(words[-1]) if words else None


def _phase_named(word: str) -> str:
    return _PHASES[word[:2].lower()]


def _counters(count: Count) -> set[str]:
    """Which counters a line has is a part of its kind."""
    present = {"epoch": count.epoch, BATCH: count.batch, "step": count.step}
    return {name for name, value in present.items() if value is not None}


# What a line without the metric says of the training, by its words alone.
#
# A log has millions of lines in a few wordings, so each wording is looked at once.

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
