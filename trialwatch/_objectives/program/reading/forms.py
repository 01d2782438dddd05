r"""Checks a study's `read` setting, and finds the reader for each of its entries.

The manual calls an entry a form. This `read` has three:

    read:
      - "valid loss {val/loss}"                # a pattern, for printed lines
      - {regex: 'acc (?P<acc>\S+)'}            # a name in `line_readers.LINE_READERS`
      - {csv: log.csv, where: {phase: val}}    # a name in `file_readers.FILE_READERS`
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trialwatch._config.settings import Component
from trialwatch._config.study_file import StudyFile
from trialwatch._core.files import NOT_THE_PROGRAMS
from trialwatch._core.text import did_you_mean
from trialwatch._objectives.program.reading.counts import EPOCH_AND_STEP
from trialwatch._objectives.program.reading.file_readers import FILE_READERS
from trialwatch._objectives.program.reading.line_readers import (
    LINE_READERS,
    LineReader,
    PairReader,
    PatternReader,
)
from trialwatch._objectives.program.reading.readings import FileForm, WantedKeys, program_key

Form = str | dict[str, Any]  # an entry of `read`, as it is written in a study file


@dataclass
class Forms:
    """A study's `read`, ready to use. `add` prepares each entry that is written."""

    wanted: WantedKeys
    written: list[Any] = field(default_factory=list)  # the entries, as the study file has them
    line_readers: list[LineReader] = field(default_factory=list)
    file_forms: list[FileForm] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.is_default:
            self.line_readers.append(PairReader(self.wanted))

    @property
    def is_default(self) -> bool:
        """Whether the study has no `read`, so that every `name=0.5` is read."""
        return not self.written

    @property
    def line_keys(self) -> list[str]:
        """The keys that the patterns and regular expressions name."""
        return [key for reader in self.line_readers for key in reader.keys]

    @property
    def may_give_any_key(self) -> bool:
        """Whether some form does not name its keys, as a file or the default reader does not."""
        return bool(self.file_forms) or not all(reader.keys for reader in self.line_readers)

    @property
    def enforces_count(self) -> bool:
        """Whether a count that repeats or starts again is a conflict.

        It is not where all forms are patterns with neither `epoch` nor `step`. The user has then
        said that each matching line is a row, and a count is only a hint.
        """
        if self.may_give_any_key or not self.line_keys:
            return True
        return any(key.lower() in EPOCH_AND_STEP for key in self.line_keys)

    def without_files(self) -> "Forms":
        """A copy that reads only printed lines."""
        line_readers = [] if self.is_default else self.line_readers  # the default is added again
        return Forms(self.wanted, self.written, line_readers)

    def add(self, form: Form, observers: Sequence[Component] = ()) -> None:
        """Prepare one entry of `read`, or raise ValueError to say what is wrong with it."""
        if isinstance(form, str):
            self.line_readers.append(PatternReader(form))
            return
        options = dict(form)
        where = options.pop("where", {})
        [(name, text)] = options.items()
        if name in FILE_READERS:
            FILE_READERS[name].check_usable(observers)
            self.file_forms.append(FileForm(name, _checked_glob(text), where))
        elif name in LINE_READERS:
            if where:
                raise ValueError(f"`where` picks records of a file. Put those words in the {name}.")
            self.line_readers.append(LINE_READERS[name](text, self.wanted))
        else:
            hint = did_you_mean(name, [*LINE_READERS, *FILE_READERS])
            raise ValueError(f"{name!r} is not a form. {hint}")


def forms_of(study: StudyFile) -> Forms:
    """Prepare a study's `read`. Refuse one that is wrong, or that cannot give a needed key."""
    settings = study.settings
    wanted = WantedKeys(tuple(settings.metric), tuple(settings.constraints), tuple(settings.best))
    forms = Forms(wanted, list(settings.read))
    for position, form in enumerate(settings.read):
        try:
            forms.add(form, settings.observers)
        except ValueError as error:
            path = ("read", position) if len(settings.read) > 1 else ("read",)
            study.document.refuse(path, str(error))
    _refuse_missing_key(study, forms)
    return forms


def _refuse_missing_key(study: StudyFile, forms: Forms) -> None:
    if forms.may_give_any_key:
        return
    given = [program_key(key) for key in forms.line_keys]
    for key in forms.wanted.needed:
        if key not in given:
            message = f"it cannot give '{key}', which the study needs. {did_you_mean(key, given)}"
            study.document.refuse(("read",), message)


def _checked_glob(written: str) -> str:
    """A file form's glob, relative to the trial's folder. Raise ValueError if it is wrong."""
    glob = Path(written.removeprefix("{directory}/"))
    if glob.is_absolute() or ".." in glob.parts or not glob.parts:
        raise ValueError("write a path inside the trial's folder, which is {directory}.")
    if str(glob) in NOT_THE_PROGRAMS:
        raise ValueError("trialwatch writes that file itself. Give the program {directory}/out.")
    if any("**" in part and part != "**" for part in glob.parts):
        raise ValueError("** stands for folders, as in **/metrics.csv.")
    return str(glob)
