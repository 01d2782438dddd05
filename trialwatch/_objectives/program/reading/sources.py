"""Tells one kind of line or record from another. Each kind is a `Source`.

A curve must come from one source, or the training's loss could be mixed with the validation's.
A source is known mainly by its label, which is the set of words that stand before the number:

    12:30:05 INFO epoch 3 | lr 0.01 | valid loss: 0.52      has the label {valid, loss, epoch}

Times, log levels and other numbers with their names change from line to line, so they are no part
of a label. A source also has a phase, where the line names one: "train", "val" or "test".

Of a line without the metric less is needed, and `template_of` gives that more cheaply.
"""

import calendar
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from trialwatch._objectives.program.reading.counts import (
    SEARCHED_LENGTH,
    Count,
    count_in,
    is_counter,
)
from trialwatch._objectives.program.reading.parsing import KEY_NAME, NUMBER, Fields, numbers_in

# Only this much text describes a source, so that a long line or record costs no more.
LABEL_REACH = 300  # characters on each side of the number
_NUMBERED_WORDS_WITHIN = 10 * LABEL_REACH

BATCH_MARK = "[n/N]"  # stands in the label of a line that counts batches
EVALUATION_PHASES = ("val", "test")

# Phases.
_PHASE_WORD = (
    r"train(?:ing)?|e?val(?:id|idat(?:e|ing|ion)|uat(?:e|ing|ion))?|dev|test(?:ing)?|holdout"
)
_PHASE_OF_FIRST_LETTERS = {
    "tr": "train",
    "va": "val",
    "ev": "val",
    "de": "val",
    "te": "test",
    "ho": "test",
}
_PHASE = re.compile(  # as a word of its own, and not in `val_loss` or `train.py`
    rf"(?<![a-z_/.])({_PHASE_WORD})(?:_?\d+)?(?![\w/]|\.py)", re.IGNORECASE
)
_PHASE_IN_KEY = re.compile(rf"(?<![a-z])({_PHASE_WORD})(?![a-z])", re.IGNORECASE)
_PHASE_AFTER_NUMBER = re.compile(  # 0.5 (test), 0.5 on the test set, split=test
    rf"(?:[(\[=]|: ['\"]|\bon (?:the )?)({_PHASE_WORD})\b(?![\w/ ]{{0,20}}[=:]| \w+ \d)",
    re.IGNORECASE,
)

# What goes into a label.
_TOKEN = re.compile(r"[\w@]+")
# `valid_1`, `class 0` or `set A`. This number names data, where any other counts or measures.
_NUMBERED_DATA = re.compile(
    rf"(?<![a-z])(?:(?:{_PHASE_WORD})_?\d+(?![\d.])"
    r"|(?:class|task|split|set|dataset|loader|dataloader|idx)"
    r"['\"]?[ _=:#]{0,3}(?:\d+|(?<=[ _=:])[a-z])(?![\w.]))",
    re.IGNORECASE,
)
_OTHER_WEIGHTS = re.compile(r"%? ?[(\[](ema|swa|averaged|teacher|student)\b", re.IGNORECASE)
_SHORT_NAME = re.compile(r"[\w./-]{1,40}(?: (?:set|split|data))?")  # as the value of a field

# What stays out of a label.
_NAME_OF_ANOTHER_NUMBER = re.compile(rf"(?<![\w@]){KEY_NAME}['\"]?[ =:\['\"]{{1,6}}(?={NUMBER})")
_DATES = (*calendar.day_abbr, *calendar.day_name, *calendar.month_abbr, *calendar.month_name)
_LOG_LEVELS = {"debug", "info", "warn", "warning", "error", "notice", "critical", "success"}
_TIMES = {"am", "pm", "utc", "gmt", "cet", "cest", "est", "edt", "pst", "pdt", "eta"}
_UNITS = {"ms", "us", "sec", "secs", "min", "mins", "it", "step", "steps"}
_FLAGS = {"true", "false", "yes", "none"}
_IGNORED_WORDS = {word.lower() for word in _DATES} | _LOG_LEVELS | _TIMES | _UNITS | _FLAGS

# Words in which two labels of one curve may differ.
_IMPROVEMENT = re.compile(r"new|improv\w+|sav(?:ed|ing)|better")
_REMARK = re.compile(rf"{_IMPROVEMENT.pattern}|best|no|not|model|checkpoint|so|far|found|weights")
_BEFORE_TRAINING = re.compile(r"init\w*|before|prior|start\w*|zero|sanity|(un|pre)(trained)?")

# Numbered words.
_NUMBERED_WORD = re.compile(
    r"(?<![\w.:-])([^\W\d]+)(?:['\"]?[ =:#]{1,2})?\d{1,12}[km]?(?![\w.:/%-])"
)
_MEASURES_PROGRESS = re.compile(r"(\w*_)?(steps?|iters?|iterations|it|updates|samples|tokens|seen)")
_GOES_UP_AND_DOWN = re.compile(r"patience|wait|bad|counter|stall|time|eta")


class NumberedWord(NamedTuple):
    """A name with a whole number, such as `k=10` or `cifar100`.

    One line cannot tell whether the number names data or measures something. So it is kept out of
    the label, and `curve` watches whether it goes round.
    """

    name: str  # k
    text: str  # k=10


@dataclass(frozen=True)
class Source:
    """One kind of line or record. Compare two with `matches`, which allows for what may vary."""

    label: frozenset[str] = frozenset()
    phase: str | None = None  # train, val or test, where it is named
    key_names_phase: bool = False  # as val_loss does
    counts_evaluation_batches: bool = False  # as in `Test: [3/10]`, where the phase comes first
    file_label: frozenset[str] | None = None  # the label of its file's path, for a record of a file
    keys: frozenset[str] = frozenset()  # of a record's numbers
    numbered_words: tuple[NumberedWord, ...] = ()

    @property
    def is_evaluation(self) -> bool:
        return self.phase in EVALUATION_PHASES

    @property
    def is_whole_evaluation(self) -> bool:
        """Whether it gives an evaluation's result, and any batch in it is the training's.

        `[200/1000] val loss: 0.5` does, and `Val [3/10] loss: 0.5` does not.
        """
        return self.is_evaluation and not self.counts_evaluation_batches

    def matches(self, other: "Source") -> bool:
        """Whether the two are one kind. A record may have more keys than another of its kind."""
        if self.label != other.label or self.file_label != other.file_label:
            return False
        if self.differs_in_phase(other):
            return False
        return self.key_names_phase or self.keys <= other.keys or other.keys <= self.keys

    def differs_in_phase(self, other: "Source") -> bool:
        """Whether the phases differ. A source that names none is taken for the training's."""
        return (self.phase or "train") != (other.phase or "train")

    def differs_by_remark(self, other: "Source") -> bool:
        """Whether only words such as `new best` or `no improvement` tell the two apart."""
        words = (self.label ^ other.label) - {"epoch", "step"}
        is_about_improvement = words == {"best"} or any(map(_IMPROVEMENT.fullmatch, words))
        return is_about_improvement and all(map(_REMARK.fullmatch, words))

    def may_be_initial_evaluation_of(self, other: "Source") -> bool:
        """Whether this may be the other's value before training, and no target's or teacher's."""
        extra_words = {word for word in self.label - other.label if not _PHASE.fullmatch(word)}
        return extra_words <= {"baseline"} or any(map(_BEFORE_TRAINING.fullmatch, extra_words))

    def shows_progress_since(self, other: "Source") -> bool:
        """Whether a number such as `tokens=2000` has grown, which shows that training went on."""
        earlier = dict(other.numbered_words)
        for name, text in self.numbered_words:
            is_comparable = name in earlier and _MEASURES_PROGRESS.fullmatch(name)
            if is_comparable and _last_integer(text) > _last_integer(earlier[name]):
                return True
        return False


def source_in_line(text: str, start: int, end: int, count: Count) -> Source:
    """The source of the number that stands at `text[start:end]`, in a line with this count."""
    before = text[max(0, start - LABEL_REACH) : start]
    label = label_of(before)

    phase_after = _PHASE_AFTER_NUMBER.search(text, end, end + LABEL_REACH)
    if phase_after:
        label |= {phase_after[1].lower()}
    if weights := _OTHER_WEIGHTS.match(text, end):
        label |= {weights[1].lower()}

    key = before.rstrip(" =:|│'\"([").rpartition(" ")[2]
    key_phase = None if _PHASE.fullmatch(key) else phase_of_key(key)
    if key_phase:
        phase: str | None = key_phase
    elif phase_after:
        phase = _phase_of_word(phase_after[1])
    else:
        phase = last_phase_in(before)

    # Which counters a line has is a part of its kind. A key like val_loss needs no such help, and
    # then only a batch makes a difference.
    counters = _counters_as_label(count)
    if key_phase:
        counters &= {BATCH_MARK}

    phase_before_counter = None
    if count.inner_offset is not None:
        phase_before_counter = last_phase_in(text[: count.inner_offset])
    return Source(
        label | counters,
        phase,
        key_names_phase=key_phase is not None,
        counts_evaluation_batches=phase_before_counter in EVALUATION_PHASES,
        numbered_words=_numbered_words_in(before),
    )


def source_of_record(
    key: str, fields: Fields, count: Count, before: str = "", after: str = ""
) -> Source:
    """The source of a record's number. A printed record may have text `before` and `after` it."""
    numbers = numbers_in(fields)
    description = " | ".join(
        [before, *_PHASE_AFTER_NUMBER.findall(after), *_describing_fields(fields, numbers)]
    )
    key_phase = phase_of_key(key)
    described_phase = last_phase_in(description)
    other_fields = [f"{name}={value}" for name, value in fields.items() if name != key]
    return Source(
        label_of(description),
        key_phase or described_phase,
        key_names_phase=key_phase is not None,
        counts_evaluation_batches=count.batch is not None and described_phase in EVALUATION_PHASES,
        keys=frozenset(numbers),
        numbered_words=_numbered_words_in(" ".join([description, *other_fields])),
    )


def label_of(text: str) -> frozenset[str]:
    """The words of a text that stay the same from one epoch to the next, in lower case."""
    words = {match[0].lower() for match in _NUMBERED_DATA.finditer(text)}
    words |= {match[1].lower() for match in _PHASE.finditer(text)}
    for token in _TOKEN.findall(_NAME_OF_ANOTHER_NUMBER.sub(" ", text).lower()):
        is_word = len(token) > 1 and not any(map(str.isdigit, token))
        if is_word and token not in _IGNORED_WORDS:
            words.add(token)
    return frozenset(words)


def as_words(name: str) -> str:
    """A path or a field's value with spaces between its parts, as one may be a phase: `tb/val`."""
    return re.sub(r"[/.]|_(?!\d)", " ", name)


def phase_of_key(key: str) -> str | None:
    """The phase that a key names: "val" for `eval_loss`."""
    match = _PHASE_IN_KEY.search(key)
    return _phase_of_word(match[1]) if match else None


def last_phase_in(text: str) -> str | None:
    """The last phase that a text names in a word of its own."""
    words = _PHASE.findall(text)
    return _phase_of_word(words[-1]) if words else None


def _phase_of_word(word: str) -> str:
    return _PHASE_OF_FIRST_LETTERS[word[:2].lower()]


def _counters_as_label(count: Count) -> set[str]:
    counters = {"epoch": count.epoch, BATCH_MARK: count.batch, "step": count.step}
    return {name for name, value in counters.items() if value is not None}


def _describing_fields(fields: Fields, numbers: Fields) -> list[str]:
    """The fields that say what a record is about, as text from which to make its label."""
    texts = []
    for name, value in fields.items():
        pair = f"{name}={value}"
        if _NUMBERED_DATA.fullmatch(pair):  # task=2
            texts.append(pair)
        elif phase_of_key(name) and str(value).lower() in ("true", "false"):  # is_train
            texts.append(f"{name}_{value}")
        elif name not in numbers and isinstance(value, str) and _SHORT_NAME.fullmatch(value):
            texts.append(as_words(value))
    return texts


def _numbered_words_in(text: str) -> tuple[NumberedWord, ...]:
    """The numbered words that may name data, which counters and timers do not."""
    words = []
    for match in _NUMBERED_WORD.finditer(text[:_NUMBERED_WORDS_WITHIN].lower()):
        name = match[1]
        if not is_counter(name) and not _GOES_UP_AND_DOWN.search(name):
            words.append(NumberedWord(name, match[0]))
    return tuple(words)


def _last_integer(text: str) -> int:
    return int(re.findall(r"\d+", text)[-1])


# Templates.

_DIGITS_AS_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_LOADS_BEST_MODEL = re.compile(
    r"\b(?:validating|testing|evaluating|loading|loaded|restoring|restored)\b.*\bbest"
)
_HEADING = re.compile(r"\W*(?:(?:running|start\w*|final) )?[a-z]+(?: (?:set|results?|phase))?\W*")
_KEY_IN_TEMPLATE = re.compile(r"[\w/.-]+(?=['\"]? ?[=:] ?['\"]?[-.0])")


class LineTemplate(NamedTuple):
    """What the words of a line say of the training, whatever its digits are."""

    text: bytes  # the line's start, with 0 for each digit
    has_count: bool
    loads_best_model: bool  # as `Validating best.pt` says
    source: Source  # with only its phase
    is_heading: bool  # the line only announces that phase, as `Validation...` does


def template_of(line: str) -> LineTemplate:
    """A line's template. A log has millions of lines of a few templates, so they are cached."""
    start = line[:SEARCHED_LENGTH].encode(errors="replace")
    return _analyse_template(start.translate(_DIGITS_AS_ZERO))


@lru_cache(maxsize=1024)
def _analyse_template(template: bytes) -> LineTemplate:
    text = template.decode().lower()
    phase = last_phase_in(text)
    key_phases = filter(None, map(phase_of_key, _KEY_IN_TEMPLATE.findall(text)))
    return LineTemplate(
        template,
        has_count=bool(count_in(text)),
        loads_best_model=_LOADS_BEST_MODEL.search(text) is not None,
        source=Source(phase=phase or next(key_phases, None)),
        is_heading=phase is not None and _HEADING.fullmatch(text) is not None,
    )
