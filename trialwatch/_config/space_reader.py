"""Reads what a study file has under `space` and `enqueue`, and refuses each mistake at its line.

What is written for one parameter is called its form:

    lr: {low: 1e-5, high: 0.1, log: true}           # a range
    optimizer: [adam, sgd]                          # choices, short for {choices: [adam, sgd]}
    epochs: 20                                      # a constant, short for {value: 20}
    momentum: {value: 0.9, when: {optimizer: sgd}}  # any long form may have a condition
    model: {depth: [2, 4], width: 64}               # a group, of model.depth and model.width

`read_space` flattens the groups, reads each form and each condition, and then puts the parameters
in an order in which they can be drawn.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence, Set, ValuesView
from dataclasses import replace
from decimal import Decimal
from difflib import get_close_matches
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from trialwatch._config.document import Document, Keys
from trialwatch._config.parameters import (
    Choices,
    Constant,
    Parameter,
    Range,
    is_equal,
    without_numpy_scalars,
)
from trialwatch._config.settings import MAX_MAGNITUDE
from trialwatch._config.space import MOST_GRID_POINTS, Condition, Space
from trialwatch._core.serialization import as_text
from trialwatch._core.text import closest_match, did_you_mean

FORM_KEYS = ("low", "high", "log", "step", "type", "choices", "value", "when")
MAX_INTEGER = 2**53  # Optuna stores a parameter as a double, which is exact up to here
MAX_NAME_LENGTH = 200  # characters of a flat name

# For a hint: our word for each that other tuning tools use.
_OUR_WORD_FOR = {"min": "low", "max": "high", "values": "choices", "q": "step", "if": "when"}


def read_space(written: Mapping[Any, Any], document: Document) -> Space:
    """Read the value of `space`. A mistake is refused at its place in the `document`."""
    entries = _flatten(without_numpy_scalars(dict(written)), document)
    parameters = {
        name: _read_parameter(entry.form, name, document) for name, entry in entries.items()
    }
    conditions = {
        name: _read_conditions(entry.whens, name, parameters, document)
        for name, entry in entries.items()
        if entry.whens
    }
    groups = {name: entry.path for name, entry in entries.items() if len(entry.path) > 1}
    return Space(_parents_first(parameters, conditions, document), conditions, groups)


# --- Groups --------------------------------------------------------------------------------------

_DEFINING_KEYS = ("low", "high", "choices", "value")  # a mapping with one of these is no group

# The words in which people and other tools write a parameter: a bound, all of its values, its type,
# and the options that stand beside those.
_BOUND_WORDS = (
    *("low", "high", "lo", "hi", "min", "max", "lower", "upper", "minimum", "maximum"),
    *("from", "to", "min_value", "max_value", "lower_bound", "upper_bound", "lb", "ub"),
    *("lowest", "highest", "start", "stop"),
)
_VALUES_WORDS = (
    *("choices", "value", "values", "options"),
    *("range", "bounds", "uniform", "loguniform"),
)
_TYPE_WORDS = (*_VALUES_WORDS, "int", "float", "choice", "categorical", "randint")
_OPTION_WORDS = ("log", "log_scale", "step", "q", "scale", "type", "_type", "distribution", "if")

# The similarity, from 0 to 1, at which a key counts as a typo of such a word. A lower one would
# refuse real groups, such as one with `height`, which is like `high`.
_TYPO_SIMILARITY = 0.85


class _Entry(NamedTuple):
    """A parameter as it is written."""

    path: tuple[str, ...]  # its groups, and then its own name
    form: Any
    whens: list[Any]  # the `when` of each of those groups that has one, and then its own


def _flatten(written: Mapping[Any, Any], document: Document) -> dict[str, _Entry]:
    """Every parameter by its flat name. The document learns that name too, for later errors."""
    entries: dict[str, _Entry] = {}
    for entry in _entries_in(written, (), [], document):
        name = ".".join(entry.path)
        keys = ("space", *entry.path)
        if name in entries:
            document.refuse(keys, "it is given in a group and with dots. Keep one.")
        entries[name] = entry
        if len(entry.path) > 1:
            document.add_alias(("space", name), keys)
    return entries


def _entries_in(
    group: Mapping[Any, Any], group_path: Keys, group_whens: list[Any], document: Document
) -> Iterator[_Entry]:
    """The parameters at any depth in a group."""
    for name, form in group.items():
        path = (*group_path, name)
        is_text = isinstance(name, str) and name.isprintable()
        if not is_text or not 0 < len(".".join(path)) <= MAX_NAME_LENGTH:
            message = f"a parameter's name must be text of 1 to {MAX_NAME_LENGTH} characters."
            document.refuse(("space", *path), message)
        whens = list(group_whens)
        if isinstance(form, Mapping) and "when" in form:
            whens.append(form["when"])
        if _is_group(form):
            members = {key: inner for key, inner in form.items() if key != "when"}
            yield from _entries_in(members, path, whens, document)
        else:
            yield _Entry(path, form, whens)


def _is_group(form: Any) -> bool:
    """Whether a form is a group of parameters, and not one parameter.

    `{min: 1, max: 9}` could be a group of two constants, but is far more likely a range in another
    tool's words. Taken as a group it would silently not be searched. So it counts as a parameter,
    which is then refused with a hint.
    """
    if not isinstance(form, Mapping) or any(key in form for key in _DEFINING_KEYS):
        return False
    members = {str(key).lower(): inner for key, inner in form.items() if key != "when"}
    if any(isinstance(inner, Mapping) for key, inner in members.items() if key != "if"):
        return True
    return not _looks_like_one_parameter(members)


def _looks_like_one_parameter(members: dict[str, Any]) -> bool:
    """Whether a mapping, with its keys in lower case, was probably meant as a range or choices."""
    for key, inner in members.items():
        if inner is None and any(character in key for character in ":= "):
            return True  # YAML reads {low:1, high:2} as two keys without values
    scalars = {key: inner for key, inner in members.items() if not isinstance(inner, (list, tuple))}
    bounds = {key for key in scalars if _resembles(key, _BOUND_WORDS)}
    if len(bounds) > 1 or "distribution" in scalars:
        return True
    if bounds and scalars.get("log") is True:
        return True
    if "type" in scalars and not _resembles(str(scalars["type"]).lower(), _TYPE_WORDS):
        return False  # such as `type: mlp`
    options = scalars.keys() & _OPTION_WORDS
    return all(_resembles(key, _VALUES_WORDS) for key in members.keys() - bounds - options)


def _resembles(key: str, words: Collection[str]) -> bool:
    """Whether a key is one of the words, perhaps with a typo or with two neighbours swapped."""
    swaps = {key[:i] + key[i + 1] + key[i] + key[i + 2 :] for i in range(len(key) - 1)}
    return not swaps.isdisjoint(words) or bool(
        get_close_matches(key, words, cutoff=_TYPO_SIMILARITY)
    )


# --- One parameter -------------------------------------------------------------------------------


def _read_parameter(form: Any, name: str, document: Document) -> Parameter:
    keys = ("space", name)
    if hasattr(form, "to_internal_repr"):
        form = _form_of_distribution(form)
    if isinstance(form, Iterator):
        document.refuse(keys, "an iterator can be read only once. Put list(…) around it.")
    if _is_collection(form):
        return _read_choices(form, name, keys, document)
    if not isinstance(form, Mapping):
        return Constant(form)
    _check_form_keys(form, keys, document)
    if "choices" in form:
        return _read_choices(form["choices"], name, (*keys, "choices"), document)
    if "value" in form:
        return Constant(form["value"])
    return _read_range(form, keys, document)


def _form_of_distribution(distribution: Any) -> Any:
    """The form that says the same as one of Optuna's distributions."""
    if hasattr(distribution, "choices"):
        return list(distribution.choices)
    return {
        "low": distribution.low,
        "high": distribution.high,
        "log": distribution.log,
        "step": distribution.step,
        "type": "int" if type(distribution).__name__.startswith("Int") else "float",
    }


def _is_collection(form: Any) -> bool:
    """Whether a form lists several values. A string, a tensor or a matrix is a single value."""
    if isinstance(form, (str, bytes, bytearray)):
        return False
    is_array = hasattr(form, "dtype") and not hasattr(form, "numel")  # NumPy's or pandas's
    if is_array and getattr(form, "ndim", 0) == 1:
        return True
    return isinstance(form, (Sequence, Set, ValuesView))


def _check_form_keys(form: Mapping[Any, Any], keys: Keys, document: Document) -> None:
    """Refuse a long form with an unknown key, or with keys that do not go together."""
    for key in form:
        if key not in FORM_KEYS:
            meant = _OUR_WORD_FOR.get(key, key)
            hint = did_you_mean(meant, FORM_KEYS)
            if closest_match(meant, FORM_KEYS) is None:
                hint += " Write a constant mapping as {value: …}."
            document.refuse((*keys, key), f"unknown key. {hint}")
    for alone in ("choices", "value"):
        others = [key for key in form if key not in (alone, "when")]
        if alone in form and others:
            document.refuse((*keys, others[0]), f"it does not go with '{alone}'. Keep one of them.")


def _read_choices(written: Any, name: str, keys: Keys, document: Document) -> Choices:
    is_collection = _is_collection(written) or isinstance(written, np.ndarray)
    if not is_collection or len(written) == 0:
        document.refuse(keys, "choices are a list of one value or more, such as [adam, sgd].")
    if len(written) > MOST_GRID_POINTS:
        document.refuse(keys, "these are too many choices. Write a range, or {value: …}.")
    values = without_numpy_scalars(list(written))
    if isinstance(written, (set, frozenset)):  # whose order differs between processes
        values.sort(key=_numbers_first)
    by_text: dict[str, Any] = {}
    for position, value in enumerate(values):
        text = as_text(value)
        if text in by_text:  # not yet a repeat: two lambdas, or two secrets, have the same text
            earlier = by_text[text]
            if earlier is value or is_equal(earlier, value) or text == "NaN":
                document.refuse((*keys, position), f"the choice {text} is given twice. Keep one.")
        by_text[text] = value
    return Choices(values, name)


def _numbers_first(value: Any) -> tuple[int, Any]:
    """A sort key for values of any types: numbers by size, and then the others by their text."""
    if type(value) in (int, float):
        return 0, value
    return 1, as_text(value)


def _read_range(form: Mapping[str, Any], keys: Keys, document: Document) -> Range:
    numbers = _read_numbers(form, keys, document)
    log = form.get("log", False)
    if not isinstance(log, bool):
        document.refuse((*keys, "log"), f"write true or false, not {as_text(log)}.")
    is_int = _is_int_range(form, numbers, keys, document)
    low = numbers["low"]
    high = numbers["high"]
    step = numbers.get("step")
    if low > high:
        document.refuse(keys, f"low ({low}) is above high ({high}). Swap them.")
    if step is not None and step <= 0:
        document.refuse((*keys, "step"), "it must be above 0.")
    if step is not None and (high - low) / step > MAX_INTEGER:
        document.refuse((*keys, "step"), "it is too small for this range.")
    if log and low <= 0:
        document.refuse((*keys, "low"), "on a log scale it must be above 0.")

    if is_int:
        is_inferred = "type" not in form and step is None
        parameter = Range(
            int(low), int(high), log, int(step or 1), is_int=True, is_whole_by_spelling=is_inferred
        )
    else:
        float_step = None if step is None else float(step)
        parameter = Range(float(low), float(high), log, float_step, is_int=False)
    if parameter.size is None:
        return parameter
    return replace(parameter, high=parameter.at(parameter.size - 1))  # `high` may be between steps


def _read_numbers(form: Mapping[str, Any], keys: Keys, document: Document) -> dict[str, float]:
    """A range's `low` and `high`, and its `step` if it has one, each as a finite int or float."""
    wanted = ["low", "high"]
    for key in wanted:
        if key not in form:
            document.refuse(keys, f"a range needs 'low' and 'high', and '{key}' is missing.")
    if form.get("step") is not None:
        wanted.append("step")
    numbers = {}
    for key in wanted:
        number = form[key]
        if isinstance(number, (Decimal, Fraction)):
            number = float(number)
        is_number = isinstance(number, (int, float)) and not isinstance(number, bool)
        is_finite = is_number and abs(number) < MAX_MAGNITUDE
        if not is_finite:
            document.refuse((*keys, key), f"{as_text(number)} is not a finite number.")
        numbers[key] = number
    return numbers


def _is_int_range(
    form: Mapping[str, Any], numbers: dict[str, float], keys: Keys, document: Document
) -> bool:
    """Whether a range is of integers: as its `type` says, or else if all its numbers are."""
    if "type" not in form:
        is_int = all(isinstance(number, int) for number in numbers.values())
        if is_int and numbers == {"low": 0, "high": 1}:
            document.refuse(
                keys,
                "{low: 0, high: 1} is ambiguous. Write 0.0 and 1.0 (or type: float) for any number "
                "between them, or type: int for just 0 and 1.",
            )
    else:
        type_name = str(form["type"]).lower()
        if type_name not in ("int", "float"):
            hint = did_you_mean(type_name, ["int", "float"])
            document.refuse((*keys, "type"), f"unknown type. {hint}")
        is_int = type_name == "int"
    if is_int:
        for key, number in numbers.items():
            if number != math.floor(number) or abs(number) > MAX_INTEGER:
                message = f"an int range needs whole numbers up to 2^53: {number}."
                document.refuse((*keys, key), message)
    return is_int


# --- Conditions ----------------------------------------------------------------------------------


def _read_conditions(
    whens: list[Any], name: str, parameters: dict[str, Parameter], document: Document
) -> Condition:
    """The one condition that holds where each `when` of a parameter and of its groups does."""
    keys = ("space", name, "when")
    others = [other for other in parameters if other != name]
    condition: Condition = {}
    for when in whens:
        if not isinstance(when, Mapping) or not when:
            document.refuse(keys, "write a parameter and its value, such as {optimizer: sgd}.")
        for parent, wanted in when.items():
            parent_keys = (*keys, parent)
            if parent not in others:
                document.refuse(parent_keys, f"not in the space. {did_you_mean(parent, others)}")
            allowed = _allowed_indexes(wanted, parameters[parent], parent_keys, document)
            if parent in condition:
                allowed &= condition[parent]
            condition[parent] = allowed
    return condition


def _allowed_indexes(wanted: Any, parent: Parameter, keys: Keys, document: Document) -> set[int]:
    """The indexes of the value, or of the list of values, that a condition asks of a parent."""
    if parent.size is None:
        document.refuse(keys, "a condition needs choices, or a range with steps.")
    is_list_of_values = _is_collection(wanted) and parent.index(wanted) is None  # not a choice
    values = without_numpy_scalars(list(wanted)) if is_list_of_values else [wanted]
    if not values:
        document.refuse(keys, "the list is empty, so this would never be drawn.")
    indexes = set()
    for value in values:
        index = parent.index(value)
        if index is not None:
            indexes.add(index)
        elif not isinstance(parent, Constant):  # an override may pin the parent to another value
            hint = did_you_mean(value, parent.values) if isinstance(parent, Choices) else ""
            document.refuse(keys, f"{keys[-1]} is never {as_text(value)}. {hint}")
    return indexes


def _parents_first(
    parameters: dict[str, Parameter], conditions: dict[str, Condition], document: Document
) -> dict[str, Parameter]:
    """The parameters in the file's order, except that each comes after its parents.

    What a seeded search draws depends on this order.
    """
    ordered: dict[str, Parameter] = {}
    waiting = list(parameters)
    while waiting:
        blocked = []
        for name in waiting:
            if all(parent in ordered for parent in conditions.get(name, ())):
                ordered[name] = parameters[name]
            else:
                blocked.append(name)
        if blocked == waiting:
            message = f"the conditions of {', '.join(blocked)} go round in a circle."
            document.refuse(("space", blocked[0], "when"), message)
        waiting = blocked
    return ordered


# --- Enqueued points -----------------------------------------------------------------------------


def read_enqueued(
    entries: list[dict[str, Any]], space: Space, document: Document
) -> list[dict[str, Any]]:
    """Check each entry of `enqueue` against the space, and return it as Optuna stores it.

    Optuna itself would take a wrong name or value silently.
    """
    return [
        _read_point(with_flat_names(entry, space.parameters), space, ("enqueue", index), document)
        for index, entry in enumerate(entries)
    ]


def with_flat_names(entry: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Turn `{optim: {lr: 0.1}}` into `{optim.lr: 0.1}`, where the space has such a group."""
    flat: dict[str, Any] = {}
    for name, value in entry.items():
        is_group = name not in names and any(other.startswith(f"{name}.") for other in names)
        if is_group and isinstance(value, Mapping):
            members = {f"{name}.{key}": inner for key, inner in value.items()}
            flat |= with_flat_names(members, names)
        else:
            flat[name] = value
    return flat


def _read_point(
    point: dict[str, Any], space: Space, point_keys: Keys, document: Document
) -> dict[str, Any]:
    stored = {}
    for name, value in point.items():
        keys = (*point_keys, name)
        parameter = space.parameters.get(name)
        if parameter is None:  # allowed only where the function draws with its own suggest_*
            if space.searched:
                document.refuse(keys, f"not in the space. {did_you_mean(name, space.searched)}")
            if not isinstance(value, (str, int, float, type(None))):
                document.refuse(keys, "suggest_* takes a number, text, true, false or null.")
            stored[name] = value
            continue
        if not _can_take(parameter, value):
            document.refuse(keys, f"{as_text(value)} is not in {as_text(parameter.written())}.")
        _check_is_active(name, point, space, keys, document)
        if not isinstance(parameter, Constant):
            stored[name] = parameter.stored(value)
    return stored


def _can_take(parameter: Parameter, value: Any) -> bool:
    if isinstance(parameter, Range) and parameter.size is None:
        return parameter.spans(value)
    return parameter.index(value) is not None


def _check_is_active(
    name: str, point: dict[str, Any], space: Space, keys: Keys, document: Document
) -> None:
    """Refuse an enqueued value that the trial might not use, because of its parents' values."""
    for parent, allowed in space.conditions.get(name, {}).items():
        parameter = space.parameters[parent]
        if parent not in point:
            if parameter.size != 1:
                document.refuse(keys, f"it depends on {parent}, so give {parent} here too.")
        elif parameter.index(point[parent]) not in allowed:
            document.refuse(keys, f"it is not used when {parent} is {point[parent]}.")
