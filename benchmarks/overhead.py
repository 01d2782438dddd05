"""What monitoring costs, beside the peers, in one run: `make bench`, or name some measures.

python -m benchmarks.overhead trial batch
"""

import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks import by_hand
from benchmarks.postgres import Postgres

HERE = Path(__file__).parent
SPACE = {name: {"low": 0.0, "high": 1.0} for name in by_hand.NAMES}
Line = tuple[str, str]


@contextmanager
def study(objective: str, **settings: Any) -> Iterator[Path]:
    """A folder with a study file for one of the functions in jobs.py."""
    usual = {"metric": "val/loss", "direction": "min", "sampler": "random", "pruner": "median"}
    usual |= {"objective": f"{HERE / 'jobs.py'}:{objective}" if objective else None, "seed": 0}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "study.yaml").write_text(json.dumps(usual | {"space": SPACE} | settings))
        yield Path(folder)


def command(folder: Path, *words: str) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, *words], cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - started


def launch(objective: str, **settings: Any) -> list[list[float]]:
    with study(objective, **settings) as folder:
        return marks_of_a_run(folder)


def marks_of_a_run(folder: Path) -> list[list[float]]:
    command(folder, "-m", "trialwatch", "study.yaml")
    lines = [line for file in folder.glob("marks.*") for line in file.read_text().splitlines()]
    return sorted([float(word) for word in line.split()] for line in lines)


def ours_per_trial(trials: int, **settings: Any) -> float:
    marks = launch("empty", trials=trials + 1, **settings)
    return (marks[-1][0] - marks[0][0]) / trials


def ms(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms"


def trial() -> Iterator[Line]:
    for pruner in ("median", "none"):
        ours = statistics.median(ours_per_trial(100, pruner=pruner) for _ in range(3))
        yield f"A trial through the command, pruner {pruner}", ms(ours)
        for kind in ("sqlite", "journal", "rustuna", "memory"):
            rounds = range(1 if kind == "sqlite" else 3)
            theirs = statistics.median(by_hand.per_trial(kind, 100, pruner) for _ in rounds)
            yield f"… by hand, {kind}", f"{ms(theirs)} ({theirs / ours:.2g}× ours)"


def program() -> Iterator[Line]:
    words = ["sh", "-c", "for n in $(seq 20); do echo val/loss=$n; done"]

    def launched(trials: int) -> float:
        with study("", command=words, trials=trials, pruner="none") as folder:
            return command(folder, "-m", "trialwatch", "study.yaml")

    ours = statistics.median((launched(101) - launched(1)) / 100 for _ in range(3))
    bare = timeit.timeit(lambda: subprocess.run(words, capture_output=True), number=100) / 100
    yield "A `command` of 20 epochs", f"{ms(ours)}; the bare program {ms(bare)}"


def postgres() -> Iterator[Line]:
    with Postgres() as server:
        ours = statistics.median(
            ours_per_trial(100, storage=server.new_database()) for _ in range(3)
        )
        theirs = by_hand.per_trial(server.new_database(), 100, "median")
    yield "A trial on PostgreSQL", f"{ms(ours)}; by hand {ms(theirs)} ({theirs / ours:.2g}× ours)"


def batch() -> Iterator[Line]:
    import torch
    from ignite.metrics import Average
    from torchmetrics import MeanMetric

    import trialwatch

    loss, calls = torch.ones((), requires_grad=True) * 2, 2000
    run = trialwatch.Run(observers=[trialwatch.observers.Progress(lambda line: None)])
    mean, average = MeanMetric(), Average()

    def cost(step: Callable[[], object], close: Callable[[], object]) -> float:
        def epoch() -> None:
            for _ in range(calls):
                step()
            close()

        return min(timeit.repeat(epoch, number=1, repeat=7)) / calls

    ours = cost(lambda: run.batch("train", 32, loss=loss), run.end_epoch)
    yield "`run.batch`", f"{ours * 1e6:.2g} µs"
    for name, theirs in (
        ("torchmetrics' `MeanMetric`", cost(lambda: mean.update(loss.detach(), 32), mean.compute)),
        ("Ignite's `Average`", cost(lambda: average.update(loss), average.compute)),
    ):
        yield f"… {name}", f"{theirs * 1e6:.2g} µs ({theirs / ours:.2g}× ours)"


def digits() -> Iterator[Line]:
    marks = launch("digits_both_ways", trials=41, pruner="none", space={}, metric=None)[1:]
    ratios = sorted(watched / bare - 1 for _, watched, bare in marks)
    low, middle, high = statistics.quantiles(ratios, n=4)
    yield "Digits against the bare loop", f"{middle:+.1%} (quartiles {low:+.1%}, {high:+.1%})"


def checkpoints() -> Iterator[Line]:
    def measured(way: str) -> tuple[float, float, float]:
        marks = launch("big", trials=1, space={"way": way}, checkpoint_every=1, pruner="none")
        return statistics.median(m[1] for m in marks), marks[-1][2], marks[-1][3]

    bare_stall, bare_memory, state = measured("bare")
    yield f"A bare loop that saves {state:.0f} MB", f"{ms(bare_stall)}; {bare_memory:.0f} MB"
    for way in ("better", "better, resumed", "worse", "worse, resumed"):
        stall, memory, disk = measured(way)
        copies = (memory - bare_memory) / state
        said = (
            f"stall {stall / bare_stall:.2f}×, disk {disk / state:.2f}×, {copies:.2f} copies more"
        )
        yield f"… ours, each epoch {way}", said


def around(marks: list[list[float]], end: int, span: int = 50) -> float:
    """The median time from one mark to the next, just before mark `end`."""
    return statistics.median(marks[i][0] - marks[i - 1][0] for i in range(end - span, end))


def length() -> Iterator[Line]:
    with study("empty", trials=10_000, pruner="none") as folder:
        marks, more = marks_of_a_run(folder), {"show": ["best"], "compare": ["runs/study"]}
        took = {
            words: min(
                command(
                    folder, "-m", "trialwatch", *words.split(), "study.yaml", *more.get(words, ())
                )
                for _ in "12"
            )
            for words in (
                "status",
                "best",
                "export",
                "export --epochs",
                "report",
                "replay",
                "clean",
                *more,
            )
        }
    yield "Reading 10,000 trials", ", ".join(f"`{k}` {v:.1f} s" for k, v in took.items())
    early, late = around(marks, 150, 100), around(marks, 10_000, 100)
    yield (
        "Trial 10,000 against trial 100",
        f"{late / early:.2f}×; the worker has {marks[-1][1]:.0f} MB",
    )
    marks = launch("long", trials=1, pruner="auto")
    yield "Epoch 10,000 against epoch 100", f"{around(marks, 10_000) / around(marks, 125):.2f}×"
    marks = launch("million", trials=1)
    slowing = around(marks, 1000, 100) / around(marks, 101, 100)
    yield (
        "A million batches, the last against the first",
        f"{slowing:.2f}×; {marks[-1][1] - marks[1][1]:+.1f} MB",
    )


def growth() -> Iterator[Line]:
    for sampler, pruner in (("tpe", "none"), ("random", "median"), ("auto", "auto")):
        cells = []
        for size in (200, 1000, 10_000):
            with tempfile.TemporaryDirectory() as folder:
                past = by_hand.past_trials(size)
                file = by_hand.stored(past, Path(folder, "study.db"))
                settings = {"sampler": sampler, "pruner": pruner, "storage": str(file)}
                marks = launch("empty", trials=size + 33, **settings)
            ours = (marks[-1][0] - marks[2][0]) / 30
            peer = ("median", "tpe") if sampler == "auto" else (pruner, sampler)
            floor = by_hand.per_trial("memory", 30, *peer, past)
            cells.append(f"{ms(ours)} ({ms(floor)})")
        yield (
            f"{sampler} and {pruner} at 200, 1,000 and 10,000 trials (in memory)",
            "; ".join(cells),
        )


def workers() -> Iterator[Line]:
    with Postgres() as server:
        for name in ("SQLite", "PostgreSQL"):
            cells = []
            for count in (1, 2, 8, 32):
                storage = server.new_database() if name == "PostgreSQL" else None
                settings = {"workers": count, "trials": 6 * count, "storage": storage}
                marks = launch(
                    "sleepy", pruner="none", space=SPACE | {"workers": count}, **settings
                )
                ideal = 5 * 20 * 0.05  # each worker's first trial waits for the others to start
                cells.append(f"{ideal / (marks[-1][0] - marks[count - 1][0]):.0%}")
            yield f"Of ideal throughput, 1, 2, 8 and 32 workers on {name}", ", ".join(cells)


def commit() -> Iterator[Line]:
    with Postgres() as server:
        for name, storage in (("SQLite", None), ("PostgreSQL", server.new_database())):
            marks = launch("commits", trials=1, storage=storage, pruner="none")
            yield f"An epoch's commit on {name}", ms(statistics.median(took for _, took in marks))


def start() -> Iterator[Line]:
    with study("empty", trials=100) as folder:
        command(folder, "-m", "trialwatch", "study.yaml")

        def best_of(*words: str) -> float:
            return min(command(folder, *words) for _ in range(7))

        bare = best_of("-c", "import optuna")
        yield "`--help`", ms(best_of("-m", "trialwatch", "--help"))
        for words in (
            ["check", "study.yaml", "name=new"],
            ["check", "study.yaml"],
            ["best", "study.yaml"],
        ):
            took = best_of("-m", "trialwatch", *words)
            title = f"`{words[0]}`{' of a new study' if words[2:] else ''}"
            yield title, f"{ms(took)} ({took / bare:.2g}× `import optuna`)"


MEASURES = [
    trial,
    program,
    postgres,
    batch,
    digits,
    checkpoints,
    length,
    growth,
    workers,
    commit,
    start,
]

if __name__ == "__main__":
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}\n")
    print("| Measure | Result |\n|---|---|")
    for measure in MEASURES:
        if measure.__name__ in sys.argv[1:] or not sys.argv[1:]:
            for title, result in measure():
                print(f"| {title} | {result} |", flush=True)
