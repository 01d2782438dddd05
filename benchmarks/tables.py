"""Tables of recorded learning curves: a point trains as its nearest row does."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

import trialwatch

QUIET = trialwatch.observers.Progress().every(epoch=0)


@dataclass(frozen=True)
class Table:
    points: np.ndarray  # each hyperparameter as a rank in (0, 1]
    curves: np.ndarray

    @property
    def space(self) -> dict[str, dict[str, float]]:
        return {f"x{i}": {"low": 0.0, "high": 1.0} for i in range(self.points.shape[1])}

    def nearest(self, params: dict[str, float]) -> int:
        point = [params[name] for name in self.space]
        return int(np.square(self.points - point).sum(1).argmin())

    def regret(self, losses: np.ndarray) -> np.ndarray:
        bests = np.nan_to_num(self.curves, nan=np.inf, posinf=np.inf).min(1)
        return (losses - bests.min()) / (np.median(bests[np.isfinite(bests)]) - bests.min())


@cache
def load(path: Path) -> Table:
    frame = pd.read_csv(path)
    curves = frame.filter(regex=r"^e\d+$")
    return Table(frame.drop(columns=curves.columns).rank(pct=True).to_numpy(), curves.to_numpy())
