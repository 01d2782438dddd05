"""The digits network on several ranks, under DistributedDataParallel: studies/ddp.yaml."""

import torch
from digits import make_model, x_train, x_val, y_train, y_val
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import trialwatch


def train(run: trialwatch.Run, lr: float, width: int) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"  # each rank's own GPU is current
    model = make_model(width, dropout=0.1).to(device)
    parallel = DistributedDataParallel(model) if run.world_size > 1 else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)

    train_set, val_set = TensorDataset(x_train, y_train), TensorDataset(x_val, y_val)
    shuffler = DistributedSampler(train_set, run.world_size, run.rank, seed=run.seed)
    train_loader = DataLoader(train_set, batch_size=64 // run.world_size, sampler=shuffler)
    val_share = DistributedSampler(val_set, run.world_size, run.rank, shuffle=False)
    val_loader = DataLoader(val_set, batch_size=256, sampler=val_share)

    for epoch in run.epochs(10, model=model, optimizer=optimizer):
        shuffler.set_epoch(epoch)
        for x, y in train_loader:
            loss = cross_entropy(parallel(x.to(device)), y.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.batch("train", len(y), loss=loss)
        run.evaluate(model, val_loader, trialwatch.classification)
