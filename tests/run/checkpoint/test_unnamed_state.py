"""A resumed trial ends as an undisturbed one would, or it starts over."""

import copy
import itertools
import random
import weakref
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pandas
import pytest
import torch
from torch.utils.data import DataLoader

import trialwatch
from tests.support import interrupted_once

RESUMED, STARTED_OVER = 3, 0


def parts(momentum=0.9):
    model = torch.nn.Sequential(torch.nn.Linear(1, 2), torch.nn.Dropout(), torch.nn.Linear(2, 1))
    return model, torch.optim.SGD(model.parameters(), lr=0.05, momentum=momentum)


def step(model, optimizer, x=1.0):
    optimizer.zero_grad()
    loss = model(torch.tensor([float(x)])).square().sum()
    loss.backward()
    optimizer.step()
    return loss


def epochs(run, interrupt, **named):
    for epoch in run.epochs(6, **named):
        if epoch == 3:
            interrupt()
        yield epoch


def the_common_function(run, interrupt):
    model, optimizer = parts()
    criterion, device, best, steps, losses = torch.nn.MSELoss(), torch.device("cpu"), 9.0, 0, []
    loader = DataLoader(torch.randn(8, 1), batch_size=4, shuffle=True)
    for epoch in run.epochs(6, model=model, optimizer=optimizer):
        if epoch == 3:
            interrupt()
        total = 0
        for x in loader:
            loss = criterion(model(x.to(device)), x)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total, steps = total + loss.item(), steps + 1
        losses.append(total)
        best = min(best, total + epoch)
        run.log(value=best + steps + sum(losses))


def unnamed_optimizer_and_scheduler(run, interrupt):
    model, optimizer = parts()
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 1 - epoch / 6)
    for _ in epochs(run, interrupt, model=model):
        run.log(value=step(model, optimizer))
        scheduler.step()


def unnamed_average_and_parameter(run, interrupt):
    model, _ = parts()
    average, scale = copy.deepcopy(model), torch.ones(1, requires_grad=True)
    optimizer = torch.optim.Adam([*model.parameters(), scale])
    for _ in epochs(run, interrupt, model=model, optimizer=optimizer):
        step(lambda x: model(x) * scale, optimizer)
        for mean, now in zip(average.parameters(), model.parameters(), strict=True):
            mean.data.lerp_(now.data, 0.5)
        run.log(value=average[0].weight.sum() + scale)


def generators_and_shuffled_data(run, interrupt):
    python, numpy, order = random.Random(0), np.random.default_rng(0), np.arange(9)
    loader = DataLoader(range(9), shuffle=True, generator=torch.Generator().manual_seed(0))
    examples = [{"x": x} for x in range(500)]
    for _ in epochs(run, interrupt, state={}):
        random.shuffle(examples)
        numpy.shuffle(order)
        run.log(value=python.random() + order[0] + examples[0]["x"] + next(iter(loader)))


@dataclass(slots=True)
class Stopper:
    best: float = 0.0
    latest: object = None


def make_counter():
    count = np.float32(0)

    def counter():
        nonlocal count
        count += np.float32(0.1)
        return count

    return counter


def helper_objects_and_closures(run, interrupt):
    stopper, counter, sums = Stopper(), make_counter(), defaultdict(list)
    alias = None
    for epoch in epochs(run, interrupt, state={}):
        stopper.best += counter()
        stopper.latest = object()  # it cannot be saved, and is never read
        sums["all"].append(epoch)
        alias = alias or sums["all"]
        run.log(value=stopper.best + len(alias))


def unfreezing_and_modes(run, interrupt):
    model, optimizer = parts()
    model[0].requires_grad_(False)
    for epoch in epochs(run, interrupt, model=model, optimizer=optimizer):
        if epoch == 1:
            model[0].requires_grad_(True)
            model[1].p = 0.1
        run.log(value=step(model, optimizer))
        model.train(epoch != 2)


class Counting(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self._calls = 0

    def forward(self, x):
        self._calls += 1
        return super().forward(x) / self._calls


def private_attributes(run, interrupt):
    model = Counting()
    for _ in epochs(run, interrupt, model=model):
        run.log(value=model(torch.ones(1)))


def a_loader_of_accelerate(run, interrupt):
    from accelerate.data_loader import DataLoaderShard

    loader = DataLoaderShard(range(9), shuffle=True, generator=torch.Generator().manual_seed(0))
    for _ in epochs(run, interrupt, state={}):
        run.log(value=next(iter(loader)))


def a_few_flags_in_a_replay_buffer(run, interrupt):
    done = np.zeros(1_000_000, "float32")
    for epoch in epochs(run, interrupt, state={}):
        done[200 * epoch + 199] = 1
        run.log(value=done.sum())


def a_hook_half_way(run, interrupt):
    model, optimizer = parts()
    for epoch in epochs(run, interrupt, model=model, optimizer=optimizer):
        if epoch == 1:
            model.register_forward_hook(lambda module, inputs, output: output / 2)
        run.log(value=step(model, optimizer))


def a_table_that_grows(run, interrupt):
    table = pandas.DataFrame(columns=["loss"])
    for epoch in epochs(run, interrupt, state={}):
        table.loc[epoch] = [1.0]
        run.log(value=len(table))


def a_file_that_the_next_epoch_replaces(run, interrupt):
    previous = None
    for epoch in run.epochs(6, state={}):
        if previous:
            previous.unlink()
        (previous := run.directory / f"{epoch}.txt").touch()
        if epoch == 3:
            interrupt()
        run.log(value=epoch)


def accumulated_gradients(run, interrupt):
    model, optimizer = parts()
    for epoch in epochs(run, interrupt, model=model, optimizer=optimizer):
        model(torch.ones(9, 1)).square().mean().backward()
        if epoch % 2:
            optimizer.step()
            optimizer.zero_grad()
        run.log(value=model[2].bias)


def a_best_state_that_the_loop_makes(run, interrupt):
    model = torch.nn.Linear(50, 50)
    for epoch in epochs(run, interrupt, model=model):
        model.bias.data += 1
        if epoch == 1:
            best_state = copy.deepcopy(model.state_dict())
        run.log(value=0)
    run.result = best_state["bias"][0].item()


def a_best_model_that_cannot_be_saved(run, interrupt):
    model, optimizer = parts()
    for epoch in epochs(run, interrupt, model=model, optimizer=optimizer):
        run.log(value=step(model, optimizer))
        if epoch == 1:
            best = copy.deepcopy(model)
    run.result = best[0].bias[0].item()


def a_view_of_the_live_weights(run, interrupt):
    model, optimizer = parts()
    for epoch in epochs(run, interrupt, model=model, optimizer=optimizer):
        run.log(value=step(model, optimizer))
        if epoch == 1:
            best = model.state_dict()
    run.result = best["0.bias"][0].item()


def a_new_optimizer_half_way(run, interrupt):
    model, optimizer = parts()
    for epoch in epochs(run, interrupt, model=model, optimizer=optimizer):
        if epoch == 2:
            optimizer = torch.optim.Adam(model.parameters())
        run.log(value=step(model, optimizer))


def an_endless_iterator(run, interrupt):
    batches = itertools.cycle(range(5))
    for _ in epochs(run, interrupt, state={}):
        try:
            run.log(value=next(batches))
        except BaseException:  # even if the function swallows it
            run.log(value=-1)


def an_enumerate(run, interrupt):
    for count, epoch in enumerate(run.epochs(6, state={}), 1):
        if epoch == 3:
            interrupt()
        run.log(value=count)


def a_function_that_keeps_its_locals(run, interrupt):
    arguments, count = locals(), 0
    for _ in epochs(run, interrupt, state={}):
        count += len(arguments)
        run.log(value=count)


def persistent_workers(run, interrupt):
    loader = DataLoader(range(9), shuffle=True, num_workers=1, persistent_workers=True)
    for _ in epochs(run, interrupt, state={}):
        run.log(value=next(iter(loader)))


@pytest.mark.parametrize(
    ("train", "began_at"),
    [
        (the_common_function, RESUMED),
        (unnamed_optimizer_and_scheduler, RESUMED),
        (unnamed_average_and_parameter, RESUMED),
        (generators_and_shuffled_data, RESUMED),
        (helper_objects_and_closures, RESUMED),
        (unfreezing_and_modes, RESUMED),
        (private_attributes, RESUMED),
        (a_loader_of_accelerate, RESUMED),
        (a_few_flags_in_a_replay_buffer, RESUMED),
        (accumulated_gradients, RESUMED),
        (a_best_state_that_the_loop_makes, RESUMED),
        (a_best_model_that_cannot_be_saved, STARTED_OVER),
        (a_view_of_the_live_weights, STARTED_OVER),
        (a_new_optimizer_half_way, STARTED_OVER),
        (an_endless_iterator, STARTED_OVER),
        (a_hook_half_way, STARTED_OVER),
        (a_table_that_grows, STARTED_OVER),
        (a_file_that_the_next_epoch_replaces, STARTED_OVER),
        (an_enumerate, STARTED_OVER),
        (a_function_that_keeps_its_locals, STARTED_OVER),
        (persistent_workers, STARTED_OVER),
    ],
)
@pytest.mark.lengthy
def test_it_ends_bit_for_bit_the_same(tmp_path, train, began_at):
    calm, resumed = interrupted_once(train, tmp_path)
    assert len(calm.history) == 6
    assert [row["value"] for row in resumed.history] == [row["value"] for row in calm.history]
    assert vars(resumed).get("result") == vars(calm).get("result")
    assert resumed.began_at == began_at


class Smoothed(trialwatch.Observer):
    def on_new_trial(self, task, step, parameters, uid):
        self.task, self.rows = task, []

    def on_new_epoch(self, task, epoch, context):
        self.rows.append(context)

    def value(self):
        return {"mean": sum(row["value"] for row in self.rows) / (self.task.epoch + 1)}


def test_an_observer_with_no_state_dict(tmp_path):
    calm, resumed = interrupted_once(the_common_function, tmp_path, observers=[Smoothed])
    assert resumed.began_at == RESUMED
    assert [row["mean"] for row in resumed.history] == [row["mean"] for row in calm.history]


def test_a_trial_that_is_interrupted_twice(project):
    code = """
    import os
    from trialwatch._core.errors import Interrupted
    steps = 0
    def count():
        global steps
        steps += 1
    def train(run, x):
        best, never_changed = 99, 5
        for epoch in run.epochs(6, state={}):
            print(epoch, file=open("epochs", "a"))
            if epoch in (2, 4) and not os.path.exists(f"at-{epoch}"):
                open(f"at-{epoch}", "w")
                raise Interrupted
            count()
            best = min(best, epoch)
        return best + steps + never_changed
    """
    project.write(code, trials=1, checkpoint_every=1, metric=None)
    for status in (130, 130, 0):
        project.run(status=status)
    assert project.study().best_value == 11 and project.lines("epochs") == list("01223445")


def test_what_does_not_change_is_not_saved_and_a_batch_is_let_go(tmp_path):
    sizes, alive = [], []

    def train(run, interrupt):
        (model, optimizer), teacher = parts(), torch.nn.Linear(500, 500)
        data, seen = torch.randn(500, 500), lambda: None
        for epoch in epochs(run, interrupt, model=model, optimizer=optimizer):
            batch = teacher(data)
            alive.append(epoch != 3 and seen() is not None)
            seen = weakref.ref(batch) if epoch != 2 else lambda: None
            step(model, optimizer)
            sizes.extend(file.stat().st_size for file in run.directory.glob("checkpoint.pt"))

    interrupted_once(train, tmp_path)
    assert max(sizes) < 100_000 and not any(alive)
