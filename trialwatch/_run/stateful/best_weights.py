"""The models' weights at the moment when the metric was measured.

An epoch's best is known only when it closes, and by then the weights may be others: the loop may
evaluate first and train afterwards, or have swapped averaged weights in for the evaluation.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import lru_cache
from numbers import Real
from types import FrameType
from typing import Any, NamedTuple

from trialwatch._core.libraries import is_users_class
from trialwatch._core.names import in_snake_case
from trialwatch._core.ranking import higher_is_better_by_name
from trialwatch._run.introspection import read_locals, returned_words
from trialwatch._run.metrics.rows import is_tensor
from trialwatch._run.stateful.snapshot import checksums_of_last_parameters, copied

States = dict[str, Any]
EVALUATED = "evaluated"  # among the states: the model that was evaluated, if the loop lacks it
MISSED = "<missed>"  # among the states: the weights that scored were gone before they were copied


class ScoredWeights:
    """After an evaluation, the caller says when to copy them.

    Where the metric is metered by hand, a copy in each epoch would cost most loops memory for
    nothing. So it is made in the first epoch, and from the first in which the weights then moved.
    """

    def __init__(self, models: Mapping[str, Any], live_weights: Callable[[], States]) -> None:
        self._models, self._live_weights = models, live_weights
        self._unnamed: dict[str, tuple[Any, tuple[int, ...]]] = {}  # each with its first checksums
        self._averages: States = {}  # unnamed too, but kept as plain tensors
        self._averages_when_metered: States = {}
        self._held: States = {}
        self._step: int | None = None  # at which the metric was first metered by hand
        self._checksums: list[tuple[int, ...]] | None = None  # of the models, at that moment
        self._copies_each_time = True
        self._have_moved = False

    def watch_unnamed(self, models: Mapping[str, Any]) -> None:
        """A metric that is computed by hand may be of a model that the loop did not name."""
        self._unnamed = {
            name: (model, checksums_of_last_parameters(model)) for name, model in models.items()
        }

    def watch_averages(self, averages: States) -> None:
        """Remember the moving averages that are to be copied with the weights."""
        if averages:  # none are found once the function has returned, so keep the last ones
            self._averages = averages

    def unnamed_weights(self) -> States:
        """A copy of the moving averages, and of the unnamed models that the loop has changed."""
        averages: States = copied(self._averages)
        return self._of_changed_models() | averages

    @property
    def is_metered(self) -> bool:
        """Whether the metric has been metered by hand since it was last reported."""
        return self._step is not None

    def hold(self, unnamed_model: Any = None) -> None:
        """Copy the weights as they are now."""
        more = {} if unnamed_model is None else {EVALUATED: unnamed_model.state_dict()}
        self._held = copied(more | self._live_weights())

    def note_metering(self, step: int, is_a_batch: bool) -> None:
        """The metric is being metered by hand, with `run.log` or as one batch of an evaluation."""
        if not self.is_metered:
            self._step, self._checksums = step, self._checksums_now()
            self._averages_when_metered = copied(self._averages)
            if self._copies_each_time:
                self.hold()
                self._held |= self._of_changed_models() | self._averages_when_metered
        elif step != self._step or not is_a_batch:
            # It is a mean over the training, which no single state has scored.
            self._held = {}
            self._checksums = None
            self._averages_when_metered = {}

    def in_place_of_the_live_ones(self) -> States:
        """The copies of the weights that scored, for the caller to merge over the live states.

        Where the metric was metered by hand, the named models are left out if their weights have
        not changed since. If they have, and no copy was made, the result holds only `MISSED`.
        """
        if not self.is_metered:
            return self._held or self.unnamed_weights()
        if self._have_moved_since():
            return self._held or {MISSED: True}
        self._held = {}
        averages = self._averages_when_metered or copied(self._averages)
        return self._of_changed_models() | averages

    def forget(self) -> None:
        """The metric has been reported."""
        if self.is_metered:
            self._have_moved |= self._have_moved_since()
            self._copies_each_time = self._have_moved
        self._held, self._step, self._checksums = {}, None, None
        self._averages_when_metered = {}

    def _of_changed_models(self) -> States:
        return {
            name: copied(model.state_dict())
            for name, (model, at_first) in self._unnamed.items()
            if checksums_of_last_parameters(model) != at_first
        }

    def _have_moved_since(self) -> bool:
        return self._checksums is not None and self._checksums != self._checksums_now()

    def _checksums_now(self) -> list[tuple[int, ...]]:
        unnamed = [model for model, _ in self._unnamed.values()]
        return list(map(checksums_of_last_parameters, [*self._models.values(), *unnamed]))


# Finds moving averages of the weights that are kept as plain tensors, and not as a module.
#
# A loop may swap one into its model, evaluate, swap it out and only then log the metric. That
# leaves
# no trace, so the average is kept beside the model's own weights.

_WORDS_FOR_AN_AVERAGE = {"ema", "swa", "polyak", "shadow", "avg", "average", "averaged"}
# Where the model's own weights are parked during a swap, and averages of something else.
_WORDS_FOR_OTHER_TENSORS = {"backup", "collected", "stored", "original", "grad", "grads", "sq"}


def averages_among(variables: Mapping[str, Any], models: Collection[Any]) -> dict[str, Any]:
    """The dicts and lists of averaged weights, under names such as `ema.shadow`."""
    # One container may be reached under several names, and should be stored once.
    by_identity = {id(part): (path, part) for path, part in _candidates(variables)}
    return {
        path: part
        for path, part in by_identity.values()
        if any(_has_weights_like(part, model) for model in models)
    }


def _candidates(variables: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each dict or list that is named like an average, with its dotted path.

    Only a name, a variable's or a class's, tells an average from any other copy of the model.
    """
    for name, thing in variables.items():
        if not (_means_an_average(name) or _means_an_average(type(thing).__name__)):
            continue
        attributes = getattr(thing, "__dict__", {})
        parts = {f"{name}.{key}": part for key, part in attributes.items()}
        for path, part in {name: thing, **parts}.items():
            is_other = not _WORDS_FOR_OTHER_TENSORS.isdisjoint(_words_of(path))
            is_a_modules_own = path.endswith(("._parameters", "._buffers"))
            if issubclass(type(part), (dict, list)) and not (is_other or is_a_modules_own):
                yield path, part


def _has_weights_like(container: Any, model: Any) -> bool:
    """Whether the container holds its own tensors, shaped like the model's trainable parameters."""
    items = list(container.values()) if isinstance(container, dict) else container
    if not items or not all(map(is_tensor, items)):
        return False
    from torch.nn.parameter import is_lazy

    trained = [weight for _, weight in model.named_parameters() if weight.requires_grad]
    if not trained or any(map(is_lazy, [*trained, *items])):
        return False
    is_the_models_own = any(item is trained[-1] for item in items)
    shapes = {item.shape for item in items}
    return not is_the_models_own and all(weight.shape in shapes for weight in trained)


@lru_cache(maxsize=4096)
def _means_an_average(name: str) -> bool:
    return not _WORDS_FOR_AN_AVERAGE.isdisjoint(_words_of(name))


@lru_cache(maxsize=4096)
def _words_of(name: str) -> frozenset[str]:
    return frozenset(in_snake_case(name).split("_"))


# Keeps the weights of the other epochs whose value a function may return.
#
# A function may return its best accuracy while the study's metric is the loss. What it returns is
# known only at its end, so its bytecode is asked what that is made of: a running best in a
# variable,
# or a logged key.

MOST_KEYS = 3  # each may cost a copy of the model


class Candidate(NamedTuple):
    value: float
    epoch: int
    is_a_variable: bool  # else it is a logged key
    weights: States


class OtherBests:
    def __init__(self) -> None:
        self.candidates: dict[str, Candidate] = {}
        self.reads_the_curve = False  # whether what is returned is made from earlier epochs
        self._frames: list[FrameType] = []
        self._lengths: dict[int, int] = {}  # of the lists that go into it, when first seen
        self._words: frozenset[str] = frozenset()  # that go into what is returned
        self._latest: dict[str, float | None] = {}  # each variable that may be a running best

    def begin_loop(self, frames: list[FrameType]) -> None:
        """Call this before the first epoch, or after resuming."""
        self._frames = frames
        self._words = self._words.union(*(returned_words(frame.f_code) for frame in frames))
        self.reads_the_curve |= not self._words.isdisjoint(["best", "history"])
        self._latest = dict(self._variables())

    def consider(
        self,
        epoch: int,
        logged: Mapping[str, float],
        lead_value: float | None,
        maximize: Mapping[str, bool],
        weights: Callable[[], States],
    ) -> None:
        """Keep this epoch's weights for each variable that has changed, and each key at its best.

        `logged` lacks the metric that `best.pt` follows anyway, whose best is `lead_value`.
        """
        improved = {}
        for name, value in self._variables():
            is_running = name in self._latest and value != self._latest[name]
            if is_running and value is not None and math.isfinite(value):
                self._latest[name], self.reads_the_curve = value, True
                self.candidates.pop(name, None)
                if lead_value is None or not stands_for(value, lead_value):
                    improved[name] = (value, True)
        for key, is_up in self._keys(logged, maximize).items():
            value, best = logged[key], self.candidates.get(key)
            is_better = best is None or (value > best.value if is_up else value < best.value)
            if math.isfinite(value) and is_better:
                improved[key] = (value, False)
        copy = copied(weights()) if improved else {}
        for name, (value, is_a_variable) in improved.items():
            self.candidates[name] = Candidate(value, epoch, is_a_variable, copy)

    def end_loop(self) -> None:
        self._frames = []

    def state_dict(self) -> dict[str, Any]:
        return {name: tuple(candidate) for name, candidate in self.candidates.items()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.candidates = {name: Candidate(*parts) for name, parts in saved.items()}

    def _variables(self) -> Iterator[tuple[str, float | None]]:
        """What goes into the returned value, such as `best`, `self.best` or `min(errors)`."""
        for frame in self._frames:
            words, variables = returned_words(frame.f_code), read_locals(frame)
            for name in words & variables.keys():
                path, value = f"{frame.f_code.co_name}.{name}", variables[name]
                yield path, self._as_a_number(value)
                if type(value) is not dict:
                    value = getattr(value, "__dict__", {}) if is_users_class(type(value)) else {}
                for key in words & value.keys():
                    yield f"{path}.{key}", self._as_a_number(value[key])

    def _as_a_number(self, value: Any) -> float | None:
        if type(value) is not list:
            return _number(value)
        self.reads_the_curve |= len(value) > self._lengths.setdefault(id(value), len(value))
        numbers = [number for item in value if (number := _number(item)) is not None]
        extremes = [choose for choose in (min, max) if choose.__name__ in self._words]
        return extremes[0](numbers) if numbers and len(extremes) == 1 else None

    def _keys(self, logged: Mapping[str, float], maximize: Mapping[str, bool]) -> dict[str, bool]:
        """The logged keys that may be returned, each with whether higher is better."""
        if self._words.isdisjoint(["best", "history", "min", "max"]):
            return {}
        keys = [key for key in logged if not key.startswith("train")]
        named = [key for key in keys if {key, key.rpartition("/")[2]} & self._words]
        directions = {
            key: maximize.get(key, higher_is_better_by_name(key)) for key in named[:MOST_KEYS]
        }
        by_the_code = "min" not in self._words  # for a name that tells nothing
        return {key: by_the_code if up is None else up for key, up in directions.items()}


def stands_for(returned: float, logged: float) -> bool:
    """Whether a returned value is a logged one: as it is, turned round, or in per cent."""
    forms = (logged, -logged, 1 - logged, 100 * logged, 100 - logged, logged / 100)
    return any(math.isclose(returned, form, rel_tol=1e-6) for form in forms)


def _number(value: Any) -> float | None:
    kind = type(value)  # not isinstance, which would touch a value that was lost on resuming
    if kind is not bool and issubclass(kind, Real):
        return float(value)
    is_a_scalar = kind.__module__.startswith("torch") and is_tensor(value) and value.numel() == 1
    return float(value.item()) if is_a_scalar else None
