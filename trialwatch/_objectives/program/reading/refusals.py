"""Explains why a program's output gives no certain curve, and what to write."""

from dataclasses import replace

from trialwatch._core.errors import SearchError
from trialwatch._core.text import printable
from trialwatch._objectives.program.reading.explanations import (
    Form,
    Samples,
    as_yaml,
    counts_batches,
    for_the_last_batch,
    form_for,
    with_its_step,
)
from trialwatch._objectives.program.reading.forms import Forms
from trialwatch._objectives.program.reading.inner_loops import told_apart
from trialwatch._objectives.program.reading.readings import Conflict, Problem, Reading
from trialwatch._objectives.program.reading.sources import Source

LONGEST_QUOTE = 200


def refusal_of(conflict: Conflict, samples: Samples, forms: Forms) -> SearchError:
    """Quote one line of each kind, each with the `read` that picks it."""
    key = conflict.key or forms.wanted.metric
    first, second = conflict.first, conflict.second
    if conflict.problem in (Problem.RESTART, Problem.FOLDS):
        lines = [
            f"The program starts its count again, as for folds or seeds, and the luckiest "
            f"'{key}' would win:",
            *map(quote, (first, second)),
            "Each fold is one of a trial's `repeats`: have the program print their mean under a "
            "name of its own, and make that the metric.",
        ]
        if conflict.problem is Problem.RESTART:
            lines += _without_the_count("If these are stages of one training", second, forms)
    elif conflict.problem is Problem.OUT_OF_ORDER:
        lines = [
            f"The program gives '{key}' in a summary whose epochs are out of order:",
            *map(quote, (first, second)),
            "Make the metric what it gives after each epoch. `trialwatch try` shows what is read.",
        ]
    elif conflict.problem is Problem.TWO_VALUES:
        at = f" for {first.count}" if first.count.place() else " in one epoch"
        lines = [f"The program gives '{key}' twice{at}, and one count is one row:"]
        picks = _each_with_its_read(key, told_apart(first, second), samples, forms)
        lines += picks
        if len(picks) <= 2:  # nothing but their values tells them apart
            lines += _without_the_count("If both are evaluations of the same data", second, forms)
        lines.append("If they are of different data, have the program name them apart.")
    elif conflict.problem is Problem.BATCHES and second.is_draw:
        lines = _of_a_bar(key, second, forms)
    elif conflict.key:
        lines = [f"The program gives two things as '{key}'. Give it a pattern that picks one:"]
        lines += map(quote, (first, second))
    else:
        samples.keep_both(first, second)
        if conflict.problem is Problem.BATCHES:
            opening = f"The program gives '{key}' for each batch, and the luckiest would win."
        else:
            opening = f"The program gives two things as '{key}'."
        lines = [f"{opening} Put the `read` of the right line in the study file:"]
        batches = second.source if conflict.problem is Problem.BATCHES else None
        lines += _each_with_its_read(key, samples.worth_showing, samples, forms, batches)
        lines += _if_none_fits(conflict, lines, forms)
    return SearchError("\n".join(lines))


def suggestions(samples: Samples, forms: Forms) -> list[str]:
    """The lines that name the metric, each with its `read`."""
    return _each_with_its_read(forms.wanted.metric, samples.worth_showing, samples, forms)


def quote(reading: Reading) -> str:
    if reading.form is None:
        end = reading.span[1] if reading.span else 0
        shown = (
            reading.text if end < LONGEST_QUOTE else f"…{reading.text[end - LONGEST_QUOTE + 1 :]}"
        )
    else:
        pairs = [f"{name}={value}" for name, value in reading.fields.items()]
        shown = f"{reading.origin}: {', '.join(pairs)}"
    return f"  {printable(shown)[:LONGEST_QUOTE]}"


def _each_with_its_read(
    key: str, kinds: list[Reading], samples: Samples, forms: Forms, batches: Source | None = None
) -> list[str]:
    lines: list[str] = []
    everything = kinds + [sample for sample in samples.all if sample.is_a_mention]
    for sample in kinds:
        others = [other for other in everything if other is not sample]
        is_a_batch = counts_batches(sample) or (
            batches is not None and sample.source.is_like(batches)
        )
        usable = for_the_last_batch(sample) if is_a_batch else sample
        form = usable and form_for(key, usable, others, forms.wanted)
        if [line for line in lines if not line.startswith("    ")][-1:] != [quote(sample)]:
            lines.append(quote(sample))
        if form:
            lines.append(f"    read: {printable(_whole_read(form, samples, forms))}")
        elif is_a_batch:
            lines.append("    (a batch, and not an epoch)")
    return lines


def _whole_read(form: Form, samples: Samples, forms: Forms) -> str:
    """With a pattern for each other key that the study needs."""
    every = [form]
    for key in forms.wanted.needed[1:] if not _is_of_a_file(form) else ():
        sample = samples.of_other_keys.get(key)
        other = sample and form_for(key, replace(sample, span=None), [], forms.wanted)
        every.append(other or f"{key}: {{{key}}}")
    return as_yaml(every if len(every) > 1 else form)


def _of_a_bar(key: str, last_draw: Reading, forms: Forms) -> list[str]:
    lines = [f"A bar gives '{key}' for each batch, and the luckiest would win:", quote(last_draw)]
    form = form_for(key, last_draw, [], forms.wanted)
    if isinstance(form, str) and "100%" in last_draw.text:
        return [*lines, f"For its last state, write read: {printable(as_yaml('100%{}' + form))}"]
    return [*lines, "Have the program print the epoch before the bar, or the value after it."]


def _is_of_a_file(form: Form) -> bool:
    return isinstance(form, dict) and "regex" not in form


def _without_the_count(condition: str, sample: Reading, forms: Forms) -> list[str]:
    """Offer a pattern with no `{epoch}`, under which each such line is a row."""
    if sample.form is not None:
        return []
    form = form_for(forms.wanted.metric, sample, [], forms.wanted)
    return [f"{condition}, write read: {printable(as_yaml(form))}"] if form else []


def _if_none_fits(conflict: Conflict, lines: list[str], forms: Forms) -> list[str]:
    if any(line.startswith("    read: ") for line in lines):
        return []
    said = ["No `read` picks one value an epoch. Have the program print one."]
    form = with_its_step(forms.wanted.metric, conflict.second)
    if conflict.problem is Problem.BATCHES and form and conflict.second.source.phase != "train":
        read = printable(as_yaml(form))
        said.append(f"If each such line is a whole evaluation, write read: {read}")
    return said
