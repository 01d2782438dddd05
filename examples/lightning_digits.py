"""The digits network under Lightning's Trainer: studies/lightning.yaml."""

import lightning
import torch
from digits import make_model, train_loader, val_loader
from torch import Tensor
from torch.nn.functional import cross_entropy

import trialwatch
from trialwatch.integrations.lightning import WatchCallback


class Digits(lightning.LightningModule):
    def __init__(self, lr: float, width: int) -> None:
        super().__init__()
        self.lr, self.network = lr, make_model(width, dropout=0.1)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = cross_entropy(self.network(batch[0]), batch[1])
        self.log("train/loss", loss)
        return loss

    def validation_step(self, batch: list[Tensor]) -> None:
        logits, labels = self.network(batch[0]), batch[1]
        self.log("val/loss", cross_entropy(logits, labels))
        self.log("val/acc", (logits.argmax(1) == labels).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.lr)


def train(run: trialwatch.Run, lr: float, width: int) -> None:
    trainer = lightning.Trainer(
        max_epochs=8,
        devices=run.world_size,  # for more than one, set `ranks`
        callbacks=[WatchCallback(run)],
        logger=False,  # the trial's folder has its history and its checkpoints
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(Digits(lr, width), train_loader, val_loader)
