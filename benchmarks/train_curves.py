"""Trains tables of learning curves whose early epochs mislead, for `benchmarks.pruning`.

    python -m benchmarks.train_curves FOLDER

Each table is 500 small networks on scikit-learn's digits under SGD, trained side by side.
"""

import math
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import load_digits
from torch import Tensor
from torch.nn.functional import cross_entropy

NETWORKS, EPOCHS, WIDTH, BATCH = 500, 50, 24, 50
RANGES = {
    "lr": (1e-3, 3.0),
    "one_minus_momentum": (0.02, 1.0),
    "weight_decay": (1e-6, 3e-2),
    "input_noise": (0.01, 0.6),
    "init_scale": (0.03, 3.0),
}


def warm_up(epoch: float) -> float:
    if epoch < 10:
        return (epoch + 0.1) / 10
    return (1 + math.cos(math.pi * (epoch - 10) / (EPOCHS - 10))) / 2


# The schedule, the training samples, the share of wrong labels, and whether to score by error rate.
TABLES: dict[str, tuple[Callable[[float], float], int, float, bool]] = {
    "warm_up": (warm_up, 400, 0.0, False),
    "cosine": (lambda epoch: (1 + math.cos(math.pi * epoch / EPOCHS)) / 2, 400, 0.1, False),
    "step_decay": (lambda epoch: 0.1 ** ((epoch >= 25) + (epoch >= 40)), 400, 0.1, False),
    "noisy_accuracy": (lambda epoch: 1.0, 400, 0.1, True),
    "overfitting": (lambda epoch: 1.0, 150, 0.25, False),
}


def train_table(name: str) -> pd.DataFrame:
    schedule, samples, wrong, by_error = TABLES[name]
    torch.manual_seed(list(TABLES).index(name))
    images, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels))
    x, y = torch.tensor(images / 16).float()[order], torch.tensor(labels)[order]
    x_val, y_val = x[-400:], y[-400:]
    y = torch.where(torch.rand(len(y)) < wrong, torch.randint_like(y, 10), y)
    drawn = {
        k: low * (high / low) ** torch.rand(NETWORKS, 1, 1) for k, (low, high) in RANGES.items()
    }
    weights = [
        (torch.randn(NETWORKS, rows, columns) * drawn["init_scale"] / rows**0.5).requires_grad_()
        for rows, columns in ((64, WIDTH), (WIDTH, 10))
    ]
    velocities = [torch.zeros_like(weight) for weight in weights]

    def logits(inputs: Tensor) -> Tensor:
        return (inputs @ weights[0]).relu() @ weights[1]

    def losses(scores: Tensor, targets: Tensor) -> Tensor:
        each = cross_entropy(scores.flatten(0, 1), targets.repeat(NETWORKS), reduction="none")
        return each.view(NETWORKS, -1).mean(1)

    table = {key: values.flatten().numpy() for key, values in drawn.items()}
    for epoch in range(EPOCHS):
        for step, batch in enumerate(torch.randperm(samples).split(BATCH)):
            noisy = x[batch] + drawn["input_noise"] * torch.randn(len(batch), 64)
            gradients = torch.autograd.grad(losses(logits(noisy), y[batch]).sum(), weights)
            rate = drawn["lr"] * schedule(epoch + step * BATCH / samples)
            for weight, velocity, gradient in zip(weights, velocities, gradients, strict=True):
                velocity.mul_(1 - drawn["one_minus_momentum"])
                velocity.add_(gradient + drawn["weight_decay"] * weight.data)
                weight.data.sub_(rate * velocity)
        with torch.no_grad():
            scores = logits(x_val)
            errors = (scores.argmax(2) != y_val).float().mean(1)
            values = (errors if by_error else losses(scores, y_val)).numpy()
        table[f"e{epoch}"] = np.where(np.isfinite(values), values, np.nan)
    return pd.DataFrame(table)


if __name__ == "__main__":
    torch.set_flush_denormal(True)
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for table_name in TABLES:
        train_table(table_name).to_csv(folder / f"{table_name}.csv.gz", index=False)
