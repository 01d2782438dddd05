"""What a search is run on: a space, and a way to train a point of it.

    problem = of_task(TASKS["spirals_cosine"])
    point = problem.baseline("fair", seed=0)
    problem.true_value(point, seed=0)

The recorded curves of `tables` and `lora` are problems too. Lower values are better in all.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import optuna

import trialwatch
from benchmarks.arena.training import INT_SETTINGS, Task, Training
from trialwatch._config import study_file
from trialwatch._core.seeds import derive_seed

Point = dict[str, Any]
Space = dict[str, Any]  # in the study file's forms
Seed = int | list[int]

N_NEW_SEEDS = 5  # under which a winner is trained for its true value

# A baseline of each quality is the best of this many random points.
BASELINE_DRAWS = {"poor": 1, "fair": 5, "good": 25}

DIGITS_STUDY = Path(__file__).parents[1] / "studies" / "digits.yaml"
DIGITS_EPOCHS = 20


@dataclass(frozen=True, kw_only=True)
class Problem:
    """A space, and the learning curve of each of its points."""

    space: Space
    # From a point and a seed, the value after each epoch. It trains only as far as it is read.
    curve: Callable[[Point, Seed], Iterator[float]]
    epochs: float  # of one training; the mean, where lengths differ
    worst: float  # the value of a training that learns nothing, or diverges at once
    announces_length: bool = True  # whether a search is told how long each training will be
    is_recorded: bool = False  # whether the curves are replayed, so that a seed changes nothing
    grid: tuple[Point, ...] = ()  # if the space is finite, the points that can be trained

    def train(self, run: trialwatch.Run) -> None:
        """The training function, as a study file names one."""
        if self.is_missing(run.params):
            raise optuna.TrialPruned("nobody recorded this point")
        values = self.curve(run.params, run.seed)
        if self.announces_length:
            for _ in run.epochs(int(self.epochs)):
                run.log("val", loss=next(values))
        else:
            for value in values:
                run.log("val", loss=value)
                run.end_epoch()

    def is_missing(self, point: Point) -> bool:
        """Whether a grid lacks this point. Every search then sees a trial that gave up at once."""
        return bool(self.grid) and dict(point) not in self.grid

    def is_last(self, epoch: int) -> bool:
        """Whether a search knows that a training ends with this epoch, which counts from 0."""
        return self.announces_length and epoch + 1 == self.epochs

    def value(self, point: Point, seed: Seed) -> float:
        """The lowest value of one whole training."""
        return lowest(self.curve(point, seed))

    def true_value(self, point: Point, seed: int) -> float:
        """What a user gets from a point: its median value under seeds that no search has used.

        It is at most `worst`, so that one winner which diverges cannot decide a mean.
        """
        n_seeds = 1 if self.is_recorded else N_NEW_SEEDS
        values = [self.value(point, [seed, 1, new]) for new in range(n_seeds)]
        return min(float(np.median(values)), self.worst)

    def baseline(self, quality: str, seed: int) -> Point:
        """The config that a user might start from: the best of a few random points."""
        random = np.random.default_rng(seed)
        points = [self._random_point(random) for _ in range(BASELINE_DRAWS[quality])]
        return min(points, key=lambda point: self.value(point, [seed, 0]))

    def _random_point(self, random: np.random.Generator) -> Point:
        if self.grid:
            return self.grid[random.integers(len(self.grid))]
        return {name: _draw(form, random) for name, form in self.space.items()}


def lowest(values: Iterable[float]) -> float:
    """The lowest value of a curve, up to where it diverges. It is infinite if there is none."""
    best = math.inf
    for value in values:
        if not math.isfinite(value):
            break
        best = min(best, value)
    return best


def is_whole(form: dict[str, Any]) -> bool:
    """Whether a range is one of whole numbers."""
    return isinstance(form["low"], int)


def _draw(form: Any, random: np.random.Generator) -> Any:
    if isinstance(form, list):
        return form[random.integers(len(form))]
    low, high = form["low"], form["high"]
    share = random.random()
    value = low * (high / low) ** share if form.get("log") else low + (high - low) * share
    if not is_whole(form):
        return value
    step = form.get("step", 1)
    return low + step * round((value - low) / step)


def of_task(task: Task) -> Problem:
    """One of the arena's tasks."""

    def curve(point: Point, seed: Seed) -> Iterator[float]:
        training = Training(task, point, seed)
        for _ in range(task.epochs):
            yield training.epoch()

    untrained = Training(task, {"lr": 0}, seed=0).epoch()
    return Problem(space=task.space, curve=curve, epochs=task.epochs, worst=untrained)


def similar_to(task: Task) -> Problem:
    """A good source for a warm start: a shorter training on less data, on another scale."""
    samples = task.fixed.get("samples", INT_SETTINGS["samples"])
    fixed = task.fixed | {"samples": samples * 3 // 4}
    smaller = of_task(replace(task, epochs=task.epochs * 2 // 3, fixed=fixed))

    def rescaled(value: float) -> float:
        return 10 * value + 3

    def curve(point: Point, seed: Seed) -> Iterator[float]:
        return map(rescaled, smaller.curve(point, seed))

    return replace(smaller, curve=curve, worst=rescaled(smaller.worst))


def opposite_of(task: Task) -> Problem:
    """A misleading source for a warm start: the similar task, with every range turned round."""
    similar = similar_to(task)

    def curve(point: Point, seed: Seed) -> Iterator[float]:
        mirrored = {name: _mirror(task.space[name], value) for name, value in point.items()}
        return similar.curve(mirrored, seed)

    return replace(similar, curve=curve)


def _mirror(form: Any, value: Any) -> Any:
    """The value that is as far from one end of a range or list as `value` is from the other."""
    if isinstance(form, list):
        return form[-1 - form.index(value)]
    low, high = form["low"], form["high"]
    mirrored = low * high / value if form.get("log") else low + high - value
    return round(mirrored) if is_whole(form) else mirrored


def of_digits() -> Problem:
    """The training of examples/digits.py, in the space of studies/digits.yaml."""
    import torch  # which takes seconds, and no other problem needs
    from torch.nn.functional import cross_entropy

    from examples import digits

    def curve(point: Point, seed: Seed) -> Iterator[float]:
        torch.manual_seed(derive_seed(seed))
        model = digits.make_model(point["width"], point["dropout"])
        optimizer = torch.optim.AdamW(
            model.parameters(), lr=point["lr"], weight_decay=point["weight_decay"]
        )
        for _ in range(DIGITS_EPOCHS):
            model.train()
            for x, y in digits.train_loader:
                optimizer.zero_grad()
                cross_entropy(model(x), y).backward()
                optimizer.step()
            model.eval()
            yield cross_entropy(model(digits.x_val), digits.y_val).item()

    space = study_file.load(DIGITS_STUDY).settings.space
    return Problem(space=space, curve=curve, epochs=DIGITS_EPOCHS, worst=math.log(10))
