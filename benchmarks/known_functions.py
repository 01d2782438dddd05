"""Trainings whose importances are known, for `benchmarks.importances`.

Each is a formula for the loss at the end of training, and one for the curve that leads there.
The estimator's constants were chosen on TUNING, and HELD_OUT is for measuring it.
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np

Point = SimpleNamespace
N_TRUTH_POINTS = 3000

UNIT = {"low": 0.0, "high": 1.0}
LR = {"low": 1e-4, "high": 1e-1, "log": True}
WIDTH = {"low": 16, "high": 256, "step": 16}
ABC = {"a": UNIT, "b": UNIT, "c": UNIT}
KINDS = {"a": UNIT, "b": UNIT, "kind": ["p", "q", "r"]}
NETWORK = {"junk": UNIT, "lr": LR, "width": WIDTH, "act": ["relu", "tanh", "gelu"]}
OPTIMIZERS = {"lr": LR, "opt": ["adam", "sgd"], "momentum": UNIT | {"when": {"opt": "sgd"}}}


def falling(p: Point, end: float, epoch: int) -> float:
    """All curves are parallel."""
    return end + 1 / (epoch + 1)


def fanning(p: Point, end: float, epoch: int) -> float:
    """All curves start from one loss, and part as they near their ends."""
    return end + (4 - end) * math.exp(-0.45 * (epoch + 1))


@dataclass(frozen=True)
class Function:
    space: dict[str, Any]
    end: Callable[[Point], float] | None  # NaN where it diverges. None if only noise varies.
    curve: Callable[[Point, float, int], float] = falling
    epochs: int = 10
    seed_noise: float = 0.0  # the standard deviation of a whole curve's offset
    epoch_noise: float = 0.0  # and that of each report
    fails: Callable[[Point], bool] = lambda p: False
    crash_rate: float = 0.0  # of failures that no parameter causes
    cost: Callable[[Point], float] | None = None  # a second objective, or a constrained key
    is_plain_optuna: bool = False
    settings: dict[str, Any] = field(default_factory=dict)  # more keys of the study file

    def losses(self, p: Point) -> list[float]:
        """The curve without noise."""
        end = self.end(p) if self.end else 1.0
        return [self.curve(p, end, epoch) for epoch in range(self.epochs)]

    def reports(self, p: Point, seed: int) -> list[float]:
        """What one training reports."""
        noise = random.Random(seed)
        if self.fails(p) or noise.random() < self.crash_rate:
            raise RuntimeError("the training failed")
        offset = noise.gauss(0, self.seed_noise)
        return [loss + offset + noise.gauss(0, self.epoch_noise) for loss in self.losses(p)]

    def value(self, p: Point) -> float:
        losses = self.losses(p)
        if self.fails(p) or not all(loss < 1e4 for loss in losses):
            return math.nan
        rule = self.settings.get("value", "best")
        if rule == "best":
            return min(losses)
        return losses[-1] if rule == "last" else float(np.mean(losses[-rule["last"] :]))

    def truth(self) -> list[dict[str, float] | None]:
        """The true shares for each objective."""
        first = true_shares(self.space, self.value) if self.end else None
        if isinstance(self.settings.get("metric"), list):
            return [first, true_shares(self.space, self.cost)]
        return [first]


def true_shares(space: dict[str, Any], value: Callable[[Point], float]) -> dict[str, float]:
    """Sobol's total effects by Jansen's formula, as shares. NaN counts as the docs say it does."""
    generator = random.Random(0)
    table = []
    for _ in range(N_TRUTH_POINTS):
        point = {name: _draw(form, generator) for name, form in space.items()}
        changed = [point | {name: _draw(form, generator)} for name, form in space.items()]
        table.append([value(Point(**each)) for each in [point, *changed]])
    values = np.array(table)
    values[np.isnan(values)] = 2 * np.nanmax(values) - np.nanmin(values)
    effects = np.square(values[:, 1:] - values[:, :1]).mean(axis=0)
    return dict(zip(space, (effects / effects.sum()).tolist(), strict=True))


def _draw(form: Any, generator: random.Random) -> Any:
    if isinstance(form, list):
        return generator.choice(form)
    if "step" in form:
        return generator.randrange(form["low"], form["high"] + 1, form["step"])
    if form.get("log"):
        return math.exp(generator.uniform(math.log(form["low"]), math.log(form["high"])))
    return generator.uniform(form["low"], form["high"])


def speed(p: Point) -> float:
    """The learning rate's place in its range, from 0 to 1."""
    return (math.log10(p.lr) + 4) / 3


def size(p: Point) -> float:
    return (p.width - 16) / 240


def _slow_start(p: Point, end: float, epoch: int) -> float:
    return end + 2 * math.exp(-(0.35 + 1.2 * speed(p)) * (epoch + 1))


def _plateau(p: Point, end: float, epoch: int) -> float:
    """Nothing is learnt until a warm-up of up to six epochs is over."""
    return end + (2 - end) / (1 + math.exp(2 * (epoch - 6 * p.c)))


def _overfitting(p: Point, end: float, epoch: int) -> float:
    return end + 1 / (epoch + 1) + 0.1 * p.b * max(0, epoch - 3)


def _noisy_descent(p: Point, end: float, epoch: int) -> float:
    """SGD on a quadratic: a high rate is quick, and stays on a higher floor of noise."""
    left = sum(math.exp(-p.lr * curvature * (epoch + 1)) for curvature in (30, 300, 3000))
    return end + 0.4 * left + 6 * p.lr


TWO_OBJECTIVES = {"metric": ["loss", "cost"], "direction": ["min", "min"]}

TUNING = {
    "slow start": Function(NETWORK, lambda p: 0.5 - 0.3 * size(p), _slow_start, epochs=20),
    "divergence": Function(NETWORK, lambda p: math.nan if p.lr > 0.01 else 0.3 + 0.01 * p.junk),
    "one choice": Function(KINDS, lambda p: "pqr".index(p.kind)),
    "a or b": Function(KINDS, lambda p: p.a if p.kind == "p" else p.b),
    "one range": Function(ABC, lambda p: (p.a - 0.3) ** 2, fanning),
    "unequal bowls": Function(KINDS, lambda p: 3 * (p.a - 0.3) ** 2 + (p.b - 0.3) ** 2),
    "unequal slopes": Function(ABC, lambda p: p.a + 0.7 * p.b + 0.2 * p.c, fanning),
    "product": Function(ABC, lambda p: 4 * (p.a - 0.5) * (p.b - 0.5)),
    "conditional": Function(
        OPTIMIZERS, lambda p: 0.5 * speed(p) + (1.2 - p.momentum if p.opt == "sgd" else 0.4)
    ),
    "noise": Function(NETWORK, None, seed_noise=0.1, epoch_noise=0.03),
    "noisy curves": Function(
        NETWORK,
        lambda p: 2 * (speed(p) - 0.6) ** 2 + 0.3 * size(p),
        fanning,
        seed_noise=0.03,
        epoch_noise=0.03,
    ),
    "crossing": Function(
        ABC, lambda p: 0.5 * p.a + 0.2 * p.b, lambda p, end, t: end + (2.5 - 2 * p.a) * 0.6**t
    ),
    "plateau": Function(ABC, lambda p: 0.6 * p.a + 0.3 * p.b, _plateau, epochs=12),
    "failing region": Function(NETWORK, lambda p: speed(p), fails=lambda p: p.width > 192),
    "crashes": Function(ABC, lambda p: p.a + 0.3 * p.b, crash_rate=0.1),
    "two objectives": Function(
        ABC, lambda p: (p.a - 0.6) ** 2, cost=lambda p: p.b + 0.5 * p.a, settings=TWO_OBJECTIVES
    ),
    "plain Optuna": Function(KINDS, lambda p: p.a + 0.4 * (p.kind == "q"), is_plain_optuna=True),
    "cliff": Function(ABC, lambda p: 1 / (1 + math.exp(25 * (0.75 - p.a))) + 0.4 * p.b, fanning),
    "slow start, two causes": Function(
        NETWORK,
        lambda p: 0.2 * p.junk + 0.15 * (p.act == "tanh"),
        lambda p, end, t: end + (1 + size(p)) * math.exp(-(0.4 + speed(p)) * t),
        epochs=16,
    ),
    "diverging corner": Function(ABC, lambda p: math.nan if p.a + p.b > 1.3 else 0.5 * p.c),
}

HELD_OUT = {
    "one log range": Function(NETWORK, lambda p: abs(speed(p) - 0.55), fanning),
    "only parameter": Function({"lr": LR}, lambda p: (speed(p) - 0.4) ** 2),
    "six weights": Function(
        dict.fromkeys("abcdef", UNIT),
        lambda p: 0.1 * p.a + p.b + 2 * (p.d - 0.4) ** 2 + 0.3 * p.f,
        fanning,
    ),
    "valley": Function(ABC, lambda p: (p.a - p.c) ** 2 + 0.1 * p.b),
    "wave": Function(ABC, lambda p: 0.3 * math.sin(7 * p.b) + 0.5 * p.c, fanning),
    "larger of two": Function(ABC, lambda p: max(p.b, 0.8 * p.c)),
    "two choices": Function(
        {"norm": ["batch", "layer", "none"], "batch": [16, 32, 64, 128], "a": UNIT},
        lambda p: 0.6 * (p.norm == "none") + 0.1 * math.log2(p.batch),
        fanning,
    ),
    "choice moves optimum": Function(
        OPTIMIZERS, lambda p: 2 * (speed(p) - (0.8 if p.opt == "sgd" else 0.3)) ** 2
    ),
    "two branches": Function(
        {
            "model": ["cnn", "mlp"],
            "a": UNIT | {"when": {"model": "cnn"}},
            "b": UNIT | {"when": {"model": "mlp"}},
            "c": UNIT,
        },
        lambda p: (p.a if p.model == "cnn" else 0.3 + 0.3 * p.b) + 0.2 * p.c,
        fanning,
    ),
    "noise in epochs": Function(KINDS, None, fanning, epoch_noise=0.1),
    "noise in seeds": Function({"a": UNIT, "lr": LR}, None, seed_noise=0.2),
    "noise, unequal speeds": Function(NETWORK, None, _slow_start, epochs=24, seed_noise=0.05),
    "loud noise": Function(ABC, lambda p: p.c + 0.4 * p.a, seed_noise=0.1, epoch_noise=0.08),
    "slow start, other result": Function(
        ABC,
        lambda p: 0.3 * p.a + 0.8 * (p.b - 0.5) ** 2,
        lambda p, end, t: end + 1.5 / (1 + (0.2 + 2 * p.c) * t) ** 3,
        epochs=20,
    ),
    "noisy descent": Function(
        NETWORK, lambda p: 0.6 - 0.4 * size(p), _noisy_descent, epochs=16, epoch_noise=0.01
    ),
    "large models start badly": Function(
        NETWORK,
        lambda p: 0.7 - 0.4 * size(p) + 0.2 * speed(p),
        lambda p, end, t: end + (0.3 + 2 * size(p)) * 0.65**t,
        epochs=14,
    ),
    "overfitting, last 3": Function(
        ABC, lambda p: 0.3 * p.a, _overfitting, settings={"value": {"last": 3}}
    ),
    "late divergence": Function(
        NETWORK,
        lambda p: 1 - 0.5 * size(p),
        lambda p, end, t: math.nan if speed(p) > 0.75 and t > 0 else fanning(p, end, t),
    ),
    "divergence of large models": Function(
        NETWORK, lambda p: math.nan if speed(p) + 0.4 * size(p) > 1 else 1 - 0.5 * speed(p), fanning
    ),
    "explosion": Function(
        NETWORK, lambda p: 10 ** (12 * speed(p)) if speed(p) > 0.7 else 0.4 + 0.2 * p.junk
    ),
    "failing choice": Function(KINDS, lambda p: p.a + 0.5 * p.b, fails=lambda p: p.kind == "r"),
    "rare crashes": Function(NETWORK, lambda p: size(p), fanning, crash_rate=0.05),
    "maximize": Function(
        NETWORK,
        lambda p: (speed(p) - 0.7) ** 2 + 0.25 * (p.act == "relu"),
        fanning,
        settings={"direction": "max"},
    ),
    "loss and latency": Function(
        NETWORK,
        lambda p: 1 - 0.4 * size(p) + (speed(p) - 0.5) ** 2,
        fanning,
        cost=lambda p: size(p) * (2 if p.act == "gelu" else 1),
        settings=TWO_OBJECTIVES,
    ),
    "constraint": Function(
        ABC,
        lambda p: 1 - p.a + 0.6 * p.b,
        cost=lambda p: p.a,
        settings={"constraints": {"cost": {"max": 0.7}}},
    ),
    "plain Optuna, conditional": Function(
        OPTIMIZERS,
        lambda p: (speed(p) - 0.5) ** 2 + (0.6 * p.momentum if p.opt == "sgd" else 0.2),
        fanning,
        is_plain_optuna=True,
    ),
    "baseline outside": Function(
        ABC,
        lambda p: p.a + 0.5 * p.b**2,
        settings={"baseline": {"a": 0.5, "b": 3.0, "c": 0.5}},
    ),
    "baseline unlisted": Function(
        KINDS,
        lambda p: p.b + {"p": 0, "q": 0.1, "r": 0.2, "mine": 3}[p.kind],
        settings={"baseline": {"a": 0.9, "b": 0.5, "kind": "mine"}},
    ),
}
