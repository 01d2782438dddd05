"""Compares `auto` with Optuna's pruners under TPE, on every table of curves in a folder.

python -m benchmarks.pruning FOLDER --seeds 36 --plot regret.svg
"""

import argparse
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.tables import TRAININGS, load, search

METHODS = ["auto", "none", "median", "asha", "hyperband"]
Regrets = dict[str, np.ndarray]  # by method: tables x seeds x epochs


def regret_curve(path: Path, method: str, seed: int, cache: Path) -> np.ndarray:
    file = cache / f"{path.name}.{method}.{seed}.npy"
    if not file.exists():
        np.save(file, search(path, method, seed))
    return np.nan_to_num(load(path).regret(np.load(file)), nan=np.inf)


def speed_up(ours: np.ndarray, baseline: np.ndarray) -> float:
    """From mean regret curves: the baseline's epochs over those needed to reach its end."""
    reached = np.flatnonzero(ours <= baseline[-1])
    return len(ours) / (reached[0] + 1) if len(reached) else float("nan")


def row(title: str, regrets: Regrets, tables: list[int]) -> str:
    seeds = {method: regret[tables].mean(0) for method, regret in regrets.items()}
    cells = [f"{regret[:, -1].mean():.3f}" for regret in seeds.values()]
    if {"auto", "median"} <= seeds.keys():
        ours, theirs = seeds["auto"], seeds["median"]
        draws = np.random.default_rng(0).integers(len(ours), size=(400, len(ours)))
        again = [speed_up(ours[draw].mean(0), theirs[draw].mean(0)) for draw in draws]
        low, high = np.quantile(np.nan_to_num(again, nan=0), [0.05, 0.95])
        found = speed_up(ours.mean(0), theirs.mean(0))
        cells.append("not reached" if np.isnan(found) else f"{found:.1f}× ({low:.1f}–{high:.1f})")
    return f"| {' | '.join([title, *cells])} |".replace("(0.0–", "(never–")


def plot(regrets: Regrets, file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for method, regret in regrets.items():
        mean = regret.mean((0, 1))
        spent = np.arange(1, len(mean) + 1) * TRAININGS / len(mean)
        axes.plot(spent, mean, label=method, linewidth=2.5 if method == "auto" else 1.2)
    axes.set(xlabel="epochs spent, in whole trainings", ylabel="mean regret", xlim=(0, TRAININGS))
    axes.set_ylim(0, 1)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=36)
    parser.add_argument("--methods", nargs="+", default=METHODS, choices=METHODS)
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--cache", type=Path, help="a folder that keeps searches between runs")
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    paths = sorted(arguments.folder.glob("*.csv.gz"))
    if not paths:
        parser.error(f"{arguments.folder} has no *.csv.gz table")
    regrets: Regrets = {}
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(arguments.jobs) as pool:
        cache = arguments.cache or Path(scratch)
        cache.mkdir(exist_ok=True)
        for method in arguments.methods:
            jobs = [
                (path, method, seed, cache) for path in paths for seed in range(arguments.seeds)
            ]
            curves = list(pool.map(regret_curve, *zip(*jobs, strict=True)))
            regrets[method] = np.reshape(curves, (len(paths), arguments.seeds, -1))
    print(f"| Table | {' | '.join(regrets)} | Speed-up (90% interval) |")
    print("|---" * (len(regrets) + 2) + "|")
    indexes = list(range(len(paths)))
    for index, path in enumerate(paths):
        print(row(path.name.removesuffix(".csv.gz"), regrets, [index]))
    for title, group in (
        ("1st, 3rd, …", indexes[::2]),
        ("2nd, 4th, …", indexes[1::2]),
        ("All", indexes),
    ):
        if group:
            print(row(f"**{title}**", regrets, group))
    if arguments.plot:
        plot(regrets, arguments.plot)


if __name__ == "__main__":
    main()
