"""A LightningCLI, which is read through its CSV logger: studies/lightning_cli.yaml."""

import digits_data
import torch
from lightning import LightningModule
from lightning.pytorch.cli import LightningCLI
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset


class Digits(LightningModule):
    def __init__(self, lr: float = 0.01, width: int = 64) -> None:
        super().__init__()
        self.lr, self.network = lr, digits_data.network(width)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss = cross_entropy(self.network(batch[0]), batch[1])
        self.log("train/loss", loss)
        return loss

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("val/loss", cross_entropy(self.network(batch[0]), batch[1]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.lr)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(TensorDataset(digits_data.x_train, digits_data.y_train), 32, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(TensorDataset(digits_data.x_val, digits_data.y_val), 256)


if __name__ == "__main__":
    LightningCLI(Digits, trainer_defaults={"max_epochs": 8, "log_every_n_steps": 10, "devices": 1})
