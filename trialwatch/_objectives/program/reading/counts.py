"""The program's own counters: where in its training a line or a record stands."""

import re
from dataclasses import dataclass, replace

from trialwatch._objectives.program.reading.numbers import Values

LOOKED_AT = 400  # characters at the start of a line

_NAMES = {
    "epoch": "epoch",
    "episode": "epoch",
    "step": "step",
    "global_step": "step",
    "iter": "step",
    "iteration": "step",
    "num_updates": "step",
    "batch": "batch",
    "batch_idx": "batch",
    "fold": "fold",
}
_NAMED = re.compile(
    rf"(?=[{''.join({name[0] for name in _NAMES})}])"  # quick, where the rest is slow
    rf"(?<![\w/.-])({'|'.join(_NAMES)})['\"]?[ :=#\['\"]{{0,8}}"
    r"(\d{1,12}(?:\.\d{1,20})?)(?![\w%])"
    r"(?: ?/ *(\d{1,12}))?",
    re.IGNORECASE,
)
_FRACTION = r" *(\d{1,12})/ *(\d{1,12})"
_UNNAMED = re.compile(
    rf"[\[(]{_FRACTION} ?[\])(]"  # [3/10]
    rf"|(?:^|[|━╸╺]){_FRACTION} (?!\d\d:\d\d:\d\d )"  # beside a gauge; and no date
    r"|^\[(\d{1,12})\]\s"  # [3], as LightGBM and XGBoost count
    r"|(?:^| )(\d{1,12})it \["  # a tqdm bar with no total
)


@dataclass(frozen=True)
class Count:
    """Each counter is None where it is not given."""

    epoch: float | None = None
    step: float | None = None
    batch: float | None = None  # also a counter with no name, such as the 3 of [3/10]
    total: float | None = None  # of the batches, or else of the steps
    fold: float | None = None
    inner_starts_at: int | None = None  # where the line gives its batch, or else its step

    def __bool__(self) -> bool:
        return (self.epoch, self.step, self.batch, self.fold) != (None, None, None, None)

    def __str__(self) -> str:
        """As a message names it."""
        parts = [f"{name} {value:.10g}" for name, value in self.place().items()]
        return ", ".join(parts)

    @property
    def inner(self) -> float | None:
        """The finest counter below the epoch."""
        return self.step if self.batch is None else self.batch

    def place(self) -> Values:
        """The counters that tell a resumed program's rows from its earlier ones."""
        named = {"epoch": self.epoch, "step": self.step}
        return {name: value for name, value in named.items() if value is not None}

    def with_keys(self, values: Values) -> "Count":
        """With the counters that a form has read by name, which count for more than the text."""
        found = {_NAMES[key.lower()]: value for key, value in values.items() if is_counter(key)}
        if all(getattr(self, name) == value for name, value in found.items()):
            return self
        return replace(self, **found | places_in(values))  # type: ignore[arg-type]


def is_counter(key: str) -> bool:
    return key.lower() in _NAMES


def places_in(values: Values) -> Values:
    """The values that are named `epoch` or `step`, in any case."""
    return {key.lower(): value for key, value in values.items() if key.lower() in ("epoch", "step")}


def count_in(text: str, metric_at: int | None = None) -> Count:
    """The counters that a line gives in words, such as `Epoch 3/10`, `iter 200` or `[3/10]`.

    A counter with no name must stand before the metric: behind it, 98/100 is more often a result.
    """
    found: dict[str, float] = {}
    total = starts_at = None
    taken = 0
    for match in _NAMED.finditer(text, 0, LOOKED_AT):
        name = _NAMES[match[1].lower()]
        if name in found:
            continue
        found[name] = float(match[2])
        if name == "batch" or (name == "step" and "batch" not in found):
            total, starts_at = match[3], match.start()
        if match[3]:
            taken = match.end()
    end = LOOKED_AT if metric_at is None else min(metric_at, LOOKED_AT)
    may_have_one = "/" in text or "[" in text
    for match in _UNNAMED.finditer(text, 0, end) if may_have_one else ():
        if match.end() > taken + 1:
            position, *of = filter(None, match.groups())
            found["batch"] = float(position)
            total, starts_at = next(iter(of), None), match.start()
    if not found:
        return NO_COUNT
    return Count(**found, total=float(total) if total else None, inner_starts_at=starts_at)


NO_COUNT = Count()
