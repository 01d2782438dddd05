"""Finds numbers in a printed line, which has no colour codes by now."""

import ast
import json
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Protocol

from trialwatch._errors import SearchError
from trialwatch._objectives.program.command_line import PLACEHOLDER
from trialwatch._objectives.program.numbers import NOT_CUT, NUMBER, Values, number, numbers_in

_PHASE = re.compile(
    r"(?<![a-z_/.])(train(?:ing)?|e?val(?:id|idation|uation)?|test(?:ing)?)(?![\w/])", re.I
)
_PHASES = {"tr": "train", "va": "val", "ev": "val", "te": "test"}
_IN_A_DICT = re.compile(rf"(?<=: )(?>{NUMBER})(?=[,}}])")


class LineReader(Protocol):
    def read(self, line: str) -> Values: ...


class Pairs:
    """JSON objects, Python's dicts, and `name=0.5` or `name: 0.5`."""

    def __init__(self, metric: str, wanted: Collection[str]) -> None:
        names = [re.escape(key) for key in wanted] + [r"[^\W\d][\w./@-]{0,63}+"]
        self._pair = re.compile(
            rf"""(?<![\w/@])({"|".join(names)})(?<!\.py)['"]? ?[=:] ?['"]?((?>{NUMBER}))"""
            rf"(?!:\d|-\w|\.[A-Za-z]|(?!m?s\b)\w){NOT_CUT}"  # no time, date or file name
        )
        self._metric, self._phases = metric, set[str]()
        self._names_its_phase = re.search("train|val|test", metric, re.I)

    def read(self, line: str) -> Values:
        if ":" not in line and "=" not in line:
            return {}
        start, end, found = line.find("{"), line.rfind("}") + 1, Values()
        if 0 <= start < end and (record := _mapping(line[start:end])) is not None:
            if self._metric in (found := numbers_in(record)):
                words = [value for value in record.values() if isinstance(value, str)]
                self._check(line, " ".join([line[:start], *words]))
            line = f"{line[:start]} {line[end:]}"
        for match in self._pair.finditer(line := " ".join(line.split())):
            if (value := number(match[2])) is not None:
                if match[1] == self._metric:
                    self._check(
                        line,
                        line[max(0, match.start() - 100) : match.start()],
                        found.get(match[1], value) != value == value,
                    )
                found[match[1]] = value
        return found

    def _check(self, line: str, before: str, twice: bool = False) -> None:
        """In `train loss: 1` and `val loss: 2`, both keys are `loss`."""
        phases = [] if self._names_its_phase else _PHASE.findall(before)
        self._phases.add(_PHASES[phases[-1][:2].lower()] if phases else "train")
        if twice or len(self._phases) > 1:
            raise SearchError(
                f"The program prints two things as '{self._metric}', as in: {line[:200]}\n"
                f'Say which is the metric, such as read: "val {self._metric}: {{{self._metric}}}".'
            )


def _mapping(text: str) -> dict[object, object] | None:
    for parse in (json.loads, ast.literal_eval, _with_numbers_as_text):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if isinstance(found := parse(text), dict):
                return found
    return None


def _with_numbers_as_text(text: str) -> object:
    """`nan` and `tensor(1.)` are no literals."""
    return ast.literal_eval(_IN_A_DICT.sub(lambda match: repr(match[0]), text))


class Pattern:
    """The pieces between two `{}` are each found once, from left to right, and never again."""

    def __init__(self, written: str) -> None:
        text, position, pieces = " ".join(written.split()), 0, [""]
        self.keys: list[str] = []
        for match in PLACEHOLDER.finditer(text):
            pieces[-1] += re.escape(text[position : match.start()])
            position = match.end()
            if match[1] is None:
                pieces[-1] += re.escape(match[0][0])
            elif key := match[1].partition(":")[0].strip():  # it may be copied from an f-string
                start = " ?" if pieces[-1] else r"(?<![\w.+-])"
                end = "" if re.match(r",[{\d]|[kKMGBT]", text[position:]) else NOT_CUT
                pieces[-1] += f"{start}({NUMBER}){end}"
                self.keys.append(key)
            else:
                pieces.append("")
        pieces[-1] += re.escape(text[position:])
        self._pieces = [re.compile(piece) for piece in pieces]
        if not self.keys or len(set(self.keys)) < len(self.keys):
            raise ValueError("it needs a {key} for each number to read, and each key once.")

    def read(self, line: str) -> Values:
        line, position, texts = " ".join(line.split()), 0, list[str]()
        for piece in self._pieces:
            if (match := piece.search(line, position)) is None:
                return {}
            position, texts = match.end(), [*texts, *match.groups()]
        return numbers_in(dict(zip(self.keys, texts, strict=True)))


class Regex:
    def __init__(self, written: str) -> None:
        try:
            self._regex = re.compile(written)
        except (re.error, RecursionError, OverflowError) as error:
            raise ValueError(f"it is not a regular expression: {error}.") from None
        self._names = {name: name.replace("__", "/") for name in self._regex.groupindex}
        self.keys = list(self._names.values())
        if not self.keys:
            raise ValueError(r"it needs a named group, such as (?P<val__loss>\S+).")

    def read(self, line: str) -> Values:
        match = self._regex.search(line)
        return numbers_in({key: match[name] for name, key in self._names.items()}) if match else {}
