"""The keys of a study file, and what each may hold.

`Settings`, at the end, is the list of keys. It is a strict pydantic model, so nothing is converted
unless a validator here says so. The validators come first, and then the annotated types that tie
each to its JSON schema.

A validator gets a value as it was written, and returns it in the form that the code uses. It raises
a `ValueError` whose message will follow the key's place and name, as in
"study.yaml:4: budget: it must be above 0." Checks across keys are in `study_file`.
"""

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

SAMPLERS = ("auto", "tpe", "random", "grid", "qmc", "cmaes", "gp", "nsga2")
PRUNERS = ("auto", "none", "median", "percentile", "asha", "hyperband", "threshold")

MAX_MAGNITUDE = 1e300  # a number this large counts as infinite: sums of such would overflow
MAX_SEEDS = 1000  # of a confirmation
MAX_REPEATS = 1000  # of a trial, which keeps the figures of each in one attribute
MAX_PROCESSES = 4096  # for workers, ranks and GPUs. More is taken for a typing mistake.

# --- Simple values -------------------------------------------------------------------------------


def _as_int_if_whole(written: Any) -> Any:
    """Allow `trials: 1e3`, which YAML reads as a float."""
    if isinstance(written, float) and written.is_integer():
        return int(written)
    return written


def _as_list(written: Any) -> list[Any]:
    """Allow a single value in place of a list of one."""
    return list(written) if isinstance(written, (list, tuple)) else [written]


def _as_printable_text(written: Any) -> Any:
    """Allow a path, or an integer as in `name: 2024`, in place of text."""
    if isinstance(written, os.PathLike):
        return os.fspath(written)
    if isinstance(written, str) and not written.isprintable():
        raise ValueError("it has a character that cannot be printed.")
    return str(written) if type(written) is int else written


def _in_lower_case(written: Any) -> Any:
    return written.strip().lower() if isinstance(written, str) else written


def _read_objective(written: Any) -> Any:
    is_reference = isinstance(written, str) and re.fullmatch(".+:.+", written)
    if not is_reference and not callable(written):
        raise ValueError("write a file and a function, such as train.py:train.")
    return written


def _read_bounds(written: Any) -> dict[str, float]:
    """Read one entry of `constraints`: a `min`, a `max`, or both."""
    if not isinstance(written, Mapping) or not written:
        raise ValueError("write its bounds, such as {max: 1e6} or {min: 0.9}.")
    for word, bound in written.items():
        if word not in ("min", "max"):
            meant = {"low": "min", "high": "max"}.get(word, word)
            raise ValueError(f"{word!r} is not a bound. {did_you_mean(meant, ['min', 'max'])}")
        is_finite = type(bound) in (int, float) and abs(bound) < MAX_MAGNITUDE
        if not is_finite:
            raise ValueError(f"{word} must be a finite number, not {bound!r}.")
    if "min" in written and "max" in written and written["min"] > written["max"]:
        raise ValueError("min is above max, so no trial could meet it. Swap them.")
    return dict(written)


def _read_baseline(written: Any) -> str | dict[str, Any]:
    """Read `baseline`: the word `defaults`, or a value for some of the parameters."""
    if _in_lower_case(written) == "defaults":
        return "defaults"
    if not isinstance(written, Mapping):
        raise ValueError("write today's values, such as {lr: 3e-4}, or the word defaults.")
    return dict(written) or "defaults"


def _read_value(written: Any) -> str | dict[str, int]:
    """Read `value`: `best`, `last`, or `{last: N}`. A window of one epoch is `last`."""
    word = _in_lower_case(written)
    if word in ("best", "last"):
        return str(word)
    if isinstance(written, Mapping) and list(written) == ["last"]:
        window = _as_int_if_whole(written["last"])
        if type(window) is int and window > 0:
            return "last" if window == 1 else {"last": window}
    raise ValueError("write best, last, or {last: 5} for the mean of the last five epochs.")


def window_of(value: str | Mapping[str, int]) -> int | None:
    """How many of a trial's last reports give its value, by the setting `value`. None for best."""
    if isinstance(value, str):
        return 1 if value == "last" else None
    return value["last"]


# --- Durations and budgets -----------------------------------------------------------------------

_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_NUMBER = r"\d+\.?\d*|\.\d+"
_NUMBER_AND_UNIT = rf"({_NUMBER}) *(ms|min|s|m|h|d) *"
_MAX_DURATION_LENGTH = 24  # characters. The pattern backtracks badly on a long run of digits.
_EPOCHS = re.compile(r"(\d{1,3}(?:[,_]\d{3})+|\d{1,12}) *epochs?")


def _parse_duration(text: str) -> float | None:
    """The seconds in a duration such as `90`, `10m` or `1h 30m`, or None if it is not one.

    Only a number that stands alone may lack its unit: the 30 of `1h30` is not meant as seconds.
    """
    if len(text) > _MAX_DURATION_LENGTH:
        return None
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if not re.fullmatch(f"(?:{_NUMBER_AND_UNIT})+", text):
        return None
    parts = re.findall(_NUMBER_AND_UNIT, text)
    return sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in parts)


def _as_seconds(written: Any) -> Any:
    """Allow a duration with units in place of a number of seconds."""
    return read_duration(written) if isinstance(written, str) else written


def read_duration(written: str) -> float:
    """The seconds in a duration such as `90`, `10m` or `1h30m`."""
    seconds = _parse_duration(written.strip().lower())
    if seconds is None:
        raise ValueError(
            f"{written!r} is not a duration. Write seconds, or a unit after each number: "
            "90s, 10m, 2h, 1h30m."
        )
    return seconds


@dataclass(frozen=True)
class Budget:
    """The total of training that a study may spend, in epochs or in seconds."""

    amount: float
    in_seconds: bool

    def __str__(self) -> str:
        """The budget in a form that `read_budget` reads back."""
        return f"{self.amount:.10g}s" if self.in_seconds else f"{self.amount} epochs"

    def progress(self, spent: float) -> str:
        """How much has been spent, such as `120 of 600 epochs`."""
        if self.in_seconds:
            return f"{format_duration(spent)} of {format_duration(self.amount)}"
        return f"{spent:,.0f} of {counted(int(self.amount), 'epoch')}"


def read_budget(written: Any) -> Budget:
    """Read `600 epochs` or `8h`. A bare number is refused, as it could be either."""
    text = written.strip().lower() if isinstance(written, str) else ""
    epochs = _EPOCHS.fullmatch(text)
    seconds = _parse_duration(text)
    if epochs:
        budget = Budget(int(re.sub("[,_]", "", epochs[1])), in_seconds=False)
    elif seconds is not None and text[-1].isalpha():
        budget = Budget(seconds, in_seconds=True)
    else:
        raise ValueError(f"write epochs or a time, such as 600 epochs or 8h, not {written!r}.")
    if budget.amount == 0:
        raise ValueError("it must be above 0.")
    return budget


# --- Samplers, pruners, observers and clusters ---------------------------------------------------


class Component(NamedTuple):
    """A sampler, pruner, observer or cluster, as the study file names it."""

    name: Any  # a built-in name such as "tpe", a reference such as "file.py:Class", or an object
    options: dict[str, Any]


def read_component(
    written: Any, built_in_names: Sequence[str], allow_any_text: bool = False
) -> Component:
    """Read a name, or `{name: …, option: value}`.

    Text must be a built-in name or a reference, unless `allow_any_text`, as for a host's name.
    """
    options = dict(written) if isinstance(written, Mapping) else {"name": written}
    if "name" not in options:
        raise ValueError("with options, it needs a name: {name: …, option: value}.")
    name = options.pop("name")
    if name is None and "none" in built_in_names:
        return Component("none", options)
    if isinstance(name, str):
        if name.strip().lower() in built_in_names:
            return Component(name.strip().lower(), options)
        is_valid = ":" in name or allow_any_text
    else:  # from Python it may be a class or an instance, but not plain data
        is_valid = not isinstance(name, (int, float, list, dict, type(None)))
    if not is_valid:
        hint = did_you_mean(name, built_in_names) or "Write file.py:Class or module:Class."
        raise ValueError(f"{name!r} is not known. {hint}")
    return Component(name, options)


# --- The keys of a study that runs a program -----------------------------------------------------

# A word that only a shell would act on: a pipe, `&`, `;` or a redirection, even as in `a.py>log`.
_SHELL_SYNTAX = re.compile(r"\|\|?|&&?|\S*;|<|\d?>[>&]?\S*|\S+\.(py|sh)[>|&]\S*")
_QUOTED_OR_ESCAPED = re.compile(r"""'[^']*'|"[^"]*"|\\.""")


def _read_command_line(written: Any) -> list[str]:
    """Read `command` or `resume`: a list of words, or text that is split as a shell splits it."""
    if isinstance(written, str):
        words = _split_into_words(written)
    elif isinstance(written, (list, tuple)):
        words = [_read_word(word) for word in written]
    else:
        raise ValueError("write text, or a list of words.")
    if not words or any("\0" in word for word in words):
        raise ValueError("it needs a word or more, with no NUL in them.")
    return words


def _split_into_words(command_line: str) -> list[str]:
    """Split a command line, and refuse one that counts on being run by a shell."""
    text = command_line.replace("\\\n", "")  # a backslash continues the line
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise ValueError(f"it cannot be split into words: {error}.") from None
    for word in _QUOTED_OR_ESCAPED.sub("_", text).split():
        if _SHELL_SYNTAX.fullmatch(word):
            raise ValueError(f"no shell runs it, so {word} would be a word. Write a script.")
    return words


def _read_word(written: Any) -> str:
    """Read one item of a list of words."""
    if isinstance(written, Mapping) and list(written.values()) == [None]:
        (placeholder,) = written  # YAML has read an unquoted {seed} as a mapping
        return f"{{{placeholder}}}"
    if type(written) not in (str, int, float) and not isinstance(written, os.PathLike):
        raise ValueError(f"{written!r} is not a word. Put it in quotes.")
    return str(written)


def _read_words_by_value(written: Any) -> dict[Any, list[str]]:
    """Read one parameter's entry of `words`: the words to pass for each of some of its values."""
    if not isinstance(written, Mapping) or not written:
        raise ValueError("write the words for each value, such as {true: --on, false: --off}.")
    return {value: _read_words_of_value(words) for value, words in written.items()}


def _read_words_of_value(written: Any) -> list[str]:
    if written is None:
        raise ValueError("a value has no words. For none, write [].")
    items = written if isinstance(written, list) else [written]
    words = [_read_word(item) for item in items]
    if any("\0" in word for word in words):
        raise ValueError("a word cannot hold a NUL.")
    return words


def _read_form(written: Any) -> str | dict[str, Any]:
    """Read one entry of `read`: a pattern, or a form such as `{csv: log.csv, where: {phase: val}}`.

    Only its shape is checked. The code that reads a program's output knows the names of the forms.
    """
    if isinstance(written, str):
        return written
    forms = [key for key in written if key != "where"] if isinstance(written, Mapping) else []
    if len(forms) != 1:
        raise ValueError(
            "write a pattern in quotes, or one form such as {csv: metrics.csv}. "
            "Only `where` may stand beside a form."
        )
    (form,) = forms
    text = written[form]
    if text is None:  # YAML has read an unquoted pattern, such as {loss}, as a mapping
        raise ValueError(f"{form!r} is not a form. Put a pattern in quotes.")
    if not isinstance(text, str) or not text:
        raise ValueError(f"{form} takes text. Put it in quotes.")
    if not written.get("where"):
        return {form: text}
    return {form: text, "where": _read_where(written["where"])}


def _read_where(written: Any) -> dict[str, Any]:
    """Read a form's `where`: the value that each of some fields must have in a record."""
    is_mapping = isinstance(written, Mapping)
    if not is_mapping or any(isinstance(value, (list, dict)) for value in written.values()):
        raise ValueError("`where` gives one value for each field, such as {phase: val}.")
    return {str(field): value for field, value in written.items()}


def _read_length(written: Any) -> int | str:
    length = _as_int_if_whole(written)
    if type(length) is int and length > 0:
        return length
    if isinstance(length, str) and length:
        return length
    raise ValueError("write the number of rows of a whole training, or a parameter's name.")


# --- The types of the keys -----------------------------------------------------------------------


def _read_by(validator: Any, schema: dict[str, Any]) -> Any:
    """The type of a value that `validator` alone checks, and that editors know by `schema`."""
    return Annotated[Any, PlainValidator(validator), WithJsonSchema(schema)]


def _one_or_list(item_schema: dict[str, Any]) -> WithJsonSchema:
    return WithJsonSchema({"anyOf": [item_schema, {"type": "array", "items": item_schema}]})


def _component_type(*built_in_names: str, allow_any_text: bool = False) -> Any:
    """The type of a key that holds a `Component`."""
    name: dict[str, Any] = {"type": "string", "pattern": ":"}
    if built_in_names:
        name = {"anyOf": [{"enum": built_in_names}, name]}
    with_options = {"type": "object", "properties": {"name": name}, "required": ["name"]}
    return _read_by(
        lambda written: read_component(written, built_in_names, allow_any_text),
        {"anyOf": [name, with_options]},
    )


_NUMBER_SCHEMA = {"type": "number"}
_DIRECTION_SCHEMA = {"enum": ["minimize", "maximize", "min", "max", "minimise", "maximise"]}
_BOUNDS_SCHEMA = {
    "type": "object",
    "properties": {"min": _NUMBER_SCHEMA, "max": _NUMBER_SCHEMA},
    "additionalProperties": False,
}
_LAST_EPOCHS_SCHEMA = {
    "type": "object",
    "properties": {"last": {"type": "integer", "minimum": 1}},
    "required": ["last"],
    "additionalProperties": False,
}
_PARAMETER_SCHEMA = {
    "properties": {
        "low": _NUMBER_SCHEMA,
        "high": _NUMBER_SCHEMA,
        "step": _NUMBER_SCHEMA,
        "log": {"type": "boolean"},
        "type": {"enum": ["int", "float"]},
        "choices": {"type": "array"},
        "value": {},
        "when": {"type": "object"},
    },
    "additionalProperties": False,
}
_GROUP_SCHEMA = {  # any mapping that does not look like a parameter
    "propertyNames": {"not": {"enum": ["low", "high", "choices", "value", "lo", "hi"]}},
    "not": {"required": ["min", "max"]},
}
_READ_FORM_SCHEMA = {
    "type": ["string", "object"],
    "properties": {"where": {"type": "object"}},
    "additionalProperties": {"type": "string"},
}

Count = Annotated[int, Field(ge=1), BeforeValidator(_as_int_if_whole)]
Natural = Annotated[int, Field(ge=0), BeforeValidator(_as_int_if_whole)]
Processes = Annotated[int, Field(ge=1, le=MAX_PROCESSES), BeforeValidator(_as_int_if_whole)]
Text = Annotated[str, Field(min_length=1), BeforeValidator(_as_printable_text)]
Direction = Annotated[Literal["minimize", "maximize"], BeforeValidator(parse_direction)]
Seconds = Annotated[
    float,
    Field(gt=0, lt=1e9),
    BeforeValidator(_as_seconds),
    WithJsonSchema({"type": ["number", "string"]}),
]
_Texts = Annotated[list[Text], BeforeValidator(_as_list), _one_or_list({"type": "string"})]
_Directions = Annotated[
    list[Direction], Field(min_length=1), BeforeValidator(_as_list), _one_or_list(_DIRECTION_SCHEMA)
]
_ArgumentStyle = Annotated[
    Literal["equals", "spaced", "hydra", "python"], BeforeValidator(_in_lower_case)
]
_ReadForms = Annotated[
    list[Annotated[Any, PlainValidator(_read_form)]],
    BeforeValidator(_as_list),
    _one_or_list(_READ_FORM_SCHEMA),
]
# It has no validator, as `space_reader` checks it.
_SpaceEntry = Annotated[Any, WithJsonSchema({"anyOf": [_PARAMETER_SCHEMA, _GROUP_SCHEMA]})]

_Objective: Any = _read_by(_read_objective, {"type": "string"})
_Baseline: Any = _read_by(_read_baseline, {"anyOf": [{"enum": ["defaults"]}, {"type": "object"}]})
_Value: Any = _read_by(_read_value, {"anyOf": [{"enum": ["best", "last"]}, _LAST_EPOCHS_SCHEMA]})
_Budget: Any = _read_by(read_budget, {"type": "string"})
_Bounds: Any = _read_by(_read_bounds, _BOUNDS_SCHEMA)
_CommandLine: Any = _read_by(_read_command_line, {"type": ["string", "array"]})
_ValueWords: Any = _read_by(_read_words_by_value, {"type": "object"})
_Length: Any = _read_by(_read_length, {"type": ["integer", "string"], "minimum": 1})
_Sampler: Any = _component_type(*SAMPLERS)
_Pruner: Any = _component_type(*PRUNERS)
_Observer: Any = _component_type()
_Cluster: Any = _component_type(allow_any_text=True)


class Settings(BaseModel):
    """A trialwatch study file."""

    # The docstrings in this class are the help that editors show: see `json_schema`.
    model_config = ConfigDict(extra="forbid", strict=True, use_attribute_docstrings=True)

    objective: _Objective = None
    """The training function: file.py:function, or package.module:function."""
    command: _CommandLine = None
    """In place of objective: a program and its arguments. No shell runs it."""
    arguments: _ArgumentStyle | None = None
    """How the command gets parameters: --lr=0.1 (the default), --lr 0.1, lr=0.1, or literals."""
    switches: _Texts = []
    """Parameters that the command gets as a bare --name when they are true."""
    words: dict[Text, _ValueWords] = {}
    """Exact words for some values of a parameter: {augment: {false: --no-augment}}."""
    config: Text | None = None
    """A YAML or JSON file, of which {config} is a copy with the parameters set."""
    read: _ReadForms = []
    """A pattern, or regex, csv, jsonl or tensorboard. By default, the pairs that are printed."""
    length: _Length = None
    """The rows of the command's whole training: a number, or a parameter's name."""
    resume: _CommandLine = None
    """Words to add to the command when an interrupted trial goes on."""
    direction: _Directions
    """Whether lower or higher values are better; a list for several objectives."""
    metric: _Texts = []
    """The logged key to optimise, such as val/loss; a list for several objectives."""
    name: Text | None = None
    """The study's name. By default, the file's stem."""
    trials: Count | None = None
    """The total of complete and pruned trials, over all workers and launches."""
    budget: _Budget = None
    """The study's total of training, over all workers and launches: 600 epochs, or 8h."""
    space: dict[Any, _SpaceEntry] = {}
    """Each parameter's range, choices or constant; or a group of parameters."""
    baseline: _Baseline = None
    """The config that you have today, such as {lr: 3e-4}, or `defaults`. It is trained first."""
    confirm: Annotated[Natural, Field(le=MAX_SEEDS)] = 0
    """After the search, train the winner and the baseline under this many new seeds."""
    repeats: Annotated[Count, Field(le=MAX_REPEATS)] = 1
    """Train each point up to this many times, as seeds or folds. A trial's value is their mean."""
    value: _Value = "best"
    """Which epoch gives a trial its value: best, last, or {last: 5} for a mean."""
    sampler: _Sampler = Component("auto", {})
    """How parameters are drawn."""
    pruner: _Pruner = Component("auto", {})
    """How hopeless trials are stopped."""
    prune_after: Natural = 0
    """No pruner stops a trial before it has closed this many epochs."""
    report_every: Count | None = None
    """Report the metric every N train batches, and not each epoch."""
    patience: Count | None = None
    """End a trial after N reports without a better value."""
    best: dict[Text, Annotated[Direction, WithJsonSchema(_DIRECTION_SCHEMA)]] = {}
    """More keys to keep the best values of, each with its direction."""
    constraints: dict[Text, _Bounds] = {}
    """Bounds on logged keys, such as {params: {max: 1e6}}. A trial that breaks one cannot win."""
    nan: Annotated[Literal["prune", "skip"], BeforeValidator(_in_lower_case)] = "prune"
    """Whether a NaN metric prunes the trial, or is an epoch without the metric."""
    observers: Annotated[list[_Observer], BeforeValidator(_as_list)] = []
    """Observers for each trial: file.py:Class, or {name: file.py:Class, option: value}."""
    enqueue: list[dict[str, Any]] = []
    """Parameter sets to try first, each once."""
    warm_start: _Texts = []
    """Earlier studies to learn from: their folders or study files. They are only read."""
    changed: Annotated[Literal["ask", "fresh", "same"], BeforeValidator(_in_lower_case)] = "ask"
    """After a change of the code or a constant: stop, start a new study, or go on as before."""
    seed: Natural | None = None
    """The seed of the sampler and of each trial. By default it is drawn once, and stored."""
    workers: Processes = 1
    """Trials at a time."""
    gpus_per_trial: Annotated[float, Field(ge=0, le=MAX_PROCESSES)] | None = None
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
    """The JSON schema of a study file, for editors. `make schema` writes study.schema.json."""
    schema: dict[str, Any] = Settings.model_json_schema() | {"title": "trialwatch study"}
    for key, entry in schema["properties"].items():
        del entry["title"]
        default = Settings.model_fields[key].default
        if isinstance(default, Component):
            entry["default"] = default.name
        elif not default:
            entry.pop("default", None)
    schema["oneOf"] = [{"required": ["objective"]}, {"required": ["command"]}]
    draft = {"$schema": "http://json-schema.org/draft-07/schema#"}
    return json.dumps(draft | schema, indent=2) + "\n"
