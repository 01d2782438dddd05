"""The keys of a study file, and what each may hold."""

import json
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    WithJsonSchema,
)

from trialwatch._core.ranking import parse_direction
from trialwatch._core.text import counted, did_you_mean, format_duration

# Reads the keys of a study whose objective is a program.

_FOR_A_SHELL = re.compile(r"\|\|?|&&?|\S*;|<|\d?>[>&]?\S*|\S+\.(py|sh)[>|&]\S*")


def read_words(written: Any) -> list[str]:
    if isinstance(written, str):
        text = written.replace("\\\n", "")
        try:
            words, unquoted = shlex.split(text), re.sub(r"""'[^']*'|"[^"]*"|\\.""", "_", text)
        except ValueError as error:
            raise ValueError(f"it cannot be split into words: {error}.") from None
        if special := next(filter(_FOR_A_SHELL.fullmatch, unquoted.split()), None):
            raise ValueError(f"no shell runs it, so {special} would be a word. Write a script.")
    elif isinstance(written, (list, tuple)):
        words = list(map(_command_word, written))
    else:
        raise ValueError("write text, or a list of words.")
    if not words or any("\0" in word for word in words):
        raise ValueError("it needs a word or more, with no NUL in them.")
    return words


def _command_word(written: Any) -> str:
    if isinstance(written, Mapping) and list(written.values()) == [None]:
        return f"{{{next(iter(written))}}}"  # YAML took a placeholder for a mapping
    if type(written) not in (str, int, float) and not hasattr(written, "__fspath__"):
        raise ValueError(f"{written!r} is not a word. Put it in quotes.")
    return str(written)


def read_form(written: Any) -> str | dict[str, Any]:
    """A pattern, or a form's name with its text and any `where`. The reader knows the names."""
    if isinstance(written, str):
        return written
    forms = [key for key in written if key != "where"] if isinstance(written, Mapping) else []
    if len(forms) != 1:
        raise ValueError(
            "write a pattern in quotes, or one form such as {csv: metrics.csv}. "
            "Only `where` may stand beside a form."
        )
    (form,) = forms
    if written[form] is None:
        raise ValueError(f"{form!r} is not a form. Put a pattern in quotes.")
    if not isinstance(written[form], str) or not written[form]:
        raise ValueError(f"{form} takes text. Put it in quotes.")
    where = written.get("where") or {}
    if not isinstance(where, Mapping) or any(isinstance(v, list | dict) for v in where.values()):
        raise ValueError("`where` gives one value for each field, such as {phase: val}.")
    picks = {str(field): value for field, value in where.items()}
    return {form: written[form], "where": picks} if picks else {form: written[form]}


def read_value_words(written: Any) -> dict[Any, list[str]]:
    """One parameter's entry of `words`: the words for each of some values."""
    if not isinstance(written, Mapping) or not written:
        raise ValueError("write the words for each value, such as {true: --on, false: --off}.")
    return {value: _one_or_more_words(words) for value, words in written.items()}


def _one_or_more_words(written: Any) -> list[str]:
    if written is None:
        raise ValueError("a value has no words. For none, write [].")
    words = [_command_word(word) for word in (written if isinstance(written, list) else [written])]
    if any("\0" in word for word in words):
        raise ValueError("a word cannot hold a NUL.")
    return words


SAMPLERS = ("auto", "tpe", "random", "grid", "qmc", "cmaes", "gp", "nsga2")
PRUNERS = ("auto", "none", "median", "percentile", "asha", "hyperband", "threshold")
_UNITS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "": 1}
_DURATION = r"(\d+\.?\d*|\.\d+) *(ms|min|s|m|h|d|) *"


class Component(NamedTuple):
    """A sampler, pruner, observer or cluster: a known word, `module:Class` or an object."""

    name: Any
    options: dict[str, Any]


def read_component(written: Any, words: Sequence[str], free: bool = False) -> Component:
    options = dict(written) if isinstance(written, Mapping) else {"name": written}
    if "name" not in options:
        raise ValueError("with options, it needs a name: {name: …, option: value}.")
    name = options.pop("name")
    if name is None and "none" in words:
        name = "none"
    if isinstance(name, str) and name.strip().lower() in words:
        name = name.strip().lower()
    elif isinstance(name, (int, float, list, dict, type(None))) or (
        isinstance(name, str) and ":" not in name and not free
    ):
        hint = did_you_mean(name, words) or "Write file.py:Class or module:Class."
        raise ValueError(f"{name!r} is not known. {hint}")
    return Component(name, options)


def _part(*words: str, free: bool = False) -> Any:
    reference = {"type": "string", "pattern": ":"}
    name = {"anyOf": [{"enum": words}, reference]} if words else reference
    with_options = {"type": "object", "properties": {"name": name}, "required": ["name"]}
    schema = WithJsonSchema({"anyOf": [name, with_options]})
    return Annotated[
        Any, PlainValidator(lambda written: read_component(written, words, free)), schema
    ]


def _seconds(written: Any) -> Any:
    if not isinstance(written, str):
        return written
    text = written.strip().lower()
    if len(text) > 24 or not re.fullmatch(f"(?:{_DURATION})+", text):
        raise ValueError(f"{written!r} is not a duration. Write seconds, or 90s, 10m, 2h.")
    return sum(float(number) * _UNITS[unit] for number, unit in re.findall(_DURATION, text))


@dataclass(frozen=True)
class Budget:
    amount: float
    in_seconds: bool

    def __str__(self) -> str:
        """As a study file may have it."""
        return f"{self.amount:.10g}s" if self.in_seconds else f"{self.amount} epochs"

    def progress(self, spent: float) -> str:
        if self.in_seconds:
            return f"{format_duration(spent)} of {format_duration(self.amount)}"
        return f"{spent:,.0f} of {counted(int(self.amount), 'epoch')}"


def read_budget(written: Any) -> Budget:
    text = written.strip().lower() if isinstance(written, str) else ""
    if match := re.fullmatch(r"(\d{1,3}(?:[,_]\d{3})+|\d{1,12}) *epochs?", text):
        budget = Budget(int(re.sub("[,_]", "", match[1])), in_seconds=False)
    elif len(text) <= 24 and re.fullmatch(f"(?:{_DURATION})+", text) and text[-1].isalpha():
        budget = Budget(_seconds(text), in_seconds=True)
    else:
        raise ValueError(f"write epochs or a time, such as 600 epochs or 8h, not {written!r}.")
    if not budget.amount:
        raise ValueError("it must be above 0.")
    return budget


def _whole(written: Any) -> Any:
    return int(written) if isinstance(written, float) and written.is_integer() else written


def _listed(written: Any) -> Any:
    return list(written) if isinstance(written, (list, tuple)) else [written]


def _text(written: Any) -> Any:
    if isinstance(written, os.PathLike):
        return os.fspath(written)
    if isinstance(written, str) and not written.isprintable():
        raise ValueError("it has a character that cannot be printed.")
    return str(written) if type(written) is int else written


def _objective(written: Any) -> Any:
    if not callable(written) and not (isinstance(written, str) and re.fullmatch(".+:.+", written)):
        raise ValueError("write a file and a function, such as train.py:train.")
    return written


def _bounds(written: Any) -> dict[str, float]:
    if not isinstance(written, Mapping) or not written:
        raise ValueError("write its bounds, such as {max: 1e6} or {min: 0.9}.")
    for word, bound in written.items():
        if word not in ("min", "max"):
            meant = {"low": "min", "high": "max"}.get(word, word)
            raise ValueError(f"{word!r} is not a bound. {did_you_mean(meant, ['min', 'max'])}")
        if type(bound) not in (int, float) or not abs(bound) < 1e300:
            raise ValueError(f"{word} must be a finite number, not {bound!r}.")
    if written.get("min", -1e300) > written.get("max", 1e300):
        raise ValueError("min is above max, so no trial could meet it. Swap them.")
    return dict(written)


def _word(written: Any) -> Any:
    return written.strip().lower() if isinstance(written, str) else written


def _length(written: Any) -> int | str:
    length = _whole(written)
    if (type(length) is int and length > 0) or (isinstance(length, str) and length):
        return length
    raise ValueError("write the number of rows of a whole training, or a parameter's name.")


def _one_or_list(item: dict[str, Any]) -> WithJsonSchema:
    return WithJsonSchema({"anyOf": [item, {"type": "array", "items": item}]})


Count = Annotated[int, Field(ge=1), BeforeValidator(_whole)]
Natural = Annotated[int, Field(ge=0), BeforeValidator(_whole)]
Processes = Annotated[int, Field(ge=1, le=4096), BeforeValidator(_whole)]
Text = Annotated[str, Field(min_length=1), BeforeValidator(_text)]
Direction = Annotated[Literal["minimize", "maximize"], BeforeValidator(parse_direction)]
Seconds = Annotated[
    float,
    Field(gt=0, lt=1e9),
    BeforeValidator(_seconds),
    WithJsonSchema({"type": ["number", "string"]}),
]
_DIRECTION = {"enum": ["minimize", "maximize", "min", "max", "minimise", "maximise"]}
_RANGE = {key: {"type": "number"} for key in ("low", "high", "step")}
_LONG_FORM = _RANGE | {
    "log": {"type": "boolean"},
    "type": {"enum": ["int", "float"]},
    "choices": {"type": "array"},
    "value": {},
    "when": {"type": "object"},
}
_GROUP = {
    "propertyNames": {"not": {"enum": ["low", "high", "choices", "value", "lo", "hi"]}},
    "not": {"required": ["min", "max"]},
}
_Form = Annotated[
    Any,
    WithJsonSchema({"anyOf": [{"properties": _LONG_FORM, "additionalProperties": False}, _GROUP]}),
]
_Words = Annotated[Any, PlainValidator(read_words), WithJsonSchema({"type": ["string", "array"]})]
_Texts = Annotated[list[Text], BeforeValidator(_listed), _one_or_list({"type": "string"})]
_READ = {
    "type": ["string", "object"],
    "properties": {"where": {"type": "object"}},
    "additionalProperties": {"type": "string"},
}
_Read = Annotated[
    list[Annotated[Any, PlainValidator(read_form)]], BeforeValidator(_listed), _one_or_list(_READ)
]
_ValueWords = Annotated[Any, PlainValidator(read_value_words), WithJsonSchema({"type": "object"})]
_Style = Annotated[Literal["equals", "spaced", "hydra", "python"], BeforeValidator(_word)]
_Length = Annotated[
    Any, PlainValidator(_length), WithJsonSchema({"type": ["integer", "string"], "minimum": 1})
]
_BOUNDS = {key: {"type": "number"} for key in ("min", "max")}
_Bounds = Annotated[
    Any,
    PlainValidator(_bounds),
    WithJsonSchema({"type": "object", "properties": _BOUNDS, "additionalProperties": False}),
]
_Sampler: Any = _part(*SAMPLERS)
_Pruner: Any = _part(*PRUNERS)
_Observer: Any = _part()
_Cluster: Any = _part(free=True)


class Settings(BaseModel):
    """A trialwatch study file."""

    model_config = ConfigDict(extra="forbid", strict=True, use_attribute_docstrings=True)

    objective: Annotated[Any, PlainValidator(_objective), WithJsonSchema({"type": "string"})] = None
    """The training function: file.py:function, or package.module:function."""
    command: _Words = None
    """In place of objective: a program and its arguments. No shell runs it."""
    arguments: _Style | None = None
    """How the command gets parameters: --lr=0.1 (the default), --lr 0.1, lr=0.1, or literals."""
    switches: _Texts = []
    """Parameters that the command gets as a bare --name when they are true."""
    words: dict[Text, _ValueWords] = {}
    """Exact words for some values of a parameter: {augment: {false: --no-augment}}."""
    config: Text | None = None
    """A YAML or JSON file, of which {config} is a copy with the parameters set."""
    read: _Read = []
    """A pattern, or regex, csv, jsonl or tensorboard. By default, the pairs that are printed."""
    length: _Length = None
    """The rows of the command's whole training: a number, or a parameter's name."""
    resume: _Words = None
    """Words to add to the command when an interrupted trial goes on."""
    direction: Annotated[
        list[Direction], Field(min_length=1), BeforeValidator(_listed), _one_or_list(_DIRECTION)
    ]
    """Whether lower or higher values are better; a list for several objectives."""
    metric: _Texts = []
    """The logged key to optimise, such as val/loss; a list for several objectives."""
    name: Text | None = None
    """The study's name. By default, the file's stem."""
    trials: Count | None = None
    """The total of complete and pruned trials, over all workers and launches."""
    budget: Annotated[Any, PlainValidator(read_budget), WithJsonSchema({"type": "string"})] = None
    """The study's total of training, over all workers and launches: 600 epochs, or 8h."""
    space: dict[Any, _Form] = {}
    """Each parameter's range, choices or constant; or a group of parameters."""
    sampler: _Sampler = Component("auto", {})
    """How parameters are drawn."""
    pruner: _Pruner = Component("auto", {})
    """How hopeless trials are stopped."""
    report_every: Count | None = None
    """Report the metric every N train batches, and not each epoch."""
    patience: Count | None = None
    """End a trial after N reports without a better value."""
    best: dict[Text, Annotated[Direction, WithJsonSchema(_DIRECTION)]] = {}
    """More keys to keep the best values of, each with its direction."""
    constraints: dict[Text, _Bounds] = {}
    """Bounds on logged keys, such as {params: {max: 1e6}}. A trial that breaks one cannot win."""
    nan: Annotated[Literal["prune", "skip"], BeforeValidator(_word)] = "prune"
    """Whether a NaN metric prunes the trial, or is an epoch without the metric."""
    observers: Annotated[list[_Observer], BeforeValidator(_listed)] = []
    """Observers for each trial: file.py:Class, or {name: file.py:Class, option: value}."""
    enqueue: list[dict[str, Any]] = []
    """Parameter sets to try first, each once."""
    warm_start: _Texts = []
    """Earlier studies to learn from: their folders or study files. They are only read."""
    changed: Annotated[Literal["ask", "fresh", "same"], BeforeValidator(_word)] = "ask"
    """After a change of the code or a constant: stop, start a new study, or go on as before."""
    seed: Natural | None = None
    """The seed of the sampler and of each trial. By default it is drawn once, and stored."""
    workers: Processes = 1
    """Trials at a time."""
    gpus_per_trial: Annotated[float, Field(ge=0, le=4096)] | None = None
    """0, a share of one GPU, or a whole number. By default the visible GPUs are shared out."""
    ranks: Processes = 1
    """Processes that form one trial under torch.distributed."""
    timeout: Seconds | None = None
    """How long one launch runs: seconds, or 90s, 10m, 2h."""
    time_per_trial: Seconds | None = None
    """A trial completes at the first epoch's close past this much training."""
    trial_timeout: Seconds | None = None
    """How long a trial may run before it is pruned."""
    max_failures: Count = 5
    """This many failed trials in a row stop the launch."""
    checkpoint_every: Count | None = None
    """Epochs between checkpoints. By default each, or fewer where saving is slow."""
    keep_best: Natural = 3
    """How many of the best trials keep their best.pt."""
    output: Text | None = None
    """The study's folder. By default runs/<name>, beside the file."""
    storage: Text | None = None
    """A SQLite file or a PostgreSQL URL, in which ${VAR} reads the environment."""
    cluster: _Cluster | None = None
    """A Dask scheduler's address, or {name: module:Class, option: value}."""


def json_schema() -> str:
    """For editors' completion: `make schema` writes it to study.schema.json."""
    schema: dict[str, Any] = Settings.model_json_schema() | {"title": "trialwatch study"}
    for key, entry in schema["properties"].items():
        del entry["title"]
        if isinstance(default := Settings.model_fields[key].default, Component):
            entry["default"] = default.name
        elif not default:
            entry.pop("default", None)
    schema["oneOf"] = [{"required": ["objective"]}, {"required": ["command"]}]
    draft = {"$schema": "http://json-schema.org/draft-07/schema#"}
    return json.dumps(draft | schema, indent=2) + "\n"
