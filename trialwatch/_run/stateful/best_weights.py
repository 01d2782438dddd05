"""Keeps copies of the weights that `best.pt` may need, before training overwrites them.

Whether an epoch is the best is known only when it closes, and which value the function returns
only when it ends. So two things are kept meanwhile:

- `ScoredWeights`: the weights at the moment when the metric was measured, until it is reported.
  The loop may evaluate first and train afterwards, or swap averaged weights in to evaluate. What
  scored may even be a model that the loop did not name, and `UnnamedWeights` has those.
- `OtherBests`: the weights of the epochs in which some other figure was best, for a function that
  may return that figure.

`evaluations.py` tells both what the loop does, and `best_file.py` chooses among their copies.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from numbers import Real
from types import FrameType
from typing import Any, NamedTuple

from trialwatch._core.libraries import is_users_class
from trialwatch._core.names import in_snake_case
from trialwatch._core.ranking import higher_is_better_by_name
from trialwatch._run.introspection import names_in_return_value, read_locals
from trialwatch._run.metrics.rows import is_tensor
from trialwatch._run.stateful.snapshot import States, checksums_of_last_parameters, copy_state

# Two keys that states may have beside the objects' names.
EVALUATED = "evaluated"  # the state of the model that was evaluated, if the loop did not name it
MISSED = "<missed>"  # a flag: the weights that scored were gone before they were copied

# Logged keys whose best epochs are kept for one function. Each may cost a copy of the model.
MOST_OTHER_KEYS = 3
# Relative. It allows for a figure that has been through float32.
SAME_FIGURE_TOLERANCE = 1e-6

_WORDS_FOR_AN_AVERAGE = {"ema", "swa", "polyak", "shadow", "avg", "average", "averaged"}
# Where the model's own weights are parked during a swap, and averages of something else.
_WORDS_FOR_OTHER_TENSORS = {"backup", "collected", "stored", "original", "grad", "grads", "sq"}

Checksums = tuple[int, ...]  # of one model


class UnnamedWeights:
    """The models and moving averages that are in the function's variables, but were not named.

    A metric that is computed by hand may be of any of them. A loop may also swap an average into
    its model, evaluate, swap it out and only then log the metric. That leaves no trace, so they are
    all kept beside the named models.
    """

    def __init__(self) -> None:
        self.models: dict[str, Any] = {}
        self.averages: States = {}  # dicts and lists of live tensors, from `find_averages`
        self._first_checksums: dict[str, Checksums] = {}

    def set_models(self, models: dict[str, Any]) -> None:
        """Take the models as the loop begins, so as to tell later which of them it has changed."""
        self.models = models
        self._first_checksums = {
            name: checksums_of_last_parameters(model) for name, model in models.items()
        }

    def copy_changed_models(self) -> States:
        """Copy the models that the loop has changed, which leaves out a frozen teacher."""
        return {
            name: copy_state(model.state_dict())
            for name, model in self.models.items()
            if checksums_of_last_parameters(model) != self._first_checksums[name]
        }

    def copy_averages(self) -> States:
        averages: States = copy_state(self.averages)
        return averages

    def copy(self) -> States:
        """Copy the changed models and the averages."""
        return self.copy_changed_models() | self.copy_averages()


@dataclass
class _Metering:
    """The moment at which the metric was first metered by hand, since its last report."""

    step: int
    # Of each model. None for a metric that has turned out to be a mean over the training.
    checksums: list[Checksums] | None
    averages: States  # a copy


class ScoredWeights:
    """Keeps the weights that scored the metric, from when it is measured until it is reported.

    A metric is measured in one of two ways:

    1. By an evaluation that trialwatch sees, such as `run.evaluate`. Its caller knows that the
       live weights have just scored, and calls `hold` to copy them.
    2. By hand, with `run.log` or `run.batch`, which call `note_metering`. Most loops do so last in
       an epoch, and a copy would cost them memory for nothing. So checksums tell whether the
       weights changed between the metering and the report. They are copied in the first epoch,
       and in every epoch after one in which they did change.

    Either way, `in_place_of_the_live_ones` gives the result, and `forget` follows the report.
    """

    def __init__(self, models: Mapping[str, Any], live_weights: Callable[[], States]) -> None:
        self._models = models
        self._live_weights = live_weights
        self.unnamed = UnnamedWeights()
        self._held: States = {}  # the copy, whichever way it was made
        self._metering: _Metering | None = None
        self._has_reported_a_metering = False
        self._has_trained_after_metering = False

    def hold(self, unnamed_model: Any = None) -> None:
        """Copy the weights that have just been evaluated, with the model if it is unnamed."""
        evaluated = {} if unnamed_model is None else {EVALUATED: unnamed_model.state_dict()}
        self._held = copy_state(evaluated | self._live_weights())

    @property
    def is_metered(self) -> bool:
        """Whether the metric has been metered by hand since it was last reported."""
        return self._metering is not None

    def note_metering(self, step: int, is_a_batch: bool) -> None:
        """Note that the metric is metered by hand: with `run.log`, or as a validation batch."""
        if self._metering is None:
            self._metering = _Metering(step, self._checksums(), self.unnamed.copy_averages())
            is_first_metering = not self._has_reported_a_metering
            if is_first_metering or self._has_trained_after_metering:
                self.hold()
                self._held |= self.unnamed.copy_changed_models() | self._metering.averages
        elif step != self._metering.step or not is_a_batch:
            # This is no further batch of one evaluation. So the metric is a mean over the
            # training, which no single state has scored.
            self._held = {}
            self._metering.checksums = None
            self._metering.averages = {}

    def in_place_of_the_live_ones(self) -> States:
        """Return copies of the weights that scored, for the caller to merge over the live states.

        The named models are left out where their live weights will do. If those have changed since
        the metering, and no copy was made, the result holds only `MISSED`.
        """
        if self._metering is None:
            return self._held or self.unnamed.copy()
        if self._have_changed_since(self._metering):
            return self._held or {MISSED: True}
        self._held = {}  # it equals the live weights, so its memory can go
        averages = self._metering.averages or self.unnamed.copy_averages()
        return self.unnamed.copy_changed_models() | averages

    def forget(self) -> None:
        """Drop the copies, once the metric has been reported or is measured anew."""
        if self._metering is not None:
            self._has_reported_a_metering = True
            if self._have_changed_since(self._metering):
                self._has_trained_after_metering = True
        self._held = {}
        self._metering = None

    def _have_changed_since(self, metering: _Metering) -> bool:
        return metering.checksums is not None and metering.checksums != self._checksums()

    def _checksums(self) -> list[Checksums]:
        models = [*self._models.values(), *self.unnamed.models.values()]
        return [checksums_of_last_parameters(model) for model in models]


def find_averages(variables: Mapping[str, Any], models: Collection[Any]) -> States:
    """Return the moving averages of the models' weights that are dicts or lists of tensors.

    Each is a variable or a variable's attribute, and comes under a path such as `ema.shadow`.
    """
    # One container may be reached under several paths, and should be stored once.
    by_identity = {
        id(container): (path, container) for path, container in _named_like_averages(variables)
    }
    return {
        path: container
        for path, container in by_identity.values()
        if any(_has_weights_like(container, model) for model in models)
    }


def _named_like_averages(variables: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each dict or list that is named like an average, with its dotted path.

    Only a name, a variable's or a class's, tells an average from any other copy of the model.
    """
    for name, thing in variables.items():
        if not (_means_an_average(name) or _means_an_average(type(thing).__name__)):
            continue
        parts = {name: thing}
        for attribute, part in getattr(thing, "__dict__", {}).items():
            parts[f"{name}.{attribute}"] = part
        for path, part in parts.items():
            means_other_tensors = not _WORDS_FOR_OTHER_TENSORS.isdisjoint(_words_of(path))
            is_inside_a_module = path.endswith(("._parameters", "._buffers"))
            is_container = issubclass(type(part), (dict, list))
            if is_container and not means_other_tensors and not is_inside_a_module:
                yield path, part


def _has_weights_like(container: Any, model: Any) -> bool:
    """Whether the container holds its own tensors, shaped like the model's trainable parameters."""
    tensors = list(container.values()) if isinstance(container, dict) else container
    if not tensors or not all(map(is_tensor, tensors)):
        return False
    from torch.nn.parameter import is_lazy

    trainable = [weight for _, weight in model.named_parameters() if weight.requires_grad]
    if not trainable or any(map(is_lazy, [*trainable, *tensors])):  # a lazy one has no shape
        return False
    is_the_models_own = any(tensor is trainable[-1] for tensor in tensors)
    shapes = {tensor.shape for tensor in tensors}
    return not is_the_models_own and all(weight.shape in shapes for weight in trainable)


@lru_cache(maxsize=4096)
def _means_an_average(name: str) -> bool:
    return not _WORDS_FOR_AN_AVERAGE.isdisjoint(_words_of(name))


@lru_cache(maxsize=4096)
def _words_of(name: str) -> frozenset[str]:
    return frozenset(in_snake_case(name).split("_"))


class Candidate(NamedTuple):
    """A best that the function may return, with its weights. A checkpoint has it as a tuple."""

    value: float
    epoch: int
    is_a_variable: bool  # else it is a logged key
    weights: States


class _ReadList(NamedTuple):
    """A list in the return value, as it was when its `min` or `max` was last taken."""

    items: list[Any]
    length: int
    extreme: float | None


class OtherBests:
    """Keeps the weights of the epochs whose figures a function may return, beside the metric's.

    A function may return its best accuracy while the study's metric is the loss. That is known
    only at its end, so its bytecode is asked what the return value is made of. It may be:

    - a variable, as in `best = max(best, accuracy)`. Its weights are those of its last change.
    - a logged key, as in `return run.best["val/acc"]`. Its weights are those of its best epoch.
    """

    def __init__(self) -> None:
        self.candidates: dict[str, Candidate] = {}  # by the variable's path, or by the key
        self.reads_the_curve = False  # whether the return value is made from earlier epochs
        self._frames: list[FrameType] = []
        self._returned_names: frozenset[str] = frozenset()  # that go into the return value
        self._latest_values: dict[str, float | None] = {}  # of the variables among those
        self._first_lengths: dict[int, int] = {}  # of the lists among those, by their ids
        self._read_lists: dict[str, _ReadList] = {}  # by their paths

    def begin_loop(self, frames: list[FrameType]) -> None:
        """Find what the user's frames return. Call it before the first epoch, or after resuming."""
        self._frames = frames
        for frame in frames:
            self._returned_names |= names_in_return_value(frame.f_code)
        if self._returns_any_of("best", "history"):
            self.reads_the_curve = True
        self._latest_values = dict(self._returned_variables())

    def end_loop(self) -> None:
        """Let go of the frames, which would keep the function's model alive."""
        self._frames = []
        self._read_lists = {}

    def consider(
        self,
        epoch: int,
        logged: Mapping[str, float],
        lead: str,
        lead_value: float | None,
        maximize: Mapping[str, bool],
        weights: Callable[[], States],
    ) -> None:
        """Keep this epoch's weights for each variable that has changed, and each key at its best.

        Where the best of the metric `lead` has a copy anyway, it is `lead_value`, and `logged`
        lacks that key.
        """
        variables = self._take_changed_variables(lead_value)
        keys = self._improved_keys(logged, lead, maximize)
        if not variables and not keys:
            return
        shared_copy = copy_state(weights())
        for path, value in variables.items():
            self.candidates[path] = Candidate(value, epoch, True, shared_copy)
        for key, value in keys.items():
            self.candidates[key] = Candidate(value, epoch, False, shared_copy)

    def state_dict(self) -> dict[str, Any]:
        return {name: tuple(candidate) for name, candidate in self.candidates.items()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.candidates = {name: Candidate(*fields) for name, fields in saved.items()}

    @property
    def returns_an_extreme(self) -> bool:
        """Whether the return value is made of a best, a minimum or a maximum."""
        return self._returns_any_of("best", "min", "max")

    def _returns_any_of(self, *names: str) -> bool:
        return not self._returned_names.isdisjoint(names)

    def _take_changed_variables(self, lead_value: float | None) -> dict[str, float]:
        """Return the variables that have a new value, and drop the weights of their old one.

        A variable that only follows the metric's best is left out, as it needs no copy of its own.
        """
        changed = {}
        for path, value in self._returned_variables():
            has_changed = path in self._latest_values and value != self._latest_values[path]
            if not has_changed or value is None or not math.isfinite(value):
                continue
            self._latest_values[path] = value
            self.reads_the_curve = True
            self.candidates.pop(path, None)
            if lead_value is None or not is_same_figure(value, lead_value):
                changed[path] = value
        return changed

    def _returned_variables(self) -> Iterator[tuple[str, float | None]]:
        """Yield the path and number of each variable in the return value, such as `self.best`."""
        for frame in self._frames:
            returned = names_in_return_value(frame.f_code)
            variables = read_locals(frame)
            for name in returned & variables.keys():
                path = f"{frame.f_code.co_name}.{name}"
                yield path, self._number_for(path, variables[name])
                members = _members_of(variables[name])
                for key in returned & members.keys():
                    yield f"{path}.{key}", self._number_for(f"{path}.{key}", members[key])

    def _number_for(self, path: str, value: Any) -> float | None:
        """The number that a variable gives the return value: itself, or a list's `min` or `max`."""
        if type(value) is not list:
            return _as_float(value)
        first_length = self._first_lengths.setdefault(id(value), len(value))
        if len(value) > first_length:
            self.reads_the_curve = True
        uses_min = self._returns_any_of("min")
        if uses_min == self._returns_any_of("max"):
            return None

        # Of a list that has grown, only the new items are read, or a long curve would cost n².
        unread = value
        earlier = self._read_lists.get(path)
        if earlier is not None and earlier.items is value and earlier.length < len(value):
            unread = [earlier.extreme, *value[earlier.length :]]
        numbers = [number for number in map(_as_float, unread) if number is not None]
        extreme = min(numbers, default=None) if uses_min else max(numbers, default=None)
        self._read_lists[path] = _ReadList(value, len(value), extreme)
        return extreme

    def _improved_keys(
        self, logged: Mapping[str, float], lead: str, maximize: Mapping[str, bool]
    ) -> dict[str, float]:
        """Those logged values that may be returned, and are their keys' best so far."""
        improved = {}
        for key in self._returned_keys(logged, lead):
            value = logged[key]
            best = self.candidates.get(key)
            if best is None:
                is_better = True
            elif self._is_higher_better(key, maximize):
                is_better = value > best.value
            else:
                is_better = value < best.value
            if is_better and math.isfinite(value):
                improved[key] = value
        return improved

    def _returned_keys(self, logged: Mapping[str, float], lead: str) -> list[str]:
        """The logged keys whose best may be returned. `val/acc` may be written as `acc` there.

        The metric's best may be returned in too many ways to tell, so it always counts.
        """
        keys = [lead] if lead in logged else []
        if self._returns_any_of("best", "history", "min", "max"):
            keys += [
                key
                for key in logged
                if key != lead
                and not key.startswith("train")
                and self._returns_any_of(key, key.rpartition("/")[2])
            ]
        return keys[:MOST_OTHER_KEYS]

    def _is_higher_better(self, key: str, maximize: Mapping[str, bool]) -> bool:
        """A key's direction: the declared one, else its name's, else what the code suggests."""
        direction = maximize.get(key, higher_is_better_by_name(key))
        if direction is None:
            return not self._returns_any_of("min")
        return direction


def is_same_figure(returned: float, logged: float) -> bool:
    """Whether a returned value is a logged one: as it is, negated, complemented or in percent."""
    forms = (logged, -logged, 1 - logged, 100 * logged, 100 - logged, logged / 100)
    return any(math.isclose(returned, form, rel_tol=SAME_FIGURE_TOLERANCE) for form in forms)


def _members_of(value: Any) -> dict[Any, Any]:
    """The entries of a dict, or the attributes of an object of the user's own class."""
    if type(value) is dict:
        return value
    return getattr(value, "__dict__", {}) if is_users_class(type(value)) else {}


def _as_float(value: Any) -> float | None:
    """A number or a one-element tensor as a float, and None for anything else."""
    cls = type(value)  # not isinstance, which would count as a use of a `LostOnResuming`
    if cls is not bool and issubclass(cls, Real):
        return float(value)
    if cls.__module__.startswith("torch") and is_tensor(value) and value.numel() == 1:
        return float(value.item())
    return None
