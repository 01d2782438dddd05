"""The arena's tasks. They cover constant, cosine, step and warm-up schedules, divergence,
overfitting, a noisy error rate, and choices.

The digits are the UCI handwritten digits (E. Alpaydin and C. Kaynak), from scikit-learn. The other
data are generated.
"""

from typing import Any

import numpy as np
from sklearn import datasets, decomposition

from benchmarks.arena.training import WIDTH, Task

Dataset = tuple[np.ndarray, np.ndarray]


def log(low: float, high: float) -> dict[str, Any]:
    return {"low": low, "high": high, "log": True}


def linear(low: float, high: float) -> dict[str, Any]:
    return {"low": low, "high": high}


def digits() -> Dataset:
    images, labels = datasets.load_digits(return_X_y=True)
    x = decomposition.PCA(WIDTH, random_state=0).fit_transform(images)
    order = np.random.default_rng(0).permutation(len(x))
    return x[order], labels[order]


def spirals() -> Dataset:
    random = np.random.default_rng(0)
    arm = random.integers(5, size=20000)
    radius = random.uniform(0.1, 1, 20000)
    angle = 5 * radius + 2 * np.pi * arm / 5 + random.normal(0, 0.2, 20000)
    return np.c_[radius * np.cos(angle), radius * np.sin(angle)], arm


def friedman() -> Dataset:
    return datasets.make_friedman1(20000, 16, noise=0.5, random_state=0)


def teacher() -> Dataset:
    """Classes that are sampled from the output of a random network."""
    random = np.random.default_rng(0)
    x = random.normal(size=(40000, 12))
    hidden = np.tanh(x @ random.normal(0, 0.4, (12, 24)))
    hidden = np.tanh(hidden @ random.normal(0, 0.4, (24, 24)))
    logits = hidden @ random.normal(size=(24, 8))
    return x, (1.5 * logits + random.gumbel(size=logits.shape)).argmax(1)


def noisy_clusters() -> Dataset:
    return datasets.make_classification(
        1500, 24, n_informative=8, n_classes=4, flip_y=0.15, class_sep=1.5, random_state=0
    )


ADAM = {"lr": log(1e-4, 0.3), "weight_decay": log(1e-4, 3.0), "one_minus_momentum": log(0.01, 0.9)}
SGD = {"lr": log(1e-4, 3.0), "weight_decay": log(1e-6, 0.1), "one_minus_momentum": log(0.005, 1.0)}
SIZES = {"batch": log(16, 128), "width": log(6, 32)}

# The search was developed on these.
TASKS = {
    "digits_constant": Task(
        digits,
        {
            "lr": log(1e-4, 0.1),
            "weight_decay": log(1e-5, 1.0),
            "dropout": linear(0.0, 0.5),
            "width": linear(6, 32),
        },
        epochs=20,
    ),
    "digits_error": Task(
        digits,
        {
            **SGD,
            "dropout": linear(0.0, 0.5),
            "input_noise": linear(0.0, 1.5),
            "smoothing": linear(0.0, 0.3),
        },
        epochs=24,
        fixed={"adam": 0, "schedule": "steps"},
        metric="error",
    ),
    "spirals_cosine": Task(
        spirals,
        {**ADAM, **SIZES, "init": log(0.1, 4.0), "one_minus_beta2": log(1e-4, 0.3)},
        epochs=30,
        fixed={"schedule": "cosine"},
    ),
    "friedman_sgd": Task(
        friedman,
        {**SGD, **SIZES, "clip": log(0.05, 20.0), "init": log(0.1, 3.0)},
        epochs=30,
        fixed={"adam": 0, "schedule": "cosine"},
    ),
    "teacher_warmup": Task(
        teacher,
        {
            **ADAM,
            "warmup": linear(0.0, 0.4),
            "dropout": linear(0.0, 0.3),
            "batch": [16, 32, 64, 128],
            "optimizer": ["adam", "sgd"],
        },
        epochs=30,
        fixed={"schedule": "linear"},
        n_val=512,
    ),
    "clusters_overfit": Task(
        noisy_clusters,
        {
            **ADAM,
            "dropout": linear(0.0, 0.6),
            "input_noise": linear(0.0, 1.0),
            "width": log(6, 32),
            "schedule": ["constant", "cosine"],
        },
        epochs=30,
    ),
}


def checkers() -> Dataset:
    x = np.random.default_rng(1).uniform(0, 3, (20000, 2))
    return x, np.floor(x).sum(1).astype(int) % 2


def waves() -> Dataset:
    random = np.random.default_rng(2)
    x = random.normal(size=(20000, 6))
    return x, np.sin(2 * x[:, 0]) * x[:, 1] + np.abs(x[:, 2]) + random.normal(0, 0.1, 20000)


def few_samples() -> Dataset:
    random = np.random.default_rng(3)
    x = random.normal(size=(1100, 28))
    return x, x[:, :4] @ [1, -1, 0.5, 2] + x[:, 4] * x[:, 5] + random.normal(0, 0.5, 1100)


def shells() -> Dataset:
    return datasets.make_gaussian_quantiles(
        n_samples=20000, n_features=8, n_classes=5, random_state=4
    )


def parity() -> Dataset:
    random = np.random.default_rng(5)
    bits = random.integers(2, size=(20000, 10))
    return bits + random.normal(0, 0.2, bits.shape), bits[:, :3].sum(1) % 2


def stripes() -> Dataset:
    """Three classes in curved stripes, with a tenth of the labels drawn at random."""
    random = np.random.default_rng(6)
    x = random.normal(size=(30000, 5))
    labels = np.floor(1.2 * x[:, 0] + 0.6 * x[:, 1] ** 2).astype(int) % 3
    is_random = random.random(30000) < 0.1
    return x, np.where(is_random, random.integers(3, size=30000), labels)


def ridges() -> Dataset:
    """A sum of bumps along random directions, with heavy-tailed noise."""
    random = np.random.default_rng(7)
    x = random.normal(size=(8000, 10))
    bumps = np.exp(-np.square(x @ random.normal(0, 0.4, (10, 4))))
    return x, bumps @ [2, -1.5, 1, 1] + 0.15 * random.standard_t(4, 8000)


def prototypes() -> Dataset:
    """Six classes, each of which is five overlapping clouds. There are few enough to overfit."""
    random = np.random.default_rng(8)
    centers = random.normal(size=(30, 14))
    cloud = random.integers(30, size=2000)
    return centers[cloud] + random.normal(0, 1.0, (2000, 14)), cloud % 6


WIDE_ADAM = {"lr": log(1e-5, 1.0), "weight_decay": log(1e-5, 1.0)}
MOMENTUM = {"one_minus_momentum": log(0.01, 1.0)}

# No constant of the search was chosen on these.
UNSEEN_TASKS = {
    "checkers": Task(
        checkers,
        {**WIDE_ADAM, **MOMENTUM, "init": log(0.2, 8.0), "width": linear(4, 32)},
        epochs=40,
        fixed={"schedule": "steps"},
    ),
    "waves": Task(
        waves,
        {
            "lr": log(1e-3, 1.0),
            "batch": [8, 16, 32, 64, 128],
            "clip": log(0.1, 100.0),
            "warmup": linear(0.0, 0.5),
            **MOMENTUM,
        },
        epochs=25,
        fixed={"adam": 0, "schedule": "linear"},
    ),
    "few_samples": Task(
        few_samples,
        {
            **WIDE_ADAM,
            "dropout": linear(0.0, 0.7),
            "input_noise": log(0.01, 1.0),
            "init": log(0.05, 3.0),
            "width": log(4, 32),
        },
        epochs=20,
    ),
    "shells": Task(
        shells,
        {
            **WIDE_ADAM,
            "batch": log(8, 128),
            "smoothing": linear(0.0, 0.4),
            "optimizer": ["sgd", "adam"],
            "schedule": ["constant", "cosine", "steps"],
        },
        epochs=15,
        metric="error",
    ),
    "parity": Task(
        parity,
        {
            **WIDE_ADAM,
            **MOMENTUM,
            "init": log(0.05, 5.0),
            "batch": log(16, 128),
            "dropout": linear(0.0, 0.4),
            "one_minus_beta2": log(1e-4, 0.5),
        },
        epochs=20,
        fixed={"schedule": "cosine"},
    ),
    # These three are short and noisy, as many fine-tunings are.
    "stripes": Task(
        stripes,
        {
            "lr": log(1e-4, 0.3),
            "weight_decay": log(1e-4, 1.0),
            "dropout": linear(0.0, 0.3),
            "batch": [8, 16, 32, 64],
        },
        epochs=3,
        fixed={"samples": 3072},
        metric="error",
        n_val=256,
    ),
    "ridges": Task(
        ridges,
        {
            "lr": log(3e-4, 1.0),
            "weight_decay": log(1e-6, 0.03),
            "one_minus_momentum": log(0.02, 1.0),
            "batch": log(8, 128),
            "clip": log(0.1, 30.0),
            "init": log(0.2, 3.0),
            "dropout": linear(0.0, 0.3),
        },
        epochs=5,
        fixed={"samples": 2048, "adam": 0, "schedule": "linear", "warmup": 0.3},
        n_val=256,
    ),
    "prototypes": Task(
        prototypes,
        {
            **WIDE_ADAM,
            **MOMENTUM,
            "one_minus_beta2": log(1e-4, 0.3),
            "dropout": linear(0.0, 0.5),
            "input_noise": linear(0.0, 1.0),
            "smoothing": linear(0.0, 0.3),
            "clip": log(0.1, 30.0),
            "batch": log(16, 128),
            "width": log(8, 32),
            "init": log(0.1, 3.0),
            "schedule": ["constant", "cosine", "steps"],
        },
        epochs=10,
        fixed={"samples": 1024},
        metric="error",
        n_val=256,
    ),
}
