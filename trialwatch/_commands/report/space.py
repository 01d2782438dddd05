"""The report's table of the search space, beside the baseline's and the winner's values."""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any

from trialwatch._commands.formatting import value_text
from trialwatch._commands.report.blocks import Section, Table
from trialwatch._commands.report.launches import Launches
from trialwatch._commands.report.source import Source
from trialwatch._core.masking import masked
from trialwatch._storage.records import LaunchRecord, StoredTrial, parse_distribution
from trialwatch._study.results import Results

# A function that calls `suggest_*` may give each trial a range of its own.
MAX_RANGES_OF_A_PARAMETER = 3


def space_section(source: Source) -> Section:
    results = source.results
    standing = source.standing
    compared: dict[str, StoredTrial] = {}
    if standing.baseline is not None:
        compared["baseline"] = standing.baseline
    if standing.winner is not None and not results.is_multi_objective:
        compared["winner"] = standing.winner
    points = [trial.params for trial in compared.values()]

    rows = []
    for name, text in _texts_by_parameter(results, source.launches).items():
        values = [value_text(point[name]) if name in point else "" for point in points]
        rows.append([name, text, *values])
    table = Table(["parameter", "values", *compared], rows)
    return Section("space", "The search space", [table] if rows else [])


def _texts_by_parameter(results: Results, launches: Launches) -> dict[str, str]:
    """What each parameter could be: first those of the study file, then those of `suggest_*`."""
    texts = {}
    for launch in launches.that_trained:
        for name in launch.get("space", {}):
            if name not in texts:
                text = launches.describe(partial(_text_at_launch, name), "not in the space")
                texts[name] = str(text)

    distributions: dict[str, dict[str, None]] = {}  # the inner ones are sets that keep their order
    for trial in results.trials:
        for name, (_, distribution) in trial.drawn.items():
            if name not in texts:
                distributions.setdefault(name, {})[distribution] = None
    for name, of_one in distributions.items():
        texts[name] = _distributions_text(name, list(of_one))
    return texts


def _text_at_launch(name: str, launch: LaunchRecord) -> str | None:
    form = launch.get("space", {}).get(name)
    return None if form is None else _form_text(masked(form, name))


def _distributions_text(name: str, distributions: list[str]) -> str:
    """Optuna's distributions of one parameter, in the words of `_form_text`."""
    texts = []
    for distribution in distributions[:MAX_RANGES_OF_A_PARAMETER]:
        class_name, attributes = parse_distribution(distribution)
        number_type = "int" if class_name.startswith("Int") else "float"
        texts.append(_form_text(masked(attributes, name) | {"type": number_type}))
    if len(distributions) > len(texts):
        texts.append(f"and {len(distributions) - len(texts):,} more, by trial")
    return "; ".join(texts)


def _form_text(form: Mapping[str, Any]) -> str:
    """A parameter's long form in words, such as `0.0001 to 0.1, on a log scale`."""
    if "value" in form:
        parts = [f"fixed at {_exact_text(form['value'])}"]
    elif "choices" in form:
        parts = ["one of " + ", ".join(map(_exact_text, form["choices"]))]
    else:
        parts = _range_phrases(form)
    conditions = [
        f"{parent} is {' or '.join(map(_exact_text, values))}"
        for parent, values in form.get("when", {}).items()
    ]
    if conditions:
        parts.append("only when " + " and ".join(conditions))
    return ", ".join(parts)


def _range_phrases(form: Mapping[str, Any]) -> list[str]:
    is_int = form.get("type") == "int"
    bounds = f"{form['low']} to {form['high']}"
    phrases = [f"whole numbers from {bounds}" if is_int else bounds]
    step = form.get("step")
    if step and not (is_int and step == 1):
        phrases.append(f"in steps of {step}")
    if form.get("log"):
        phrases.append("on a log scale")
    return phrases


def _exact_text(value: Any) -> str:
    """A value that the user wrote. Unlike `value_text`, this rounds nothing."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
