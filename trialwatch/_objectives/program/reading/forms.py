"""The table of forms, and the check of a study's `read` against it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trialwatch._config.study_file import StudyFile
from trialwatch._core.files import HISTORY, LOG, PARAMS, READINGS, SPOOLS
from trialwatch._core.text import did_you_mean
from trialwatch._objectives.program.reading.file_readers import CsvTable, EventFile, JsonLines
from trialwatch._objectives.program.reading.line_readers import Pairs, Pattern, Regex
from trialwatch._objectives.program.reading.readings import (
    FileReader,
    LineReader,
    WantedKeys,
    as_given,
)

LINE_FORMS: dict[str, Callable[[str, WantedKeys], LineReader]] = {"regex": Regex}
FILE_FORMS: dict[str, type[FileReader]] = {
    "csv": CsvTable,
    "jsonl": JsonLines,
    "tensorboard": EventFile,
}


@dataclass(frozen=True)
class FileForm:
    name: str
    glob: str
    where: dict[str, Any]  # the values that a record must have

    @property
    def reader(self) -> type[FileReader]:
        return FILE_FORMS[self.name]


@dataclass
class Forms:
    """A study's `read`, ready to use."""

    wanted: WantedKeys
    written: list[Any] = field(default_factory=list)
    of_lines: list[LineReader] = field(default_factory=list)
    of_files: list[FileForm] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not self.written:
            self.of_lines.append(Pairs(self.wanted))

    @property
    def reads_a_counter(self) -> bool:
        """False for patterns with neither `epoch` nor `step`, where a count is only a hint."""
        keys = {key.lower() for reader in self.of_lines for key in reader.keys}
        return bool(not keys or self.of_files or keys & {"epoch", "step"})

    def without_files(self) -> "Forms":
        return Forms(self.wanted, self.written, self.of_lines if self.written else [])

    def add(self, form: str | dict[str, Any], observers: str = "") -> None:
        """Raise ValueError if the form is wrong."""
        if isinstance(form, str):
            self.of_lines.append(Pattern(form, self.wanted))
            return
        options = dict(form)
        where = options.pop("where", {})
        ((name, text),) = options.items()
        if name in FILE_FORMS:
            FILE_FORMS[name].check(observers)
            self.of_files.append(FileForm(name, _checked_glob(text), where))
        elif name not in LINE_FORMS:
            hint = did_you_mean(name, [*LINE_FORMS, *FILE_FORMS])
            raise ValueError(f"{name!r} is not a form. {hint}")
        elif where:
            raise ValueError(f"`where` picks records of a file. Put those words in the {name}.")
        else:
            self.of_lines.append(LINE_FORMS[name](text, self.wanted))


def forms_of(study: StudyFile) -> Forms:
    """Refuse a `read` that is wrong, or that cannot give a key which the study needs."""
    settings = study.settings
    wanted = WantedKeys(tuple(settings.metric), tuple(settings.constraints), tuple(settings.best))
    forms = Forms(wanted, list(settings.read))
    for position, form in enumerate(settings.read):
        try:
            forms.add(form, str(settings.observers))
        except ValueError as error:
            at = ("read", position) if len(settings.read) > 1 else ("read",)
            study.document.refuse(at, str(error))
    given = [as_given(key) for reader in forms.of_lines for key in reader.keys]
    missing = [key for key in wanted.needed if key not in given]
    if given and missing and not forms.of_files:
        hint = did_you_mean(missing[0], given)
        said = f"it cannot give '{missing[0]}', which the study needs. {hint}"
        study.document.refuse(("read",), said)
    return forms


def _checked_glob(written: str) -> str:
    glob = Path(written.removeprefix("{directory}/"))
    if glob.is_absolute() or ".." in glob.parts or not glob.parts:
        raise ValueError("write a path inside the trial's folder, which is {directory}.")
    if str(glob) in (HISTORY, LOG, PARAMS, READINGS, *SPOOLS):
        raise ValueError("trialwatch writes that file itself. Give the program {directory}/out.")
    if any("**" in part and part != "**" for part in glob.parts):
        raise ValueError("** stands for folders, as in **/metrics.csv.")
    return str(glob)
