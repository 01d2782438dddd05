"""Turns what is written under `space` and `enqueue` into a Space and its points."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence, Set, ValuesView
from dataclasses import replace
from decimal import Decimal
from difflib import get_close_matches
from fractions import Fraction
from typing import Any

import numpy as np

from trialwatch._config.document import Document, Keys
from trialwatch._config.parameters import Choices, Constant, Parameter, Range, is_equal, ordinary
from trialwatch._config.space import MOST_GRID_POINTS, Space
from trialwatch._core.serialization import as_text
from trialwatch._core.text import did_you_mean

# Flattens the groups of a space, and tells a group from a misspelt range.

_OWN = ("low", "high", "choices", "value")
_BOUNDS = (
    *(
        "low",
        "high",
        "lo",
        "hi",
        "min",
        "max",
        "lower",
        "upper",
        "minimum",
        "maximum",
        "from",
        "to",
    ),
    *("min_value", "max_value", "lower_bound", "upper_bound", "lb", "ub", "lowest", "highest"),
    *("start", "stop"),
)
_FORMS = ("choices", "value", "values", "options", "range", "bounds", "uniform", "loguniform")
_KINDS = (*_FORMS, "int", "float", "choice", "categorical", "randint")
_BESIDE = ("log", "log_scale", "step", "q", "scale", "type", "_type", "distribution", "if")


def flattened(
    written: Mapping[Any, Any], document: Document
) -> tuple[dict[str, Any], dict[str, tuple[str, ...]], dict[str, list[Any]]]:
    """By flat name: each form, its path if it is in a group, and the conditions of its groups."""
    forms, paths, inherited = dict[str, Any](), {}, {}
    for path, form, conditions in _members(written, (), [], document):
        if (name := ".".join(path)) in forms:
            document.refuse(("space", *path), "it is given in a group and with dots. Keep one.")
        forms[name], inherited[name] = form, conditions
        if len(path) > 1:
            paths[name], keys = path, ("space", *path)
            document.places |= {
                ("space", name, *at[len(keys) :]): place
                for at, place in document.places.items()
                if at[: len(keys)] == keys
            }
    return forms, paths, inherited


def flat_point(entry: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """An enqueued point may write a group either way."""
    flat: dict[str, Any] = {}
    for name, value in entry.items():
        in_group = name not in names and any(other.startswith(f"{name}.") for other in names)
        if in_group and isinstance(value, Mapping):
            flat |= flat_point({f"{name}.{key}": inner for key, inner in value.items()}, names)
        else:
            flat[name] = value
    return flat


def _members(
    group: Mapping[Any, Any], above: Keys, conditions: list[Any], document: Document
) -> Iterator[tuple[Keys, Any, list[Any]]]:
    for name, form in group.items():
        path = (*above, name)
        if (
            not isinstance(name, str)
            or not 0 < len(".".join(path)) <= 200
            or not name.isprintable()
        ):
            document.refuse(("space", *path), "a parameter's name must be text, such as lr.")
        if _is_group(form):
            members = {key: inner for key, inner in form.items() if key != "when"}
            own = [form["when"]] if "when" in form else []
            yield from _members(members, path, conditions + own, document)
        else:
            yield path, form, conditions


def _is_group(form: Any) -> bool:
    if not isinstance(form, Mapping) or any(key in form for key in _OWN):
        return False
    members = {str(key).lower(): inner for key, inner in form.items() if key != "when"}
    if any(isinstance(inner, Mapping) for key, inner in members.items() if key != "if"):
        return True
    if any(inner is None and set(key) & set(":= ") for key, inner in members.items()):
        return False  # such as {low:1, high:2}
    single = {key: inner for key, inner in members.items() if not isinstance(inner, (list, tuple))}
    bounds = {key for key in single if _is_like(key, _BOUNDS)}
    others = [
        key for key in members if key not in bounds and not (key in single and key in _BESIDE)
    ]
    kind = str(single.get("type", "int")).lower()
    if len(bounds) > 1 or "distribution" in single or (bounds and single.get("log") is True):
        return False
    return not (_is_like(kind, _KINDS) and all(_is_like(key, _FORMS) for key in others))


def _is_like(key: str, words: Collection[str]) -> bool:
    swapped = any(sorted(key) == sorted(word) for word in words)
    return swapped or bool(get_close_matches(key, words, cutoff=0.85))


RANGE_KEYS = ("low", "high", "log", "step", "type")
KEYS = (*RANGE_KEYS, "choices", "value", "when")
LARGEST_WHOLE = 2**53  # Optuna stores a parameter as a double
_OTHER_TOOLS = {"min": "low", "max": "high", "values": "choices", "q": "step", "if": "when"}


def read_space(written: Mapping[Any, Any], document: Document) -> Space:
    parameters: dict[str, Parameter] = {}
    written, groups, inherited = flattened(ordinary(dict(written)), document)
    for name, form in written.items():
        parameters[name] = _parameter(_from_optuna(form), ("space", name), document)
    conditions: dict[str, dict[str, set[int]]] = {}
    for name, form in written.items():
        own = [form["when"]] if isinstance(form, Mapping) and "when" in form else []
        for when in inherited[name] + own:
            for parent, allowed in _condition(when, name, parameters, document).items():
                known = conditions.setdefault(name, {})
                known[parent] = known.get(parent, allowed) & allowed
    ordered: dict[str, Parameter] = {}
    while waiting := [name for name in parameters if name not in ordered]:
        for name in waiting:
            if conditions.get(name, {}).keys() <= ordered.keys():
                ordered[name] = parameters[name]
        if not any(name in ordered for name in waiting):
            circle = f"the conditions of {', '.join(waiting)} go round in a circle."
            document.refuse(("space", waiting[0], "when"), circle)
    return Space(ordered, conditions, groups)


def read_enqueued(
    entries: list[dict[str, Any]], space: Space, document: Document
) -> list[dict[str, Any]]:
    """Each entry as Optuna stores it. Optuna itself would take wrong names and values silently."""
    queue = []
    for position, entry in enumerate(entries):
        stored, entry = {}, flat_point(entry, space.parameters)
        for name, value in entry.items():
            keys = ("enqueue", position, name)
            if (parameter := space.parameters.get(name)) is None:
                if space.searched:
                    document.refuse(keys, f"not in the space. {did_you_mean(name, space.searched)}")
                if not isinstance(value, (str, int, float, type(None))):
                    document.refuse(keys, "suggest_* takes a number, text, true, false or null.")
                stored[name] = value  # for the function's own suggest_*
                continue
            if not _admits(parameter, value):
                document.refuse(keys, f"{as_text(value)} is not in {as_text(parameter.written())}.")
            for parent, allowed in space.conditions.get(name, {}).items():
                if parent not in entry and space.parameters[parent].size != 1:
                    document.refuse(keys, f"it depends on {parent}, so give {parent} here too.")
                if parent in entry and space.parameters[parent].index(entry[parent]) not in allowed:
                    document.refuse(keys, f"it is not used when {parent} is {entry[parent]}.")
            if not isinstance(parameter, Constant):
                stored[name] = parameter.stored(value)
        queue.append(stored)
    return queue


def _admits(parameter: Parameter, value: Any) -> bool:
    if isinstance(parameter, Range) and parameter.size is None:
        return parameter.spans(value)
    return parameter.index(value) is not None


def _from_optuna(form: Any) -> Any:
    if not hasattr(form, "to_internal_repr"):
        return form
    if hasattr(form, "choices"):
        return list(form.choices)
    kind = "int" if type(form).__name__.startswith("Int") else "float"
    return {"low": form.low, "high": form.high, "log": form.log, "step": form.step, "type": kind}


def _parameter(form: Any, keys: Keys, document: Document) -> Parameter:
    if isinstance(form, Iterator):
        document.refuse(keys, "an iterator can be read only once. Put list(…) around it.")
    if _is_several(form):
        return _choices(form, keys, document)
    if not isinstance(form, Mapping):
        return Constant(form)
    for key in form:
        if key not in KEYS:
            hint = did_you_mean(_OTHER_TOOLS.get(key, key), KEYS)
            constant = "" if hint.startswith("Did") else " Write a constant mapping as {value: …}."
            document.refuse((*keys, key), f"unknown key. {hint}{constant}")
    given = [key for key in form if key != "when"]
    for alone in ("choices", "value"):
        if alone in form and len(given) > 1:
            other = next(key for key in given if key != alone)
            document.refuse((*keys, other), f"it does not go with '{alone}'. Keep one of them.")
    if "choices" in form:
        return _choices(form["choices"], (*keys, "choices"), document)
    return Constant(form["value"]) if "value" in form else _range(form, keys, document)


def _is_several(form: Any) -> bool:
    if isinstance(form, (str, bytes, bytearray)):
        return False
    is_row = hasattr(form, "dtype") and not hasattr(form, "numel") and getattr(form, "ndim", 0) == 1
    return is_row or isinstance(form, (Sequence, Set, ValuesView))


def _choices(written: Any, keys: Keys, document: Document) -> Choices:
    if not (_is_several(written) or isinstance(written, np.ndarray)) or not len(written):
        document.refuse(keys, "choices are a list of one value or more, such as [adam, sgd].")
    if len(written) > MOST_GRID_POINTS:
        document.refuse(keys, "these are too many choices. Write a range, or {value: …}.")
    values = ordinary(list(written))
    if isinstance(written, (set, frozenset)):  # whose order differs between processes
        values.sort(key=lambda v: (0, v) if type(v) in (int, float) else (1, as_text(v)))
    seen: dict[str, Any] = {}
    for position, (text, value) in enumerate(zip(map(as_text, values), values, strict=True)):
        if text in seen and (seen[text] is value or is_equal(seen[text], value) or text == "NaN"):
            document.refuse((*keys, position), f"the choice {text} is given twice. Keep one.")
        seen[text] = value
    return Choices(values, name=keys[1])


def _range(form: Mapping[str, Any], keys: Keys, document: Document) -> Range:
    for key in ("low", "high"):
        if key not in form:
            document.refuse(keys, f"a range needs 'low' and 'high', and '{key}' is missing.")
    numbers = {key: form[key] for key in ("low", "high")}
    numbers |= {"step": form["step"]} if form.get("step") is not None else {}
    numbers = {k: float(v) if isinstance(v, (Decimal, Fraction)) else v for k, v in numbers.items()}
    for key, number in numbers.items():
        is_number = isinstance(number, (int, float)) and not isinstance(number, bool)
        if not is_number or not abs(number) < 1e300:
            document.refuse((*keys, key), f"{as_text(number)} is not a finite number.")
    low, high, step = numbers["low"], numbers["high"], numbers.get("step")
    log = form.get("log", False)
    if not isinstance(log, bool):
        document.refuse((*keys, "log"), f"write true or false, not {as_text(log)}.")
    all_whole = all(isinstance(number, int) for number in numbers.values())
    kind = str(form.get("type", "int" if all_whole else "float")).lower()
    if kind not in ("int", "float"):
        document.refuse((*keys, "type"), f"unknown type. {did_you_mean(kind, ['int', 'float'])}")
    whole = kind == "int"
    if all_whole and (low, high, step) == (0, 1, None) and "type" not in form:
        document.refuse(
            keys,
            "{low: 0, high: 1} is ambiguous. Write 0.0 and 1.0 (or type: float) for any number "
            "between them, or type: int for just 0 and 1.",
        )
    for key, number in numbers.items() if whole else ():
        if number != math.floor(number) or abs(number) > LARGEST_WHOLE:
            document.refuse((*keys, key), f"an int range needs whole numbers up to 2^53: {number}.")
    if low > high:
        document.refuse(keys, f"low ({low}) is above high ({high}). Swap them.")
    if step is not None and step <= 0:
        document.refuse((*keys, "step"), "it must be above 0.")
    if step is not None and (high - low) / step > LARGEST_WHOLE:
        document.refuse((*keys, "step"), "it is too small for this range.")
    if log and low <= 0:
        document.refuse((*keys, "low"), "on a log scale it must be above 0.")
    if whole:
        found = Range(int(low), int(high), log, int(step or 1), True, "type" in form or bool(step))
    else:
        found = Range(float(low), float(high), log, step and float(step), False)
    return replace(found, high=found.at(found.size - 1)) if found.size else found


def _condition(
    when: Any, name: str, parameters: dict[str, Parameter], document: Document
) -> dict[str, set[int]]:
    keys = ("space", name, "when")
    if not isinstance(when, Mapping) or not when:
        document.refuse(keys, "write a parameter and its value, such as {optimizer: sgd}.")
    condition: dict[str, set[int]] = {}
    for parent, wanted in when.items():
        others = [other for other in parameters if other != name]
        if parent not in others:
            document.refuse((*keys, parent), f"not in the space. {did_you_mean(parent, others)}")
        parameter = parameters[parent]
        if parameter.size is None:
            document.refuse((*keys, parent), "a condition needs choices, or a range with steps.")
        several = _is_several(wanted) and parameter.index(wanted) is None
        wanted = ordinary(list(wanted)) if several else wanted
        if several and not wanted:
            document.refuse((*keys, parent), "the list is empty, so this would never be drawn.")
        condition[parent] = set()
        for value in wanted if several else [wanted]:
            if (index := parameter.index(value)) is not None:
                condition[parent].add(index)
            elif not isinstance(parameter, Constant):  # an override may pin the parent
                hint = did_you_mean(value, getattr(parameter, "values", ()))
                document.refuse((*keys, parent), f"{parent} is never {as_text(value)}. {hint}")
    return condition
