"""Accuracy against latency, as two objectives: studies/latency.yaml."""

import timeit

import torch
from digits import make_model, train_loader, val_loader, x_val
from torch.nn.functional import cross_entropy

import trialwatch


def train(run: trialwatch.Run, lr: float, width: int) -> None:
    model = make_model(width, dropout=0.0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    with torch.no_grad():
        milliseconds = 1000 * min(timeit.repeat(lambda: model(x_val), number=1, repeat=30))

    for _ in run.epochs(10, model=model, optimizer=optimizer):
        for x, y in train_loader:
            loss = cross_entropy(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.batch("train", len(y), loss=loss)
        run.evaluate(model, val_loader, trialwatch.classification)
        run.log(latency_ms=milliseconds)  # in every epoch, so that the pruner sees both
