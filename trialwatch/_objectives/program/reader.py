"""The `read` key: checks it, and applies it to one run of a program."""

import importlib.util
import re
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from trialwatch._config.study_file import StudyFile
from trialwatch._files import HISTORY, LOG, PARAMS, READINGS, SPOOLS
from trialwatch._objectives.program.file_readers import Files
from trialwatch._objectives.program.line_readers import LineReader, Pairs, Pattern, Regex
from trialwatch._objectives.program.lines import Line
from trialwatch._objectives.program.numbers import Values
from trialwatch._objectives.program.process import POLL
from trialwatch._objectives.program.readings import Gatherer, Reading
from trialwatch._text import did_you_mean

MOST_TIME_LOOKING = 0.05  # at files
_BEFORE_SOURCE = re.compile(r'File ".*", line \d|\.py:\d+: \w*Warning')  # a traceback quotes code

Shown = Callable[[str, Values], None]  # is told what each line or record was read as


class Forms:
    def __init__(self, study: StudyFile) -> None:
        settings, refuse = study.settings, study.document.refuse
        needed = [key.removesuffix("/mean") for key in (*settings.metric, *settings.constraints)]
        self.needed, self.metric, self.wanted = needed, needed[0], [*needed, *settings.best]
        self.metrics = needed[: len(settings.metric)]
        self.patterns: list[Pattern | Regex] = []
        self.globs: list[tuple[str, str]] = []
        self.written = [
            form if isinstance(form, str) else form.get("regex", "") for form in settings.read
        ]
        for position, form in enumerate(settings.read):
            ((kind, text),) = ({"text": form} if isinstance(form, str) else form).items()
            try:
                self._add(kind, text, study)
            except ValueError as error:
                refuse(("read", position) if len(settings.read) > 1 else ("read",), str(error))
        given = [key for pattern in self.patterns for key in pattern.keys]
        for key in needed if self.patterns and not self.globs else ():
            if key not in given:
                refuse(
                    ("read",),
                    f"it cannot give '{key}', which the study needs. {did_you_mean(key, given)}",
                )

    def _add(self, form: str, text: str, study: StudyFile) -> None:
        if form in ("text", "regex"):
            return self.patterns.append(Pattern(text) if form == "text" else Regex(text))
        glob = Path(text.removeprefix("{directory}/"))
        if glob.is_absolute() or ".." in glob.parts or not glob.parts:
            raise ValueError("write a path inside the trial's folder, which is {directory}.")
        if str(glob) in (HISTORY, LOG, PARAMS, READINGS, *SPOOLS):
            raise ValueError(
                "trialwatch writes that file itself. Give the program {directory}/out."
            )
        if any("**" in part and part != "**" for part in glob.parts):
            raise ValueError("** stands for folders, as in **/metrics.csv.")
        if form == "tensorboard" and importlib.util.find_spec(form) is None:
            raise ValueError("it needs: pip install tensorboard")
        if form == "tensorboard" and "TensorBoard" in str(study.settings.observers):
            raise ValueError("it would read what the TensorBoard observer writes. Remove that.")
        self.globs.append((form, str(glob)))


class Reader:
    def __init__(self, forms: Forms, directory: Path, shown: Shown | None = None) -> None:
        usual = [] if forms.globs else [Pairs(forms.metric, forms.wanted)]
        self._readers: list[LineReader] = [*(forms.patterns or usual)]
        self.files = [Files(form, glob, directory) for form, glob in forms.globs]
        self.gatherer, self._shown = Gatherer(forms.metric, forms.wanted), shown
        self._next_look, self._quotes_next = 0.0, False

    def in_lines(self, lines: Iterable[Line]) -> Iterator[Reading]:
        for line in lines if self._readers else ():
            is_source = self._quotes_next and line.is_error and line.text.startswith(" ")
            self._quotes_next = line.is_error and bool(_BEFORE_SOURCE.search(line.text[:500]))
            if not line.text:
                self.gatherer.in_a_bar = None
            values: Values = {}
            for reader in () if is_source else self._readers:
                values |= reader.read(line.text)
            if values and (closed := self._gather(line.text, values, line.redrawn)):
                yield closed

    def in_files(self, now: bool = False, last: bool = False) -> Iterator[Reading]:
        if (started := time.monotonic()) >= self._next_look or now or last:
            for files in self.files:
                for values in files.read(last):
                    if closed := self._gather("", values):
                        yield closed
            took = time.monotonic() - started
            self._next_look = started + min(2.0, max(POLL / 2, took / MOST_TIME_LOOKING))

    def _gather(self, source: str, values: Values, redrawn: bool = False) -> Reading | None:
        if self._shown:
            self._shown(source, values)
        return self.gatherer.add(values, redrawn)
