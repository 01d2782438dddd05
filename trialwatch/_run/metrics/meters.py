"""Weighted means, minima and maxima of logged values, in constant memory.

    meters = Meters()
    meters.add("train", {"loss": 1.0}, 4)
    meters.add("train", {"loss": 4.0}, 2)
    meters.means()  # {"train/loss": 2.0}

A `Meter` has one key's sums, `Meters` has a meter for each key, and an `OpenEpoch` has all that is
metered and timed in one epoch. Meters merge, which is how the ranks of a trial get one mean.

`Meters.add` and `Meter.add` run for every batch, so they are written for speed.
"""

import math
from collections.abc import Mapping
from time import perf_counter
from typing import Any, NamedTuple

from trialwatch._run.metrics.rows import HigherIsBetter, Scalar, flatten, is_tensor, widest_float

# The decay of the moving average `train/loss/smooth`, which so spans about 50 batches.
SMOOTHING = 0.98
# How many tensors wait on a device before they are summed. More would hold more memory there, and
# fewer would launch more kernels.
DEVICE_BUFFER = 256


class Sums(NamedTuple):
    """All that a meter knows of its values. Checkpoints and journals store these in this order."""

    total: float  # of each value times its weight
    weight: float
    low: float
    high: float
    decayed_total: float  # of each value times SMOOTHING ** (the number of later values)
    size: int  # the number of values


class Meter:
    """The running sums of one key's values, with the fields of `Sums`.

    Values that are on an accelerator are summed there. The fields have them only after `read`.
    """

    __slots__ = ("_device", "count", "decayed_total", "follower", "high", "low", "total", "weight")

    def __init__(self, follower: "Meter | None" = None) -> None:
        self.follower = follower  # a second meter that gets every value too
        self.clear()

    @classmethod
    def of(cls, *sums: Any) -> "Meter":
        """A new meter with the `sums()` of another."""
        meter = cls()
        meter.absorb(Sums(*sums))
        return meter

    def __reduce__(self) -> tuple[Any, ...]:
        return Meter.of, tuple(self.sums())

    def clear(self) -> None:
        self.total = 0.0
        self.weight = 0.0
        self.low = math.inf
        self.high = -math.inf
        self.decayed_total = 0.0
        self.count = 0
        self._device: _DeviceSums | None = None

    def add(self, value: float, weight: float) -> None:
        """Count a value. One with no weight is ignored, and NaN is never an extreme."""
        if self._device is not None:
            self._device.add(value, weight)  # the moving average needs the values in order
        elif weight:
            self.total += value * weight
            self.weight += weight
            self.decayed_total = self.decayed_total * SMOOTHING + value
            self.count += 1
            if value < self.low:
                self.low = value
            if value > self.high:
                self.high = value
        if self.follower is not None:
            self.follower.add(value, weight)

    def add_on_device(self, value: Scalar, weight: Scalar) -> None:
        """As `add`, where the value or the weight is on an accelerator. This does not wait."""
        if self._device is None:
            self._device = _DeviceSums(value if is_tensor(value) else weight)
        self._device.add(value, weight)
        if self.follower is not None:
            self.follower.add_on_device(value, weight)

    def absorb(self, later: Sums) -> None:
        """Count values that came after this meter's own, given their sums."""
        self.total += later.total
        self.weight += later.weight
        self.low = min(self.low, later.low)
        self.high = max(self.high, later.high)
        self.decayed_total = self.decayed_total * SMOOTHING**later.size + later.decayed_total
        self.count += later.size

    def merge(self, later: "Meter") -> "Meter":
        """Count another meter's values after this one's own, and return this meter."""
        self.read()
        self.absorb(later.sums())
        return self

    def replace_mean(self, mean: float) -> None:
        """Take a mean that was computed elsewhere. The extremes widen to include it."""
        self.read()
        self.total = mean * self.weight
        self.low = min(self.low, mean)
        self.high = max(self.high, mean)

    def copy(self) -> "Meter":
        """A meter with the same values, and no follower."""
        return Meter().merge(self)

    def read(self) -> "Meter":
        """Fetch what is on a device, and return this meter. Only this waits for a device."""
        on_device = self._device
        if on_device is not None:
            self._device = None
            self.absorb(on_device.read())
        return self

    def sums(self) -> Sums:
        self.read()
        return Sums(self.total, self.weight, self.low, self.high, self.decayed_total, self.count)

    @property
    def mean(self) -> float:
        """The weighted mean. The meter must have some weight."""
        self.read()
        # A constant is its own mean, where (x * w) / w may be off by a bit.
        if self.low == self.high and not math.isnan(self.total):
            return self.low
        return self.total / self.weight

    @property
    def moving_average(self) -> float:
        """The exponential moving average, corrected as in Adam for its start at zero."""
        self.read()
        return self.decayed_total * (1 - SMOOTHING) / (1 - SMOOTHING**self.count)


class _DeviceSums:
    """A meter's sums, kept on the device of the first tensor that the meter was given."""

    def __init__(self, first: Any) -> None:
        self._placement = {"device": first.device, "dtype": widest_float(first)}
        # On MPS, a queued copy may read a temporary after it is freed (pytorch#139550).
        self._non_blocking = first.is_cuda
        self._values: list[Scalar] = []  # not yet summed
        self._weights: list[Scalar] = []
        self._sums: Any = None  # a tensor with the fields of `Sums`, but for the last
        self._count = 0

    def add(self, value: Scalar, weight: Scalar) -> None:
        self._values.append(value)
        self._weights.append(weight)
        if len(self._values) >= DEVICE_BUFFER:
            self._sum_the_buffer()

    def read(self) -> Sums:
        """Bring the sums to the CPU, in one transfer."""
        if self._values:
            self._sum_the_buffer()
        total, weight, low, high, decayed_total = self._sums.tolist()
        return Sums(total, weight, low, high, decayed_total, self._count)

    def _sum_the_buffer(self) -> None:
        """Do what `Meter.add` does, for all the waiting values at once and without reading any."""
        import torch

        size = len(self._values)
        values = self._stack(self._values)
        weights = self._stack(self._weights)
        self._values = []
        self._weights = []

        is_no_extreme = (weights == 0) | values.isnan()
        low = values.masked_fill(is_no_extreme, math.inf).min()
        high = values.masked_fill(is_no_extreme, -math.inf).max()

        values = values.masked_fill(weights == 0, 0)  # NaN times 0 would be NaN
        decay = SMOOTHING ** torch.arange(size - 1, -1, -1, **self._placement)
        total = (values * weights).sum()
        weight = weights.sum()
        decayed_total = (values * decay).sum()

        if self._sums is not None:
            old_total, old_weight, old_low, old_high, old_decayed_total = self._sums.unbind()
            total = total + old_total
            weight = weight + old_weight
            low = low.minimum(old_low)
            high = high.maximum(old_high)
            decayed_total = decayed_total + old_decayed_total * SMOOTHING**size
        self._sums = torch.stack([total, weight, low, high, decayed_total])
        self._count += size

    def _stack(self, scalars: list[Scalar]) -> Any:
        """One tensor on the device, from floats, tensors, or a mix of them."""
        import torch

        if not any(map(is_tensor, scalars)):
            on_cpu = torch.tensor(scalars, dtype=self._placement["dtype"], device="cpu")
            return on_cpu.to(**self._placement, non_blocking=self._non_blocking)
        tensors = []
        for scalar in scalars:
            if is_tensor(scalar):
                tensors.append(scalar.to(**self._placement, non_blocking=self._non_blocking))
            else:
                tensors.append(torch.full((), scalar, **self._placement))
        return torch.stack(tensors)


class Meters:
    """A meter for each key, made when the key gets its first value.

    `followers` maps a key to a meter elsewhere that is to get each of that key's values too.
    """

    def __init__(self, followers: Mapping[str, Meter] | None = None) -> None:
        self.by_key: dict[str, Meter] = {}
        self.higher_is_better: dict[str, bool] = {}  # for the keys whose values came with that
        self.whole_set: set[str] = set()  # keys computed once on a data set: they have no extremes
        self._followers = followers or {}
        self._tensor_type: Any = None  # of the last tensor, to know the next without `isinstance`

    def add(self, phase: str | None, values: Mapping[str, Any], weight: Scalar) -> None:
        """Meter each of `values` under the key `phase/name`, or with no phase under its name."""
        is_plain_weight = type(weight) is int or type(weight) is float
        for name, value in values.items():
            key = f"{phase}/{name}" if phase else name
            # A float and a scalar tensor on the CPU are so common that they skip `flatten`.
            if type(value) is self._tensor_type and value.is_cpu and not value.ndim:
                value = value.item()
            if type(value) is float and is_plain_weight:
                meter = self.by_key.get(key) or self._new_meter(key)
                meter.add(value, weight)
            else:
                self._add_any_value(key, value, weight)

    def _add_any_value(self, key: str, value: Any, weight: Scalar) -> None:
        if is_tensor(value):
            self._tensor_type = type(value)
        for full_key, scalar in flatten(key, value):
            meter = self.by_key.get(full_key) or self._new_meter(full_key)
            if isinstance(scalar, HigherIsBetter):
                self.higher_is_better[full_key] = True
            if isinstance(scalar, float) and isinstance(weight, (int, float)):
                meter.add(float(scalar), weight)
            else:
                meter.add_on_device(scalar, weight)

    def _new_meter(self, key: str) -> Meter:
        meter = Meter(self._followers.get(key))
        self.by_key[key] = meter
        return meter

    def merge(self, other: "Meters") -> "Meters":
        """Count the other's values together with ours, key by key, and return these meters."""
        for key, meter in other.by_key.items():
            self.by_key.setdefault(key, Meter()).merge(meter)
        self.higher_is_better |= other.higher_is_better
        self.whole_set |= other.whole_set
        return self

    def overwrite(self, other: "Meters", prefix: str = "") -> None:
        """Take the other's meters in place of ours of the same key, with `prefix` on each key."""
        self.by_key |= {prefix + key: meter for key, meter in other.by_key.items()}
        self.higher_is_better |= {
            prefix + key: is_higher for key, is_higher in other.higher_is_better.items()
        }
        self.whole_set |= {prefix + key for key in other.whole_set}

    def means(self) -> dict[str, float]:
        """The weighted mean of each key that has any weight. This waits for their devices."""
        return {key: meter.mean for key, meter in self.by_key.items() if meter.read().weight}

    def extremes(self) -> dict[str, float]:
        """`KEY/min` and `KEY/max` for each key that was metered batch by batch."""
        extremes = {}
        for key, meter in self.by_key.items():
            if meter.read().weight and key not in self.whole_set:
                has_only_nan = meter.low > meter.high  # both are still as `clear` left them
                extremes[f"{key}/min"] = math.nan if has_only_nan else meter.low
                extremes[f"{key}/max"] = math.nan if has_only_nan else meter.high
        return extremes


class OpenEpoch:
    """All that is metered, counted and timed in one epoch, until it closes and becomes a row.

    A batch of any phase but "train" is called an evaluation batch here.
    """

    def __init__(self, followers: Mapping[str, Meter] | None = None) -> None:
        # The values. `combined` makes one set of them.
        self.meters = Meters(followers)  # from `run.batch` and `run.log`
        self.evaluations: dict[str, Meters] = {}  # by phase: a second one replaces the first
        self.sources: dict[str, Any] = {}  # by phase: the data of its latest evaluation
        self.defaults = Meters()  # for keys with no other value: those logged before the loop

        # The training.
        self.steps = 0  # train batches
        self.samples: Scalar = 0
        self.learning_rates: list[Scalar] | None = None  # as in the last train batch

        # The times.
        self.started_at = perf_counter()
        self.last_batch_at = self.started_at
        self.seconds: float | None = None  # None until the clock is stopped
        self.eval_seconds = 0.0
        self.eval_batches_since_step = 0
        self._seconds_of_last_eval_batch = 0.0

        # Signs that this is really many epochs, of a loop that never closes one.
        self.rounds = 1  # of training and then evaluating
        self.eval_batches = 0
        self.values_of_epoch_variable: set[int] = set()  # of the user's `epoch`, at those batches

        # What is known only when it closes.
        self.is_last = False  # of its loop
        self.was_left_early = False  # by `break`, `return` or an error that the function caught
        self.partial_keys: list[str] = []  # metered only in part for that, so left out of the row
        self.logged: list[str] = []  # the row's keys that hold the user's own values

    def count_eval_batch(self, now: float) -> None:
        """Count an evaluation batch, and the time since the batch before it as evaluation."""
        seconds = now - self.last_batch_at
        self.last_batch_at = now
        self._seconds_of_last_eval_batch = seconds
        self.eval_seconds += seconds
        self.eval_batches_since_step += 1
        self.eval_batches += 1

    def resume_training(self) -> None:
        """Note a train batch that comes after evaluation batches."""
        if self.eval_batches_since_step == 1:
            # A lone batch of another phase is part of the step, as a discriminator's is.
            self.eval_seconds = max(0.0, self.eval_seconds - self._seconds_of_last_eval_batch)
        elif self.eval_batches_since_step > 1:
            self.rounds += 1
        self.eval_batches_since_step = 0

    def restart_clock(self) -> None:
        self.started_at = perf_counter()
        self.last_batch_at = self.started_at

    def stop_clock(self) -> None:
        """Set `seconds`, unless that is known already."""
        if self.seconds is None:
            self.seconds = perf_counter() - self.started_at

    def combined(self) -> Meters:
        """The epoch's meters, its evaluations and its defaults, as one set."""
        if not self.evaluations and not self.defaults.by_key:
            return self.meters
        evaluated = Meters()
        for evaluation in self.evaluations.values():
            evaluated.overwrite(evaluation)  # Lightning's validate and test may share a key
        meters = Meters().merge(self.meters).merge(evaluated)
        for key, meter in self.defaults.by_key.items():
            meters.by_key.setdefault(key, meter)
        return meters
