"""Flattens the groups of a space, and tells a group from a misspelt range."""

from collections.abc import Collection, Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from trialwatch._config.document import Document, Keys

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
