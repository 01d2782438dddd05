"""What `benchmarks.overhead` runs. Each function leaves marks: a time, and the memory in MB."""

import atexit
import os
import resource
import sys
import time
from pathlib import Path
from typing import Any

MARKS: list[tuple[float, ...]] = []


def mark(*more: float) -> None:
    MARKS.append((time.monotonic(), *(more or [resource.getrusage(0).ru_maxrss / 1024])))


@atexit.register
def write_marks() -> None:
    Path(f"marks.{os.getpid()}").write_text("".join(f"{' '.join(map(str, m))}\n" for m in MARKS))


def empty(run: Any, **params: float) -> None:
    mark()
    level = sum(params.values())
    for epoch in run.epochs(20):
        run.log("val", loss=level + 1 / (epoch + 1))


def long(run: Any, **params: float) -> None:
    for epoch in run.epochs(10_000):
        mark()
        run.log("val", loss=1 / (epoch + 1))


def million(run: Any, **params: float) -> None:
    for _ in run.epochs(1):
        for _ in range(1000):
            mark()
            for step in range(1000):
                run.batch("train", 32, loss=step / 7)
        run.log("val", loss=1.0)


def commits(run: Any, **params: float) -> None:
    for epoch in run.epochs(300):
        started = time.perf_counter()
        run._state.record.commit(now=True)  # the last epoch's, which would have waited to share one
        mark(time.perf_counter() - started)
        run.log("val", loss=1 / (epoch + 1), acc=epoch)


def sleepy(run: Any, workers: int, **params: float) -> None:
    if run.trial.number < workers:
        Path(f"here.{run.trial.number}").touch()
        while len(list(Path().glob("here.*"))) < workers:
            time.sleep(0.05)
    else:
        for epoch in run.epochs(20):
            time.sleep(0.05)
            run.log("val", loss=1 / (epoch + 1))
    run.log("val", loss=1.0)
    mark()


def big(run: Any, way: str) -> float:
    """300 MB of model and optimizer. Marks: an epoch's stall, the peak memory, and the disk."""
    import torch

    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(24)))
    optimizer = torch.optim.AdamW(model.parameters())
    file, closed = run.directory / ("bare.pt" if way == "bare" else "checkpoint.pt"), None
    for epoch in range(8) if way == "bare" else run.epochs(8, model=model, optimizer=optimizer):
        stall = closed and time.perf_counter() - closed
        optimizer.zero_grad(set_to_none=False)
        model(torch.ones(1, 1024)).sum().backward()
        optimizer.step()
        time.sleep(1.5)
        if stall:
            mark(stall, resource.getrusage(0).ru_maxrss * 1024 / 1e6, file.stat().st_size / 1e6)
        if "resumed" in way and epoch == 2 and not Path("killed").exists():
            Path("killed").touch()
            os.kill(os.getpid(), 9)
        run.log("val", loss=epoch if "worse" in way else -epoch)
        closed = time.perf_counter()
        if way == "bare":
            with file.open("wb") as opened:
                torch.save([model.state_dict(), optimizer.state_dict()], opened)
                opened.flush()
                os.fsync(opened.fileno())
    return 0.0


def digits_both_ways(run: Any) -> float:
    """The example and its bare loop, back to back, taking turns to go first."""
    sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
    import digits

    params = {"lr": 0.01, "width": 128, "dropout": 0.1, "weight_decay": 0.01}
    ways = [lambda: digits.train(run, **params), lambda: _bare_digits(digits, **params)]
    took = [0.0, 0.0]
    for way in (0, 1) if run.trial.number % 2 else (1, 0):
        started = time.perf_counter()
        ways[way]()
        took[way] = time.perf_counter() - started
    # What the last trial cost outside its function counts against us too.
    between = time.monotonic() - MARKS[-1][0] - sum(took) if MARKS else 0.0
    mark(took[0] + between, took[1])
    return 0.0


def _bare_digits(digits: Any, lr: float, width: int, dropout: float, weight_decay: float) -> None:
    import torch
    from torch.nn.functional import cross_entropy

    model = digits.make_model(width, dropout)
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, weight_decay=weight_decay)
    for _ in range(20):
        model.train()
        for x, y in digits.train_loader:
            loss = cross_entropy(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            for x, y in digits.val_loader:
                logits = model(x)
                cross_entropy(logits, y).item()
                (logits.argmax(1) == y).sum().item()
                (logits.topk(5).indices == y[:, None]).sum().item()
