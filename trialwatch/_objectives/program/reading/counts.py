"""The program's own counters: where in its training a line or a record stands."""

import enum
import re
from dataclasses import dataclass, replace

from trialwatch._objectives.program.reading.parsing import Values

LINE_START = 400  # characters, in which a line's count and wording are looked for

_NAMES = {
    **dict.fromkeys(["epoch", "ep", "episode", "i_episode", "game", "round"], "epoch"),
    **dict.fromkeys(["step", "global_step", "iter", "iteration", "update", "num_updates"], "step"),
    **dict.fromkeys(["batch", "batch_idx"], "batch"),
    **dict.fromkeys(["fold", "cv", "seed", "run"], "fold"),
}
_WHOLE = r"\d{1,3}(?:,\d{3}){1,4}|\d{1,12}"
_NAMED = re.compile(
    rf"(?=[{''.join(sorted({name[0] for name in _NAMES}))}])"  # quick, where the rest is slow
    rf"(?<![\w/.-])({'|'.join(_NAMES)})['\"]?(?:[ :=#\['\"]{{0,8}}|(?<=fold)[_-])"
    rf"((?>(?:{_WHOLE})(?:\.\d{{1,20}})?(?:e\+?\d\d?)?))(?![\w%])(?: ?/ *({_WHOLE}))?",
    re.IGNORECASE,
)
_FRACTION = r" *(\d{1,12})/ *(\d{1,12})"
_UNNAMED = re.compile(
    rf"\[{_FRACTION} ?[\](]"  # [3/10]
    rf"|(?:^|[|━╸╺]){_FRACTION} (?!\d\d:\d\d:\d\d )"  # beside a gauge; and no date
    r"|^\[(\d{1,12})\]\s"  # [3], as LightGBM and XGBoost count
    r"|(?:^| )(\d{1,12})it \["  # a tqdm bar with no total
)
_EPOCH_AND_BATCH = re.compile(r"\[ ?(\d{1,6}), (\d{1,12})\] ")  # as in PyTorch's tutorial
_MEASURES_TIME = re.compile(r"(?:\bper|time(?: for| of)?(?: this| the)?) $", re.IGNORECASE)
_OF_ANOTHER_TIME = re.compile(
    r"best|sav(?:ed|ing)|loaded|loading|resum|restor|stopping|checkpoint", re.IGNORECASE
)


class Move(enum.Enum):
    """Where a count stands against an earlier one."""

    FORWARD = enum.auto()
    SAME = enum.auto()
    BACK = enum.auto()
    UNKNOWN = enum.auto()


@dataclass(frozen=True)
class Count:
    """Each counter is None where it is not given."""

    epoch: float | None = None
    step: float | None = None
    batch: float | None = None  # also a counter with no name, such as the 3 of [3/10]
    total: float | None = None  # of the batches, or else of the steps
    fold: float | None = None  # or the seed, or the run
    inner_starts_at: int | None = None  # where the line gives its batch, or else its step

    def __bool__(self) -> bool:
        return (self.epoch, self.step, self.batch, self.fold) != (None, None, None, None)

    def __str__(self) -> str:
        """As a message names it."""
        return ", ".join(f"{name} {value:.10g}" for name, value in self.place().items())

    @property
    def inner(self) -> float | None:
        """The finest counter below the epoch."""
        return self.step if self.batch is None else self.batch

    def place(self) -> Values:
        """The counters that tell a resumed program's rows from its earlier ones."""
        named = {"epoch": self.epoch, "step": self.step}
        return {name: value for name, value in named.items() if value is not None}

    def move_from(self, old: "Count") -> Move:
        """By the first counter that both have, and in which they differ."""
        move = Move.UNKNOWN
        pairs = ((old.epoch, self.epoch), (old.step, self.step), (old.batch, self.batch))
        for before, now in pairs:
            if before is None or now is None:
                continue
            if now != before:
                return Move.FORWARD if now > before else Move.BACK
            move = Move.SAME
        return move

    def has_a_later_epoch(self, old: "Count") -> bool:
        return self.epoch is not None and old.epoch is not None and self.epoch > old.epoch

    def with_keys(self, values: Values) -> "Count":
        """With the counters that a record or a pattern names, which count for more than words."""
        found = {_NAMES[key.lower()]: value for key, value in values.items() if is_counter(key)}
        return replace(self, **found | places_in(values)) if found else self  # type: ignore[arg-type]


NO_COUNT = Count()


def is_counter(key: str) -> bool:
    return key.lower() in _NAMES


def places_in(values: Values) -> Values:
    """The values that are named `epoch` or `step`, in any case."""
    return {key.lower(): value for key, value in values.items() if key.lower() in ("epoch", "step")}


def count_in(text: str, metric_at: int | None = None) -> Count:
    """The counters that a line gives in words, such as `Epoch 3/10`, `iter 200` or `[3/10]`.

    A counter with no name must stand before the metric: behind it, 98/100 is more often a result.
    """
    if match := _EPOCH_AND_BATCH.match(text):
        return Count(float(match[1]), batch=float(match[2]), inner_starts_at=match.start(2))
    found: dict[str, float] = {}
    total = starts_at = None
    taken = 0  # up to where fractions belong to a name
    for match in _NAMED.finditer(text, 0, LINE_START):
        name = _NAMES[match[1].lower()]
        is_a_fold = match[1].lower() == "fold"
        if (name in found or not _counts_now(text, match.start(), metric_at)) and not is_a_fold:
            continue
        found[name] = _as_number(match[2])
        if name == "batch" or (name == "step" and "batch" not in found):
            total, starts_at = match[3], match.start()
        if match[3]:
            taken = match.end()
    end = LINE_START if metric_at is None else min(metric_at, LINE_START)
    may_have_one = "/" in text or "[" in text
    for match in _UNNAMED.finditer(text, 0, end) if may_have_one else ():
        if match.end() > taken + 1:
            position, *of = filter(None, match.groups())
            found["batch"] = float(position)
            total, starts_at = next(iter(of), None), match.start()
    if not found:
        return NO_COUNT
    return Count(**found, total=_as_number(total) if total else None, inner_starts_at=starts_at)


def _counts_now(text: str, start: int, metric_at: int | None) -> bool:
    """False for the epoch of `time per epoch: 12`, `Saved epoch 3` or `acc=0.9, best epoch 2`."""
    if _MEASURES_TIME.search(text, max(0, start - 20), start):
        return False
    labels_the_metric = metric_at is not None and start < metric_at
    return labels_the_metric or not _OF_ANOTHER_TIME.search(text, metric_at or 0, start)


def _as_number(text: str) -> float:
    return float(text.replace(",", ""))
