"""`auto` against TPE with the median pruner on the digits example, really trained.

python -m benchmarks.pruning_digits --seeds 12
"""

import argparse
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch

import trialwatch
from benchmarks.pruning import speed_up
from benchmarks.tables import QUIET, TRAININGS, new_study
from examples import digits
from trialwatch._config import study_file

EPOCHS = 20


def search(method: str, seed: int) -> tuple[np.ndarray, int, float]:
    """The lowest loss after each epoch; the epochs and the result of the first 40 trials."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    space = study_file.load("studies/digits.yaml").settings.space
    objective = trialwatch.watch(digits.train, metric="val/loss", space=space, observers=[QUIET])
    study, curves = new_study(method, seed, EPOCHS), []
    while sum(map(len, curves)) < TRAININGS * EPOCHS or len(curves) < 40:
        study.optimize(objective, n_trials=1)
        curves.append(list(study.trials[-1].intermediate_values.values()))
    lowest, forty = np.fmin.accumulate(np.concatenate(curves)), sum(map(len, curves[:40]))
    return lowest[: TRAININGS * EPOCHS], forty, lowest[forty - 1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=12)
    seeds = parser.parse_args().seeds
    print("| Lowest val/loss after | 5 trainings | 10 | 20 | 30 | 40 trials |\n" + "|---" * 6 + "|")
    means = {}
    with ProcessPoolExecutor() as pool:
        for method in ("auto", "median"):
            found = pool.map(search, [method] * seeds, range(seeds))
            curves, epochs, results = map(np.array, zip(*found, strict=True))
            means[method], errors = curves.mean(0), curves.std(0, ddof=1) / np.sqrt(seeds)
            ends = [trainings * EPOCHS - 1 for trainings in (5, 10, 20, 30)]
            cells = [f"{means[method][end]:.4f} ± {errors[end]:.4f}" for end in ends]
            cells.append(f"{results.mean():.4f}, in {epochs.mean():.0f} epochs")
            print(f"| {method} | {' | '.join(cells)} |", flush=True)
    for trainings in (5, 10, TRAININGS):
        end = trainings * EPOCHS
        gain = speed_up(means["auto"], means["median"][:end]) * trainings / TRAININGS
        found = "not reached" if np.isnan(gain) else f"{gain:.1f}×"
        print(f"Speed-up to the median's result after {trainings} trainings: {found}")


if __name__ == "__main__":
    main()
