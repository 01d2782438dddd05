"""The UCI digits (E. Alpaydin and C. Kaynak), for the three scripts beside this file."""

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

images, labels = load_digits(return_X_y=True)
images, labels = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
x_train, x_val, y_train, y_val = train_test_split(images, labels, stratify=labels, random_state=0)


def network(width: int) -> torch.nn.Module:
    layers = torch.nn.Linear(64, width), torch.nn.ReLU(), torch.nn.Linear(width, 10)
    return torch.nn.Sequential(*layers)


def train_epoch(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
    for batch in torch.randperm(len(x_train)).split(32):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x_train[batch]), y_train[batch]).backward()
        optimizer.step()


@torch.no_grad()
def validate(model: torch.nn.Module) -> tuple[float, float]:
    logits = model(x_val)
    loss = torch.nn.functional.cross_entropy(logits, y_val)
    return loss.item(), (logits.argmax(1) == y_val).float().mean().item()
