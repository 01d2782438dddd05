"""Trains the network of `mlp.c` on a task, an epoch at a time."""

import ctypes
import functools
import hashlib
import math
import os
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

CACHE = Path(__file__).with_name(".cache")  # the compiled network, and the generated data
COMPILER_FLAGS = (
    "-O3 -march=native -fno-math-errno -fno-trapping-math -fassociative-math -fno-signed-zeros "
    "-shared -fPIC"
)

# As in mlp.c: three square layers, and the fields of its `Settings`, in order, with their defaults.
WIDTH = 32
N_WEIGHTS = 3 * (WIDTH * WIDTH + WIDTH)
FLOAT_SETTINGS = {
    "lr": 0.01,
    "momentum": 0.9,
    "beta2": 0.999,
    "weight_decay": 0,
    "dropout": 0,
    "input_noise": 0,
    "smoothing": 0,
    "clip": 0,
}
INT_SETTINGS = {
    "adam": 1,
    "batch": 32,
    "width": WIDTH,
    "outputs": 0,
    "regression": 0,
    "samples": 512,  # in an epoch
}

# The factor on the learning rate, by the fraction of the training that is done.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
    "steps": lambda done: 1.0 if done <= 0.5 else 0.1 if done <= 0.75 else 0.01,
}


class Examples(NamedTuple):
    inputs: np.ndarray
    targets: np.ndarray


class Data(NamedTuple):
    train: Examples
    val: Examples
    settings: dict[str, int]  # that follow from the targets


@dataclass(eq=False)
class Task:
    """A data set, with what to search and for how long to train."""

    make: Callable[[], tuple[np.ndarray, np.ndarray]]  # whole-number targets are classes
    space: dict[str, Any]  # in the study file's forms
    epochs: int
    fixed: dict[str, Any] = field(default_factory=dict)  # settings that are not searched
    metric: str = "loss"  # or "error"
    n_val: int = 384  # a multiple of 128. As many again are held out, and never used.

    @functools.cached_property
    def data(self) -> Data:
        """The examples, standardized, split, and padded to the network's width."""
        path = CACHE / f"{self.make.__name__}.npz"
        _make_once(path, lambda scratch: np.savez(scratch, *self.make()))
        inputs, targets = np.load(path).values()

        is_regression = targets.dtype.kind == "f"
        targets = targets.reshape(len(targets), -1)
        if is_regression:
            targets = (targets - targets.mean(0)) / targets.std(0)
        n_outputs = targets.shape[1] if is_regression else int(targets.max()) + 1
        inputs = _padded((inputs - inputs.mean(0)) / inputs.std())
        targets = _padded(targets)
        return Data(
            train=Examples(inputs[2 * self.n_val :], targets[2 * self.n_val :]),
            val=Examples(inputs[: self.n_val], targets[: self.n_val]),
            settings={"regression": int(is_regression), "outputs": n_outputs},
        )


class _Settings(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_float) for name in FLOAT_SETTINGS),
        *((name, ctypes.c_int32) for name in INT_SETTINGS),
    ]


class Training:
    """One training of a task. Besides mlp.c's settings, `params` may have `one_minus_momentum`,
    `one_minus_beta2`, `optimizer`, `init` (the first weights' scale), `schedule` and `warmup`.
    """

    def __init__(self, task: Task, params: dict[str, Any], seed: Any) -> None:
        self.task = task
        given = task.fixed | task.data.settings | params
        for name in ("momentum", "beta2"):
            if f"one_minus_{name}" in given:
                given[name] = 1 - given[f"one_minus_{name}"]
        if "optimizer" in given:
            given["adam"] = int(given["optimizer"] == "adam")
        defaults = FLOAT_SETTINGS | INT_SETTINGS
        self._settings = _Settings(**{name: given.get(name, defaults[name]) for name in defaults})
        self._schedule = SCHEDULES[given.get("schedule", "constant")]
        self._warmup = given.get("warmup", 0)

        random = np.random.default_rng(seed)
        self._state = np.zeros(3 * N_WEIGHTS, "f4")  # the weights, and the optimizer's two moments
        layers = self._state[:N_WEIGHTS].reshape(3, -1)
        std = given.get("init", 1) / WIDTH**0.5
        layers[:, : WIDTH * WIDTH] = random.normal(0, std, (3, WIDTH * WIDTH))
        self._counters = np.array([random.integers(2**32), 0], "u4")  # of draws, and of steps
        self._epochs_done = 0

    def epoch(self) -> float:
        """Train an epoch, and return the task's metric on the validation set."""
        network, train = _network(), self.task.data.train
        mode = network.flush_subnormals(0)
        network.train(
            ctypes.byref(self._settings),
            *map(_pointer, (self._state, self._counters, train.inputs, train.targets)),
            len(train.inputs),
            ctypes.c_float(self._rate_factor(self._epochs_done + 1e-9)),
            ctypes.c_float(self._rate_factor(self._epochs_done + 1)),
        )
        self._epochs_done += 1
        value = self._validate()
        network.flush_subnormals(mode)
        return value

    def _rate_factor(self, epochs: float) -> float:
        done = epochs / self.task.epochs
        if done < self._warmup:
            return float(done / self._warmup)
        return self._schedule((done - self._warmup) / (1 - self._warmup))

    def _validate(self) -> float:
        val = self.task.data.val
        result = np.zeros(2, "f4")
        _network().evaluate(
            ctypes.byref(self._settings),
            *map(_pointer, (self._state, val.inputs, val.targets)),
            len(val.inputs),
            _pointer(result),
        )
        loss, error = result
        if not np.isfinite(loss):
            return math.nan
        return float(error if self.task.metric == "error" else loss)


@functools.cache
def _network() -> ctypes.CDLL:
    source = Path(__file__).with_name("mlp.c")
    built = CACHE / f"mlp-{hashlib.sha1(source.read_bytes()).hexdigest()[:8]}.so"

    def compile_to(output: Path) -> None:
        subprocess.run(["cc", *COMPILER_FLAGS.split(), source, "-o", output, "-lm"], check=True)

    _make_once(built, compile_to)
    return ctypes.CDLL(str(built))


def _make_once(path: Path, write: Callable[[Path], None]) -> None:
    """Write a file if it is missing. Several processes may do so at the same time."""
    if not path.exists():
        CACHE.mkdir(exist_ok=True)
        scratch = path.with_name(f"{os.getpid()}-{path.name}")
        write(scratch)
        scratch.replace(path)


def _padded(columns: np.ndarray) -> np.ndarray:
    return np.pad(columns, ((0, 0), (0, WIDTH - columns.shape[1]))).astype("f4")


def _pointer(array: np.ndarray) -> ctypes.c_void_p:
    return ctypes.c_void_p(array.ctypes.data)
