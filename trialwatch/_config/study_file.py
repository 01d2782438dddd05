"""Loads a study file and its overrides, and refuses every mistake that shows in them."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from pydantic import ValidationError

from trialwatch._config.document import COMMAND_KEYS, Document, parse_yaml, read_yaml_file
from trialwatch._config.parameters import ordinary
from trialwatch._config.settings import Budget, Component, Settings
from trialwatch._config.space import Space
from trialwatch._config.space_reader import read_space
from trialwatch._core.errors import InputError
from trialwatch._core.masking import remember_secrets
from trialwatch._core.serialization import as_text
from trialwatch._core.text import did_you_mean, printable

_NO_DIRECTION = "It is never guessed: write `direction: minimize` or `direction: maximize`."
_OF_A_COMMAND = ("arguments", "switches", "words", "config", "read", "length", "resume")
_OTHER_TOOLS = {"n_trials": "trials", "n_jobs": "workers", "parameters": "space", "params": "space"}
_OTHER_TOOLS |= {"program": "command", "script": "command"}
_KINDS = {"int": "a whole number", "float": "a number", "string": "text", "list": "a list"}


@dataclass
class StudyLocation:
    """Where a study is stored."""

    name: str
    output: Path
    location: Path | str  # a SQLite file, or a PostgreSQL URL that may hold a password

    @property
    def trials_folder(self) -> Path:
        return self.output / "trials"


@dataclass
class StudyFile(StudyLocation):
    settings: Settings
    document: Document
    folder: Path  # paths in the file are relative to it
    space: Space

    def source_path(self, written: str) -> Path:
        return Path(os.path.realpath(_path(self.folder, written.replace("\\", "/"))))

    def apart_from_the_search(self) -> "StudyFile":
        """For `try` and `rerun`: a pinned value may rule out what is enqueued."""
        changes = {"enqueue": [], "warm_start": [], "trials": self.settings.trials or 1}
        return replace(self, settings=self.settings.model_copy(update=changes))

    def remember_secrets(self) -> None:
        """From now on, mask the study's secrets in all that this process stores or shows."""
        settings = self.settings
        remember_secrets(self.document.data)
        remember_secrets([settings.command, settings.resume, str(self.location)])

    def as_understood(self) -> dict[str, Any]:
        """Every setting as plain data, without secrets."""
        shown = {key: _plain(value) for key, value in self.settings if value not in (None, [], {})}
        for key in ("metric", "direction"):
            if len(shown.get(key, ())) == 1:
                shown[key] = shown[key][0]
        shown |= {"name": self.name, "output": str(self.output)}
        shown |= {"storage": self.settings.storage or str(self.location)}
        shown |= {"space": self.space.written()} if self.space.parameters else {}
        ordered = {key: shown[key] for key in Settings.model_fields if key in shown}
        return json.loads(as_text(ordered))  # type: ignore[no-any-return]


def load(
    study: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Sequence[str] | Mapping[str, Any] = (),
) -> StudyFile:
    """`overrides` are `key=value` words, or values by key."""
    if isinstance(study, Mapping):
        document, folder, stem = Document(dict(study), "the study"), Path.cwd(), None
    else:
        if is_stored(path := Path(study)):
            raise InputError(
                f"{path} is not a study file. This needs the file, such as study.yaml."
            )
        document, folder, stem = read_yaml_file(path), path.absolute().parent, path.stem
    if not isinstance(document.data, dict):
        document.refuse((), "a study file is a mapping, with keys such as objective and direction.")
    _override(document, overrides)
    document.data = ordinary(document.data)
    remember_secrets(document.data)
    settings = _validated(document)
    if (name := settings.name or stem) is None:
        document.refuse(("name",), "a study that is not in a file needs a name.")
    if not name.isprintable() or len(name.encode()) > 200:
        document.refuse(("name",), "it must be printable text of at most 200 bytes.")
    if settings.output is None and (Path(name).is_absolute() or ".." in Path(name).parts):
        document.refuse(("name",), "it would lead out of runs/. Choose another, or set `output`.")
    _check_kind(settings, document)
    check_objectives(settings, document)
    output = _path(folder, settings.output or f"runs/{name}")
    location = read_location(settings.storage, folder, document) or output / "study.db"
    space = read_space(settings.space, document)
    loaded = StudyFile(name, output, location, settings, document, folder, space)
    loaded.remember_secrets()
    return loaded


def is_stored(path: Path) -> bool:
    """Whether it is a folder or a database."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(16) == b"SQLite format 3\0"
    return path.is_dir() or re.match(r"(postgres|sqlite)[\w+]*:/", str(path)) is not None


def _check_kind(settings: Settings, document: Document) -> None:
    if settings.command is None:
        if settings.objective is None:
            document.refuse(
                (),
                "'objective' is missing. Name the training function, such as `objective: "
                "train.py:train`, or a program, such as `command: python train.py`.",
            )
        for key in [key for key in _OF_A_COMMAND if getattr(settings, key)]:
            document.refuse((key,), "it goes with `command`, and not with `objective`.")
    elif settings.objective is not None:
        document.refuse(("command",), "it stands in place of `objective`. Keep one of them.")
    elif not settings.metric:
        document.refuse(("command",), "it needs a `metric`: the key to read from the program.")


def check_objectives(settings: Settings, document: Document) -> None:
    metrics, directions = settings.metric, settings.direction
    if metrics and len(metrics) != len(directions):
        counts = f"{len(metrics)} under metric and {len(directions)} here"
        document.refuse(("direction",), f"each metric needs one direction, and there are {counts}.")
    if len(set(metrics)) < len(metrics):
        document.refuse(("metric",), "a metric is given twice. Keep one.")
    for metric, wanted in zip(metrics, directions, strict=False):
        if settings.best.get(metric, wanted) != wanted:
            document.refuse(("best", metric), f"the study is to {wanted} it. Remove this entry.")
    if len(directions) > 1:
        if settings.pruner.name not in ("auto", "none"):
            document.refuse(("pruner",), "with several objectives, use auto or none.")
        if settings.sampler.name == "cmaes":
            document.refuse(("sampler",), "cmaes has one objective. Use tpe, nsga2 or gp.")
        if settings.report_every:
            document.refuse(("report_every",), "it works with one objective only.")


def _override(document: Document, overrides: Sequence[str] | Mapping[str, Any]) -> None:
    if isinstance(overrides, Mapping):
        for key, value in overrides.items():
            document.override(key, value, f"the override {key}")
        return
    for word in overrides:
        key, equals, text = word.partition("=")
        place = printable(f"the override {key if key == 'storage' else word}")
        if not equals or not all(key.split(".")):
            raise InputError(f"{place}: write key=value, such as trials=100 or space.lr.high=0.01.")
        is_text = key in ("name", "output", "storage", "objective")  # so braces and # are safe
        if key in COMMAND_KEYS and text.startswith("["):
            value = parse_yaml(f"{key}: {text}", place, numbered=False).data[key]
        elif is_text or (key in COMMAND_KEYS and text != "null"):
            value = text
        else:
            value = parse_yaml(text, place, numbered=False).data
        document.override(key, value, place)


def _validated(document: Document) -> Settings:
    fields = Settings.model_fields
    for key in document.data:
        if key not in fields:
            hint = did_you_mean(_OTHER_TOOLS.get(key, key), fields)
            document.refuse((key,), f"unknown key. {hint}")
    # A key with nothing after it has its default; but `pruner: null` can only mean none.
    given = {k: v for k, v in document.data.items() if v is not None or k == "pruner"}
    try:
        return Settings.model_validate(given)
    except ValidationError as invalid:
        lines = [_explain(error, document) for error in invalid.errors()[:10]]
        raise InputError("\n".join(lines)) from None


def _explain(error: Any, document: Document) -> str:
    keys, kind = error["loc"], error["type"]
    if not isinstance(document.data.get(keys[0]), (list, dict)):
        keys = keys[:1]  # a single value that stands for a list of one
    if kind == "missing":
        return document.describe((), f"'{keys[0]}' is missing. {_NO_DIRECTION}")
    if kind == "value_error":
        return document.describe(keys, str(error["ctx"]["error"]))
    wanted = (_KINDS | {"dict": "a mapping"}).get(kind.removesuffix("_type"))
    rule = f"it must be {wanted}" if wanted else error["msg"].replace("Input should", "it must")
    return document.describe(keys, f"{rule}, not {as_text(error['input'])[:80]}.")


def _path(folder: Path, written: str) -> Path:
    return Path(os.path.abspath(folder / os.path.expanduser(written)))


def read_location(written: str | None, folder: Path, document: Document) -> Path | str | None:
    def expand(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            document.refuse(("storage",), f"the environment variable {match[1]} is not set.")
        before, after = match.string[: match.start()], match.string[match.end() :]
        in_login = "://" in before and "@" in after
        return quote(os.environ[match[1]], safe="") if in_login else os.environ[match[1]]

    if written is None:
        return None
    url = re.sub(r"\$\{(\w+)\}", expand, written)
    scheme, is_url, rest = url.partition("://")
    dialect = scheme.partition("+")[0].lower()
    if not is_url:
        if re.search(r"^[\w+]+:|password=|host=|:.*@|^\s*(postgres|sqlite)[\w+]*\W?//", url):
            document.refuse(("storage",), "write a file, or postgresql://user@host:5432/name.")
        return _path(folder, url)
    if dialect in ("postgresql", "postgres"):
        return url
    if not dialect.isalnum():  # what stands there may be the password
        document.refuse(("storage",), "write a file, or postgresql://user@host:5432/name.")
    if dialect != "sqlite":
        document.refuse(("storage",), f"'{dialect}' is not supported. Use sqlite or postgresql.")
    file = unquote(rest.removeprefix("/").partition("?")[0])
    if file in ("", ":memory:"):
        document.refuse(("storage",), "workers share the study through a file: sqlite:///study.db.")
    return _path(folder, file)


def _plain(value: Any) -> Any:
    if isinstance(value, Component):
        name = value.name if isinstance(value.name, (str, type)) else type(value.name)
        return {"name": name, **value.options} if value.options else name
    if isinstance(value, Budget):
        return str(value)
    return [_plain(item) for item in value] if isinstance(value, list) else value


# What a study is, once its objective has been imported.


@dataclass(frozen=True)
class Definition:
    """Plain data, for a supervisor that has imported none of the user's code."""

    metrics: list[str]
    space: dict[str, dict[str, Any]]  # each parameter's long form
    labels: dict[str, list[Any]]  # each choice as Optuna stores it
    queue: list[dict[str, Any]]  # the points to try first
    source: str | None  # a hash of the objective's file, to compare with an earlier release's
    remarks: list[str]  # on what may not mean what was meant
    example: str = ""  # a command line
    defaults: dict[str, Any] = field(default_factory=dict)  # the function's, or the config's
