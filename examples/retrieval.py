"""Two towers learn to match the top half of a digit to its bottom half, as CLIP matches captions.

trialwatch studies/retrieval.yaml
"""

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize
from torch.utils.data import DataLoader

import trialwatch

images = torch.tensor(load_digits().data / 16, dtype=torch.float32)
train_images, val_images = train_test_split(images, test_size=200, random_state=0)
train_loader = DataLoader(train_images, batch_size=128, shuffle=True)
val_loader = DataLoader(val_images, batch_size=128)


class TwoTowers(nn.Module):
    def __init__(self, width: int, temperature: float) -> None:
        super().__init__()
        self.top, self.bottom = (
            nn.Sequential(nn.Linear(32, width), nn.ReLU(), nn.Linear(width, 32)) for _ in range(2)
        )
        self.temperature = temperature

    def forward(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        return normalize(self.top(batch[:, :32])), normalize(self.bottom(batch[:, 32:]))

    def loss(self, batch: Tensor) -> Tensor:
        tops, bottoms = self(batch)
        scores, partners = tops @ bottoms.T / self.temperature, torch.arange(len(batch))
        return (cross_entropy(scores, partners) + cross_entropy(scores.T, partners)) / 2

    def inference(self, batch: Tensor) -> dict[str, dict[str, Tensor]]:
        tops, bottoms = self(batch)
        return {"output": {"tops": tops, "bottoms": bottoms}}


def recall_at_5(outputs: dict[str, Tensor]) -> dict[str, float]:
    # Recall is a property of the whole set: averaged over batches it would be far too high.
    return trialwatch.retrieval_recall(outputs["tops"], outputs["bottoms"], k=5)


def train(run: trialwatch.Run, lr: float, width: int, temperature: float) -> None:
    model = TwoTowers(width, temperature)
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)

    for _ in run.epochs(20, model=model, optimizer=optimizer):
        for batch in train_loader:
            loss = model.loss(batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.batch("train", batch, loss=loss)
        run.evaluate(model, val_loader, metrics={"at5": recall_at_5})
