import gc
import math
import pickle
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trialwatch import Observer, Run
from trialwatch._run.metrics.meters import DEVICE_BUFFER, Meter


def row_of(*batches, phase="train"):
    run = Run()
    for size, values in batches:
        run.batch(phase, size, **values)
    run.end_epoch()
    return run.history[0]


def test_a_short_last_batch_counts_for_less():
    row = row_of((4, {"loss": 1}), (4, {"loss": 2}), (2, {"loss": 4}))
    assert (row["train/loss"], row["train/loss/min"], row["train/loss/max"]) == (2.0, 1, 4)
    assert row["train/loss/mean"] == 2.0
    assert row["step"] == 3


def test_each_key_has_its_own_weight():
    row = row_of((4, {"a": 1.0, "b": 3.0}), (4, {"a": 2.0, "b": None}), (2, {"a": 1.5}))
    assert (row["train/a"], row["train/b"]) == (1.5, 3.0)


def test_half_precision_does_not_stall():
    one, two = torch.ones((), dtype=torch.bfloat16), torch.tensor(2.0, dtype=torch.bfloat16)
    assert row_of(*[(1, {"x": one})] * 10_000)["train/x"] == 1.0
    assert row_of(*[(1, {"x": one}), (1, {"x": two})] * 5_000)["train/x"] == 1.5


@pytest.mark.parametrize(
    "value",
    [
        2,
        np.float32(2),
        np.int8(2),
        np.array([1.0, 3.0]),
        np.array(2),
        torch.tensor(2),
        torch.tensor([[1, 3]]),
        torch.tensor([1.0, 3.0], dtype=torch.float16),
        torch.tensor(2.0, requires_grad=True),
        (2.0, "ignored"),
        lambda: torch.tensor(2.0),
    ],
)
def test_every_kind_of_value(value):
    mean = row_of((3, {"x": value}), (3, {"x": value}))["train/x"]
    assert mean == 2.0
    assert type(mean) is float


def test_booleans_and_namespaces():
    row = row_of(
        (1, {"hit": torch.tensor([True, False]), "parts": {"a": 1, "deep": {"b": np.True_}}})
    )
    assert (row["train/hit"], row["train/parts/a"], row["train/parts/deep/b"]) == (0.5, 1, 1)


@pytest.mark.parametrize(
    "value", [[1, 2], "1", (), 1j, np.array(["a"]), torch.tensor(1j), {"a": [1]}]
)
def test_anything_else_names_the_key(value):
    with pytest.raises(TypeError, match="train/odd"):
        row_of((1, {"odd": value}))


def test_sizes():
    sizes = [torch.zeros(3, 2), np.zeros((3, 5)), torch.tensor(3), np.int64(3), 3.0]
    for size in sizes:
        assert row_of((size, {"x": 1.0}), (1, {"x": 5.0}))["train/x"] == 2.0
    assert row_of((0, {"x": math.nan}), (2, {"x": 1.0}))["train/x"] == 1.0
    with pytest.raises(ValueError, match="size"):
        row_of((-1, {"x": 1}))
    with pytest.raises(TypeError, match="size"):
        row_of(([1, 2], {"x": 1}))


def test_nan_shows_in_the_mean():
    assert math.isnan(row_of((1, {"x": 1.0}), (1, {"x": math.nan}))["train/x"])


def test_no_graph_is_kept():
    run, hidden = Run(), torch.ones(3, requires_grad=True) * 2
    alive = weakref.ref(hidden)
    run.batch("train", 3, loss=(hidden * hidden).sum(), each=hidden)
    del hidden
    gc.collect()
    assert alive() is None


def test_memory_does_not_grow_with_batches():
    run = Run()
    run.batch("train", 1, loss=0.5)
    tracemalloc.start()
    for step in range(20_000):
        run.batch("train", 1, loss=step / 7)
    used, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert used < 10_000


@given(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=40), st.data())
def test_any_split_into_batches_gives_the_same_mean(samples, data):
    cuts = sorted(data.draw(st.sets(st.integers(0, len(samples)))) - {0, len(samples)})
    batches = np.split(np.array(samples), cuts)
    row = row_of(*[(batch, {"x": batch}) for batch in batches])
    assert row["train/x"] == pytest.approx(math.fsum(samples) / len(samples), abs=1e-8)


@given(st.lists(st.tuples(st.floats(-1e3, 1e3), st.integers(1, 9)), min_size=1), st.integers(0, 9))
def test_meters_merge(pairs, cut):
    whole, first, second = Meter(), Meter(), Meter()
    for index, pair in enumerate(pairs):
        whole.add(*pair)
        (first if index < cut else second).add(*pair)
    merged = first.merge(pickle.loads(pickle.dumps(second)))
    assert merged.sums() == pytest.approx(whole.sums(), abs=1e-6)


class OnDevice(torch.Tensor):
    """A CPU tensor that says that it is elsewhere, and counts how often its value is read."""

    reads = 0
    READERS = {"item", "tolist", "numpy", "cpu", "__float__", "__bool__", "__int__", "__array__"}
    is_cpu = False

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        OnDevice.reads += getattr(function, "__name__", "") in cls.READERS
        return super().__torch_function__(function, types, args, kwargs or {})


def test_a_device_is_read_once_an_epoch_and_gives_the_same_numbers():
    class Deaf(Observer):
        def on_new_batch(self, task, step, input, context):
            assert "train/loss" in context

    here, there = Run(), Run(observers=[Deaf])
    reused = torch.zeros(()).as_subclass(OnDevice)
    OnDevice.reads = 0
    for step in range(3 * DEVICE_BUFFER + 5):
        size = step % 5 + 1
        here.batch("train", size, loss=step / 8)
        size = torch.tensor(size).as_subclass(OnDevice) if step % 2 else size
        there.batch("train", size, loss=reused.fill_(step / 8))
    assert OnDevice.reads == 0
    here.end_epoch()
    there.end_epoch()
    assert 0 < OnDevice.reads <= 2  # the loss's sums, and the count of samples
    for key in ("train/loss", "train/loss/min", "train/loss/max", "train/loss/smooth"):
        assert there.history[0][key] == pytest.approx(here.history[0][key], rel=1e-12)


def test_batches_never_read_a_tensor_that_has_no_values():
    run, loss = Run(), torch.ones(4, device="meta")
    for _ in range(2 * DEVICE_BUFFER + 1):
        run.batch("train", loss, loss=loss, total=loss.sum())
    assert run.step == 2 * DEVICE_BUFFER + 1
    assert len(run._state.open_epoch.meters.by_key["train/loss"]._device._values) == 1
