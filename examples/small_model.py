"""The best model under a number of parameters, as a constraint: studies/small_model.yaml."""

import torch
from digits import make_model, train_loader, val_loader
from torch.nn.functional import cross_entropy

import trialwatch


def train(run: trialwatch.Run, lr: float, width: int) -> None:
    model = make_model(width, dropout=0.0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    # Before the loop, so that a model that is too large is never trained.
    run.log(parameters=sum(weights.numel() for weights in model.parameters()))

    for _ in run.epochs(10, model=model, optimizer=optimizer):
        for x, y in train_loader:
            loss = cross_entropy(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.batch("train", len(y), loss=loss)
        run.evaluate(model, val_loader, trialwatch.classification)
