"""Weighted means, minima and maxima that merge, in constant memory.

meters = Meters()
meters.add("train", {"loss": 1.0}, 4)
meters.add("train", {"loss": 4.0}, 2)
meters.means()  # {"train/loss": 2.0}
"""

import math
from collections.abc import Mapping
from time import perf_counter
from typing import Any

from trialwatch._run.metrics.rows import HigherIsBetter, Scalar, is_tensor, leaves, widest_float

SMOOTHING = 0.98
DEVICE_BUFFER = 256  # tensors kept before they are folded into one


class Meter:
    """One key's sums. `recent` is the sum of its values, each faded by those that came after."""

    __slots__ = ("_device", "count", "echo", "high", "low", "recent", "total", "weight")

    def __init__(self, echo: "Meter | None" = None) -> None:
        self.echo = echo  # a second meter that gets every value too
        self.clear()

    def clear(self) -> None:
        self.total = self.weight = self.recent = 0.0
        self.low, self.high = math.inf, -math.inf
        self.count = 0
        self._device: _DeviceSums | None = None

    def add(self, value: float, weight: float) -> None:
        if self._device is not None:
            self._device.add(value, weight)
        elif weight:
            self.total += value * weight
            self.weight += weight
            self.recent = self.recent * SMOOTHING + value
            self.count += 1
            if value < self.low:
                self.low = value
            if value > self.high:
                self.high = value
        if self.echo is not None:
            self.echo.add(value, weight)

    def add_on_device(self, value: Scalar, weight: Scalar) -> None:
        if self._device is None:
            self._device = _DeviceSums(value if is_tensor(value) else weight)
        self._device.add(value, weight)
        if self.echo is not None:
            self.echo.add_on_device(value, weight)

    def merge(self, later: "Meter") -> "Meter":
        self.read()
        self.absorb(*later.sums())
        return self

    def read(self) -> "Meter":
        """Fetch what is on a device. This is the only place that waits for one."""
        if self._device is not None:
            device, self._device = self._device, None
            self.absorb(*device.read())
        return self

    def sums(self) -> tuple[float, float, float, float, float, int]:
        self.read()
        return self.total, self.weight, self.low, self.high, self.recent, self.count

    @classmethod
    def of(cls, *sums: Any) -> "Meter":
        meter = cls()
        meter.absorb(*sums)
        return meter

    @property
    def mean(self) -> float:
        self.read()
        # A constant is its own mean, where (x * w) / w may be off by a bit.
        if self.low == self.high and not math.isnan(self.total):
            return self.low
        return self.total / self.weight

    def absorb(
        self, total: float, weight: float, low: float, high: float, recent: float, count: int
    ) -> None:
        self.total += total
        self.weight += weight
        self.low, self.high = min(self.low, low), max(self.high, high)
        self.recent = self.recent * SMOOTHING**count + recent
        self.count += count

    def __reduce__(self) -> tuple[Any, ...]:
        return Meter.of, self.sums()


class _DeviceSums:
    """A meter's sums, kept on the device of the first tensor that it was given."""

    def __init__(self, first: Any) -> None:
        self._where = {"device": first.device, "dtype": widest_float(first)}
        # On MPS, a queued copy may read a temporary after it is freed (pytorch#139550).
        self._queues = first.is_cuda
        self._values: list[Scalar] = []
        self._weights: list[Scalar] = []
        self._sums: Any = None
        self._count = 0

    def add(self, value: Scalar, weight: Scalar) -> None:
        self._values.append(value)
        self._weights.append(weight)
        if len(self._values) >= DEVICE_BUFFER:
            self._fold()

    def read(self) -> tuple[float, float, float, float, float, int]:
        if self._values:
            self._fold()
        total, weight, low, high, recent = self._sums.tolist()
        return total, weight, low, high, recent, self._count

    def _fold(self) -> None:
        import torch

        values, weights = self._stack(self._values), self._stack(self._weights)
        size = len(self._values)
        self._values, self._weights = [], []
        ignored = (weights == 0) | values.isnan()
        low = values.masked_fill(ignored, math.inf).min()
        high = values.masked_fill(ignored, -math.inf).max()
        values = values.masked_fill(weights == 0, 0)
        fading = SMOOTHING ** torch.arange(size - 1, -1, -1, **self._where)
        total, weight, recent = (values * weights).sum(), weights.sum(), (values * fading).sum()
        if (old := self._sums) is not None:
            total, weight = total + old[0], weight + old[1]
            low, high = low.minimum(old[2]), high.maximum(old[3])
            recent = recent + old[4] * SMOOTHING**size
        self._sums = torch.stack([total, weight, low, high, recent])
        self._count += size

    def _stack(self, scalars: list[Scalar]) -> Any:
        import torch

        if not any(map(is_tensor, scalars)):
            on_cpu = torch.tensor(scalars, dtype=self._where["dtype"], device="cpu")
            return on_cpu.to(**self._where, non_blocking=self._queues)
        return torch.stack(
            [
                scalar.to(**self._where, non_blocking=self._queues)
                if is_tensor(scalar)
                else torch.full((), scalar, **self._where)
                for scalar in scalars
            ]
        )


class Meters:
    """A meter for each key."""

    def __init__(self, echoes: Mapping[str, Meter] | None = None) -> None:
        self.by_key: dict[str, Meter] = {}
        self.higher_is_better: dict[str, bool] = {}
        self.whole_set: set[str] = set()  # keys that no batch has, and so no extremes
        self._echoes = echoes or {}
        self._tensor_type: Any = None

    def add(self, phase: str | None, values: Mapping[str, Any], weight: Scalar) -> None:
        weight_is_known = type(weight) is int or type(weight) is float
        for name, value in values.items():
            key = f"{phase}/{name}" if phase else name
            # The two common cases skip the general path: this runs for every batch.
            if type(value) is self._tensor_type and value.is_cpu and not value.ndim:
                value = value.item()
            if type(value) is float and weight_is_known:
                (self.by_key.get(key) or self._new(key)).add(value, weight)
            else:
                self._add_any(key, value, weight)

    def _add_any(self, key: str, value: Any, weight: Scalar) -> None:
        if is_tensor(value):
            self._tensor_type = type(value)
        for leaf, scalar in leaves(key, value):
            meter = self.by_key.get(leaf) or self._new(leaf)
            if isinstance(scalar, HigherIsBetter):
                self.higher_is_better[leaf] = True
            if isinstance(scalar, float) and isinstance(weight, (int, float)):
                meter.add(float(scalar), weight)
            else:
                meter.add_on_device(scalar, weight)

    def _new(self, key: str) -> Meter:
        meter = self.by_key[key] = Meter(self._echoes.get(key))
        return meter

    def merge(self, other: "Meters") -> "Meters":
        for key, meter in other.by_key.items():
            self.by_key.setdefault(key, Meter()).merge(meter)
        self.higher_is_better |= other.higher_is_better
        self.whole_set |= other.whole_set
        return self

    def overwrite(self, other: "Meters", prefix: str = "") -> None:
        """Take the other's meters in place of ours of the same key."""
        self.by_key |= {prefix + key: meter for key, meter in other.by_key.items()}
        self.higher_is_better |= {prefix + k: up for k, up in other.higher_is_better.items()}
        self.whole_set |= {prefix + key for key in other.whole_set}

    def means(self) -> dict[str, float]:
        return {key: meter.mean for key, meter in self.by_key.items() if meter.read().weight}

    def extremes(self) -> dict[str, float]:
        extremes = {}
        for key, meter in self.by_key.items():
            if meter.read().weight and key not in self.whole_set:
                only_nan = meter.low > meter.high
                extremes[f"{key}/min"] = math.nan if only_nan else meter.low
                extremes[f"{key}/max"] = math.nan if only_nan else meter.high
        return extremes


# Everything that is counted while an epoch is open.


class OpenEpoch:
    def __init__(self, echoes: Mapping[str, Meter] | None = None) -> None:
        self.meters = Meters(echoes)
        self.evaluations: dict[str, Meters] = {}  # by phase: a second one replaces the first
        self.sources: dict[str, Any] = {}  # by phase: what its latest evaluation was made of
        self.defaults = Meters()  # logged before the loop; the epoch's own values win
        self.steps = 0
        self.samples: Scalar = 0
        self.rates: list[Scalar] | None = None  # learning rates, as in the last train batch
        self.started = self.last_batch = perf_counter()
        self.seconds: float | None = None
        self.eval_seconds = 0.0
        self.other_batches = 0  # since the last train batch
        self._other_seconds = 0.0
        self.logged: list[str] = []  # the row's keys that hold the user's own values
        self.last = False  # whether it closes as the last of its loop
        self.left = False  # whether its loop was left in it, perhaps by an error
        self.cut_short: list[str] = []  # the keys that are left out of its row for that
        self.rounds = 1  # of training and then evaluating
        self.batches = 0  # of any phase but "train"
        self.users_epochs: set[int] = set()  # what a variable `epoch` was at those batches

    def count_other_batch(self, now: float) -> None:
        self._other_seconds, self.last_batch = now - self.last_batch, now
        self.eval_seconds += self._other_seconds
        self.other_batches += 1
        self.batches += 1

    def resume_training(self) -> None:
        # A lone batch of another phase is part of the step, as a discriminator's is.
        if self.other_batches == 1:
            self.eval_seconds = max(0.0, self.eval_seconds - self._other_seconds)
        self.rounds += self.other_batches > 1
        self.other_batches = 0

    def restart_clock(self) -> None:
        self.started = self.last_batch = perf_counter()

    def stop_clock(self) -> None:
        if self.seconds is None:
            self.seconds = perf_counter() - self.started

    def combined(self) -> Meters:
        """All the meters as one set, read from their devices."""
        if not self.evaluations and not self.defaults.by_key:
            return self.meters
        evaluated = Meters()
        for evaluation in self.evaluations.values():
            evaluated.overwrite(evaluation)  # Lightning's validate and test may share a key
        meters = Meters().merge(self.meters).merge(evaluated)
        for key, meter in self.defaults.by_key.items():
            meters.by_key.setdefault(key, meter)
        return meters
