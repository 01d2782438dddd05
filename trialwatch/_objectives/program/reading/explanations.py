"""Writes the `read` that picks one kind of line or record, and tries it on what was seen."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from trialwatch._objectives.program.reading.counts import count_in, is_counter
from trialwatch._objectives.program.reading.inner_loops import mean_behind
from trialwatch._objectives.program.reading.line_readers import Pattern, Regex, group_name
from trialwatch._objectives.program.reading.parsing import BARE_NUMBER, NUMBER, number
from trialwatch._objectives.program.reading.readings import (
    Conflict,
    Problem,
    Reading,
    WantedKeys,
    mention_of,
)
from trialwatch._objectives.program.reading.sources import (
    BATCH,
    as_words,
    label_of,
    last_phase_in,
    phase_of_key,
    source_in_line,
    wording_of,
)

MOST_SAMPLES = 8
MOST_WORDINGS = 20_000
MOST_WORDS = 30  # before a number, from which a pattern is made

_BATCH_OF_ALL = re.compile(r"\[ ?(\d+)/ ?\1\]")  # [78/78]
_SAFE_IN_YAML = re.compile(r"[A-Za-z_][\w./-]*")

Form = str | dict[str, Any]


class Samples:
    """A line or record of each kind that names the metric, whether it was read or not."""

    def __init__(self, wanted: WantedKeys) -> None:
        self._wanted, self._mention = wanted, mention_of(wanted.metric)
        self._samples: list[Reading] = []
        self._wordings: set[int] = set()  # of the lines that were not read, to look at each once
        self._first_read: Reading | None = None
        self._unread_evaluation: Reading | None = None
        self.of_other_keys: dict[str, Reading] = {}  # that the study needs

    @property
    def all(self) -> list[Reading]:
        """Evaluations first, as the metric is most often one of them."""
        order = {"val": 0, None: 1, "test": 2, "train": 3}
        return sorted(self._samples, key=lambda sample: order[sample.source.phase])

    @property
    def worth_showing(self) -> list[Reading]:
        """For `val/loss`, the training's loss is no help where an evaluation's is there."""
        wants_an_evaluation = phase_of_key(self._wanted.metric) in ("val", "test")
        has_one = any(each.source.is_evaluation and not counts_batches(each) for each in self.all)
        if not (wants_an_evaluation and has_one):
            return self.all
        return [each for each in self.all if each.source.is_evaluation or not each.is_a_mention]

    def add(self, reading: Reading) -> None:
        self.of_other_keys |= dict.fromkeys(reading.values.keys() & self._wanted.needed, reading)
        if self._wanted.metric in reading.values:
            self.keep(reading)
            self._first_read = self._first_read or reading
        elif reading.form is None and len(self._wordings) < MOST_WORDINGS:
            wording = hash(wording_of(reading.text).text)
            if wording not in self._wordings:
                self._wordings.add(wording)
                self._keep_mentions(reading)

    def keep(self, reading: Reading) -> None:
        """Of the lines of batches, the last batch's stays."""
        for position, known in enumerate(self._samples):
            is_of_its_file = reading.form is None or known.origin == reading.origin
            if known.source.is_like(reading.source) and is_of_its_file:
                is_further = (known.count.batch or 0) < (reading.count.batch or 0)
                if is_further and reading.count.total is not None:
                    self._samples[position] = reading
                return
        if len(self._samples) < MOST_SAMPLES:
            self._samples.append(reading)

    def keep_both(self, first: Reading, second: Reading) -> None:
        """The two of a conflict. They stand in for a sample that did not tell them apart."""
        if (
            first.source.numbered != second.source.numbered
            and first.source.label != second.source.label
        ):
            common = replace(first.source, label=first.source.label & second.source.label)
            self._samples = [each for each in self._samples if not each.source.is_like(common)]
        self.keep(first)
        self.keep(second)

    def unread_evaluation(self) -> Conflict | None:
        """The conflict where `loss=2.3` is read, and `valid loss 2.5` is not for want of a sign."""
        read, unread = self._first_read, self._unread_evaluation
        if read is None or unread is None or read.source.is_evaluation:
            return None
        return Conflict(Problem.TWO_SOURCES, read, unread)

    def _keep_mentions(self, reading: Reading) -> None:
        metric = self._wanted.metric
        for match in self._mention.finditer(reading.text):
            if reading.text[: match.start()].lower().endswith(("best_", "best ")):
                continue
            count = count_in(reading.text, match.start(1))
            source = source_in_line(reading.text, *match.span(1), count)
            values = {metric: number(match[1]) or 0.0}
            sample = replace(reading, values=values, count=count, source=source, span=match.span(1))
            sample.is_a_mention = True
            self.keep(sample)
            has_its_name = f" {reading.text[: match.start(1)]}".endswith(f" {metric} ")
            if has_its_name and source.phase == "val":
                self._unread_evaluation = sample


def counts_batches(sample: Reading) -> bool:
    source = sample.source
    return (
        BATCH in source.label
        and sample.count.total is not None
        and not (source.evaluates_at_its_count or sample.is_draw)
    )


def form_for(key: str, sample: Reading, others: list[Reading], wanted: WantedKeys) -> Form | None:
    """A form that reads `key` from the sample, and nothing from the others, if there is one."""
    if sample.form is not None:
        return _form_of_a_file(sample, others)
    span = _span_of(key, sample)
    if span is None:
        return None
    value = number(sample.text[span[0] : span[1]])
    for form in _forms_of_a_line(key, sample, span, others):
        reader = Pattern(form, wanted) if isinstance(form, str) else Regex(form["regex"], wanted)
        lines = {sample.text, *(other.text for other in others if other.form is None)}
        matches = [(line, reader.read(line, line)) for line in lines]
        read = [
            (line, repr(found.value))
            for line, match in matches
            for found in (match.numbers if match else ())
            if found.key == key
        ]
        if read == [(sample.text, repr(value))]:
            return form
    return None


def for_the_last_batch(sample: Reading) -> Reading | None:
    """A sample of batches, cut down to the mean that the last batch's line has in brackets."""
    if not (mean_behind(sample) and _BATCH_OF_ALL.search(sample.text) and sample.span):
        return None
    mean = BARE_NUMBER.search(sample.text, sample.span[1])
    return replace(sample, span=mean.span()) if mean else None


def with_its_step(key: str, sample: Reading) -> str | None:
    """A pattern that reads the line's inner counter as `step`, so that each such line is a row."""
    start, span = sample.count.inner_starts_at, sample.span
    if start is None or span is None or start > span[0] or mean_behind(sample):
        return None
    counter = re.match(r"(\D*)\d", sample.text[start:])
    name = re.search(r"\S+ ?$", sample.text[: span[0]])
    if counter is None or name is None or not counter[1].strip():
        return None
    return f"{counter[1]}{{step}}{{}}{_as_pattern(name[0], sample)}{{{key}}}"


def as_yaml(form: Any) -> str:
    if isinstance(form, list):
        return f"[{', '.join(map(as_yaml, form))}]"
    if not isinstance(form, dict):
        return json.dumps(form, ensure_ascii=False)
    entries = [f"{_as_word(key)}: {_as_word(value)}" for key, value in form.items()]
    return f"{{{', '.join(entries)}}}"


def _as_word(value: Any) -> str:
    if isinstance(value, str) and "\\" in value:
        return "'" + value.replace("'", "''") + "'"
    is_bare = isinstance(value, str) and _SAFE_IN_YAML.fullmatch(value)
    return value if is_bare and value.lower() not in ("true", "false", "null") else as_yaml(value)


def _span_of(key: str, sample: Reading) -> tuple[int, int] | None:
    """Where the line has the key's number. A record's is found by its value."""
    if sample.span is not None:
        return sample.span if sample.span[1] <= len(sample.text) else None
    for match in mention_of(key.rpartition("/")[2]).finditer(sample.text):
        if repr(number(match[1])) == repr(sample.values.get(key)):
            return match.span(1)
    return None


def _forms_of_a_line(
    key: str, sample: Reading, span: tuple[int, int], others: list[Reading]
) -> Iterator[Form]:
    """Patterns with more and more of the line's words; then expressions that exclude a word."""
    before, behind = sample.text[: span[0]], sample.text[span[1] :]
    words = re.findall(r"\S+ ?", before)[-MOST_WORDS:]
    name_starts = max(
        (at for at, word in enumerate(words) if re.search(r"[^\W\d]", word)), default=0
    )
    name = _as_pattern("".join(words[name_starts:]).lstrip("{[("), sample) + f"{{{key}}}"
    if re.search(r"\( ?$", before):
        name = name.replace("( {", "({") + ")"
    if sample.source.key_names_phase and not counts_batches(sample):
        yield name
    labelled = [at for at in range(name_starts) if _labels(words[at], sample)]
    has_many_batches = counts_batches(sample)
    # With its phase, a pattern also keeps out a test set that has not been printed yet.
    phase_at = max((at for at in labelled if last_phase_in(words[at])), default=name_starts)
    for start in reversed([at for at in labelled if at <= phase_at]):
        parts = [
            _as_pattern(words[at], sample) if at in labelled else "{} "
            for at in range(start, name_starts)
        ]
        opening = re.sub(r"(\{\} )+", "{} ", "".join(parts))
        if has_many_batches:
            opening = opening.replace("{} ", "[{batch}/{batch}]{} ", 1)
        yield opening + name
    if has_many_batches:
        yield f"[{{batch}}/{{batch}}]{{}} {name}"
        return
    yield name
    for word in re.findall(r"[^\W\d]{3,}", behind)[:MOST_WORDS]:
        if word.lower() in sample.source.label:
            yield f"{name}{{}}{word}"
    theirs = {word for other in others for word in other.source.label - sample.source.label}
    unwanted = sorted(re.escape(word) for word in theirs if re.fullmatch(r"\w+", word))
    literal = re.escape("".join(words[name_starts:]).strip()).replace("\\ ", r"\s+")
    group = rf"{literal}\s*(?P<{group_name(key)}>\S+)"
    if unwanted:
        yield {"regex": rf"^(?!.*(?i:{'|'.join(unwanted)})).*?\b{group}"}
    yield {"regex": rf"^\s*{group}"}


def _labels(word: str, sample: Reading) -> bool:
    """Whether a word tells this kind of line: it is in the label, or is a mark such as `*`."""
    in_label = label_of(word) and label_of(word) <= sample.source.label - {"epoch", "step"}
    if _names_a_set(word, sample):
        return True
    is_a_pair = BARE_NUMBER.search(word) is not None
    return bool(in_label and not is_a_pair) or re.fullmatch(r"[*>#]+ ?", word) is not None


def _names_a_set(word: str, sample: Reading) -> bool:
    """Whether a word is part of a label such as `class 0` or `task=2`."""
    sets = [entry for entry in sample.source.label if re.search(r"[ =:#]\w+$|\d$", entry)]
    return any(word.strip(" ,:[]()").lower() in entry.split() for entry in sets)


def _as_pattern(text: str, sample: Reading) -> str:
    """With its braces doubled, and `{}` for each number that stands alone."""
    if _names_a_set(text, sample):
        return text
    escaped = text.replace("{", "{{").replace("}", "}}")
    return re.sub(rf"(?<![\w@.]){NUMBER}(?!\w)", "{}", escaped)


def _form_of_a_file(sample: Reading, others: list[Reading]) -> Form | None:
    assert sample.form is not None
    (name, glob), (_, where) = sample.form.items()
    in_files = [other for other in others if other.form is not None]
    if any(other.origin != sample.origin for other in in_files):
        glob = re.sub(r"[\[*?]", r"[\g<0>]", sample.origin)
    picks: dict[str, Any] = {}
    for other in in_files:
        is_left_out = any(other.fields.get(key) != value for key, value in picks.items())
        if other.origin == sample.origin and not is_left_out:
            field = _telling_field(sample, other)
            if field is None:
                return None
            picks[field] = sample.fields.get(field)
    where = where | picks
    return {name: glob, "where": where} if where else {name: glob}


def _telling_field(sample: Reading, other: Reading) -> str | None:
    """A field by which `where` tells two records apart: a label, or one that the sample lacks."""
    differing = [key for key in sample.fields if sample.fields[key] != other.fields.get(key)]
    for key in differing:
        if f"{key}_{sample.fields[key]}".lower() in sample.source.label:
            return key
        words = label_of(as_words(str(sample.fields[key])))
        is_text = key not in sample.values and words & (sample.source.label - other.source.label)
        if is_text or f"{key}={sample.fields[key]}".lower() in sample.source.label:
            return key
    lacking = [key for key in other.fields if key not in sample.fields and not is_counter(key)]
    return lacking[0] if lacking else None
