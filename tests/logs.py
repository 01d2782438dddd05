"""Reads a log that is given as text, as a search would read it from a program."""

import re
from dataclasses import dataclass
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from trialwatch._core.errors import SearchError
from trialwatch._objectives.program.reading.forms import Forms
from trialwatch._objectives.program.reading.parsing import LineSplitter
from trialwatch._objectives.program.reading.reader import OutputReader
from trialwatch._objectives.program.reading.readings import WantedKeys


@dataclass
class Result:
    curve: list  # the metric in each row
    rows: list  # all the numbers of each, its epoch and step too
    final: dict


def reader_for(metric, read=None, folder=Path(), constraints=()):
    written = [] if read is None else read if isinstance(read, list) else [read]
    metrics = (metric,) if isinstance(metric, str) else tuple(metric)
    forms = Forms(WantedKeys(metrics, tuple(constraints)), written)
    for form in written:
        forms.add(form)
    return OutputReader(forms, folder), forms.wanted.metric


def read_log(log, metric, read=None, folder=Path(), cuts=(), constraints=()):
    """`log` is a text or its lines. `cuts` are the offsets at which it comes in pieces."""
    raw = (log if isinstance(log, str) else "".join(f"{line}\n" for line in log)).encode()
    reader, key = reader_for(metric, read, folder, constraints)
    splitter, rows, edges = LineSplitter(is_error=False), [], [0, *sorted(cuts), len(raw)]
    for start, end in zip(edges, edges[1:], strict=False):  # noqa: RUF007
        if lines := splitter.feed(raw[start:end]):
            rows += reader.read(lines)
    rows += reader.read(splitter.rest()) + reader.finish()
    if not rows:
        raise SearchError("\n".join(reader.why_no_metric() + reader.suggestions()))
    reader.check_order()
    means = [
        row.position | {name: meter.mean for name, meter in row.meters.items()} for row in rows
    ]
    final = {name: meter.mean for name, meter in reader.final.items()}
    return Result([row[key] for row in means], means, final)


def refusal(log, metric, read=None, **options):
    with pytest.raises(SearchError) as caught:
        read_log(log, metric, read, **options)
    return str(caught.value)


def suggested_curves(log, metric, read=None, **options):
    """The curve under each `read` that the refusal suggests, in its order."""
    suggested = re.findall(r"(?:  |write )read: (.*)", refusal(log, metric, read, **options))
    return [read_log(log, metric, YAML(typ="safe").load(s), **options).curve for s in suggested]
