"""Which readings are rows: one source, and one row for each count."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.logs import read_log, refusal, suggested_curves

A, B = [0.9, 0.7, 0.8], [0.3, 0.2, 0.1]


def each_epoch(*lines, before=(), after=()):
    """Three epochs of these lines, in which {e} counts from 1, and {a} and {b} are two curves."""
    body = [
        line.format(e=n + 1, a=A[n], b=B[n], s=100 * (n + 1)) for n in range(3) for line in lines
    ]
    return [*before, *body, *after]


@pytest.mark.parametrize(
    "lines",
    [
        ["Train loss: {b}", "Validation loss: {a}"],
        ["loss={b}", "[val] epoch={e} loss={a}"],
        ["epoch {e}: train loss: {b}, val loss: {a}"],
        ["epoch={e} loss={b} (train)", "epoch={e} loss={a} (val)"],
        ["epoch={e} loss={a} split=val", "epoch={e} loss={b} split=test"],
        ['{{"phase": "val", "loss": {a}}}', '{{"phase": "test", "loss": {b}}}'],
        ['{{"loss": {b}, "mode": "train"}}', '{{"loss": {a}, "mode": "eval"}}'],
        ["cifar loss: {a}", "svhn loss: {b}"],
        ["Epoch {e} | set A loss: {a}", "Epoch {e} | set B loss: {b}"],
        ["class 0 loss: {a}", "class 1 loss: {b}"],
        ["epoch {e} loss: {a}", "epoch {e} EMA loss: {b}"],
        ["12:00:0{e} loss: {a}", "12:00:0{e} averaged loss: {b}"],
        ["cifar10 loss: {a}", "cifar100 loss: {b}"],
        ["epoch {e} k=10 loss={a}", "epoch {e} k=20 loss={b}"],
        ["[rank 0] epoch {e} loss={a}", "[rank 1] epoch {e} loss={b}"],
        ["epoch {e} loss={a}", "epoch {e} loss={b} (EMA)"],
        ["epoch {e} | loss={b}", "epoch {e} | valid loss {a}"],
    ],
)
def test_each_of_two_sources_gets_a_read_that_picks_it(lines):
    assert suggested_curves(each_epoch(*lines), "loss") == [A, B]


@pytest.mark.parametrize("read", ["loss {x}", {"regex": r"loss (?P<x>[\d.]+)"}])
@pytest.mark.parametrize(
    "lines", [["train loss {b}", "val loss {a}"], ["train loss {b} val loss {a}"]]
)
def test_a_pattern_that_matches_two_sources_is_refused(read, lines):
    assert suggested_curves(each_epoch(*lines), "x", read) == [A, B]


def test_a_suggestion_gives_every_key_that_the_study_needs():
    log = each_epoch("train loss: {b}", "val loss: {a}", before=["size = 7"])
    assert 'read: ["val loss: {loss}", "size = {size}"]' in refusal(
        log, "loss", constraints=["size"]
    )


@pytest.mark.parametrize(
    "log",
    [
        ["a loss=1 b loss=2"],
        each_epoch("Epoch {e} loss: {a}", before=["Target loss: 0.01"]),
        each_epoch("val_loss: {a}", after=["Final val_loss: 0.1"]),
        each_epoch("epoch {e} loss: {b}", after=["val loss: 0.7"]),
        each_epoch("epoch {e} train loss: {b}", after=["test loss: 0.7"]),
    ],
)
def test_a_second_source_that_speaks_once_is_refused_too(log):
    assert "two things" in refusal(log, "val_loss" if "val_loss" in log[0] else "loss")


def test_a_constraint_is_no_mean_of_two_phases():
    log = each_epoch("train recall: {b}", "val recall: {a} loss: {a}")
    assert "two things as 'recall'" in refusal(log, "loss", constraints=["recall"])


@pytest.mark.parametrize(
    "log",
    [
        ["x=0.9", "x=0.7 (new best)", "x=0.8"],
        ["New best! x=0.9", "New best! x=0.7", "no improvement, x=0.8"],
        ["x=0.9", "Saved the best model, x=0.9", "x=0.7", "Saved the best model, x=0.7", "x=0.8"],
        ["x=0.9", "best x=0.9", "x=0.7", "best x=0.7", "x=0.8", "best x=0.7"],
        ["x: 0.9 (best x: 1)", "x: 0.7 (best x: 0.9)", "x: 0.8 (best x: 0.7)"],
        ["[warm-up] epoch 1 x=0.9", "[main] epoch 2 x=0.7", "[main] epoch 3 lr dropped x=0.8"],
        ["Initial x=0.9", "epoch 1 x=0.7", "epoch 2 x=0.8"],
        ["Mon Dec 28 23:59 INFO x=0.9", "Tue Dec 29 00:01 WARNING x=0.7", "[3fa9c1] x=0.8"],
        ["Namespace(epoch=100, step=5)", "x=0.9", "x=0.7", "x=0.8"],
        ["x=0.9", "Saved epoch 0", "x=0.7", "Saved epoch 1", "x=0.8", "Best epoch 1"],
        ["[best] x=0.9", "[best] x=0.7", "x=0.8"],
        ["Before fine-tuning: x=0.9", "epoch 1 x=0.7", "epoch 2 x=0.8"],
        ["epoch 0 x=0.9", "epoch 0 x=0.7", "epoch 1 x=0.8"],
        ["step 750 x=0.9", "step 1,000 x=0.7", "step 1.2e+03 x=0.8"],
        ["Epoch 1 loss=1", "x=0.9", "Epoch 2 loss=1", "x=0.7", "Epoch 3 loss=1 (saved)", "x=0.8"],
        ["Epoch 0 [6/9]", "x=0.9", "Epoch 1 [2/9]", "x=0.7", "Epoch 1 [8/9]", "x=0.8"],
        each_epoch("Epoch {e}/3", "x={a} | best epoch: 1"),
        each_epoch("x={a} time per epoch: {a}"),
        each_epoch("patience (0/5) x={a}"),
        each_epoch("epoch 0 kl=1", "epoch 1 kl=1", "update {e} x={a}"),
        each_epoch("x={a}", before=["Namespace(epoch=1)"]),
        each_epoch("Epoch 1, tokens {s}, x={a}"),
        each_epoch("x={a}", before=["Starting from epoch 0"]),
        each_epoch("epoch {e} x={a}", before=["Initial best x=inf"]),
        ["Epoch 1: frozen", "x=0.9", "x=0.7", "Epoch 3: unfrozen", "x=0.8"],
        ["step 30 x=0.9", "step 25 x=0.7", "step 12 x=0.8"],
        each_epoch("Saving checkpoint, x={a}", "Epoch {e} x={a}"),
        each_epoch("step=390 loss=1", "x={a}"),
        each_epoch("epoch={e} x={a}", "epoch={e} x={a}"),  # two ranks print the same
        each_epoch("Epoch {e} [390/390] x={a}"),
        each_epoch("[{e}/3] x={a}"),
        each_epoch("epoch=1 step={s} x={a}"),
        each_epoch("epoch=1 iter={s} loss=1", "epoch=1 x={a}"),
        each_epoch("[{s}/300] loss=1", "x={a}", before=["Epoch 1"]),
        ["episode=1 step=200 x=0.9", "episode=2 step=200 x=0.7", "episode=3 step=57 x=0.8"],
        each_epoch("epoch {e} x={a}", after=each_epoch("epoch {e} x={a}")),  # a summary
        ["\r 30%|#  | 3/10 [00:01<00:02, 3it/s]x=0.9", "\r   \rx=0.7", "x=0.8\r"],
    ],
)
def test_a_log_of_one_curve_raises_no_alarm(log):
    assert read_log(log, "x").curve == A


def test_a_stuck_training_has_all_its_rows():
    assert read_log(["Starting from epoch 0", *["acc=0.1"] * 5], "acc").curve == [0.1] * 5


def test_a_repeat_with_fewer_digits_is_no_second_source():
    assert read_log(["Epoch 1 loss=0.001876", "Final loss: 0.0019"], "loss").curve == [0.001876]


def test_two_episodes_may_end_at_one_step():
    log = [f"global_step={step}, return={n}" for n, step in enumerate([40, 52, 52, 90, 120])]
    assert read_log(log, "return").curve == [0, 1, 2, 3, 4]


def test_a_fraction_of_an_epoch_may_be_rounded():
    log = [str({"eval_loss": n, "epoch": e}) for n, e in enumerate([0.01, 0.02, 0.02, 0.03])]
    assert read_log(log, "eval_loss").curve == [0, 1, 2, 3]


@pytest.mark.parametrize("read", [None, "loss: {loss}"])
def test_phases_that_only_their_headings_tell_apart_are_refused(read):
    log = each_epoch("Training...", "  loss: {b}", "Validation...", "  loss: {a}")
    assert "No `read` picks" in refusal(log, "loss", read)


def test_evaluations_within_an_epoch_are_rows():
    log = [f"Epoch {e} [{n}/400] val_loss: {e}.{n}" for e in (1, 2) for n in (200, 400)]
    assert read_log(log, "val_loss").curve == [1.2, 1.4, 2.2, 2.4]


STAMPS = [
    "",
    "2026-12-29 10:{n:02}:59,123 ",
    "[10:{n:02}:07] ",
    "I1229 10:{n:02}:00.5 77 a.py:12] ",
]
STAMPS += ["{day} Dec {n} 9:00 {half} - ", "[12/{n} 22:20:55 d2.utils]: ", "{level}:root:", "#{n} "]
BODIES = [
    "val_loss={v}",
    "Epoch {n}/99 | lr 0.1 | val_loss: {v}",
    "step={n}00 loss=2 val_loss = {v}",
]
BODIES += ['{{"epoch": {n}, "val_loss": {v}, "time": "10:{n}"}}', "{{'val_loss': '{v}', 'n': {n}}}"]
SUFFIXES = ["", " (new best)", " *", " best=0.1", ", saving model", " took 3.2s"]
OTHERS = [
    "",
    "loss=3",
    "UserWarning: 2 workers",
    "é 日本語",
    "lr: 1e-3",
    "Saved to /a/epoch=1-b.ckpt",
]
OTHERS += ["\r 50%|█  | 5/10 [00:01<00:01, 5it/s, loss=2]\r100%|███| 10/10 [00:02<00:00, 5it/s]"]
DECORATIONS = st.fixed_dictionaries(
    {
        "day": st.sampled_from(["Mon", "Tue"]),
        "half": st.sampled_from(["AM", "PM"]),
        "level": st.sampled_from(["INFO", "WARNING"]),
        "colour": st.sampled_from(["", "\x1b[32m", "\x1b[1;38;5;208m"]),
        "suffix": st.sampled_from(SUFFIXES),
        "others": st.lists(st.sampled_from(OTHERS), max_size=3),
    }
)


@given(
    st.lists(st.tuples(st.floats(-1e9, 1e9) | st.just(0.5), DECORATIONS), min_size=1, max_size=8),
    st.sampled_from(STAMPS),
    st.sampled_from(BODIES),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([None, "val_loss{}{val_loss}", {"regex": r"val_loss\W+?(?P<val_loss>[\d.]+)"}]),
    st.lists(st.integers(0, 600), max_size=20),
)
def test_a_curve_comes_back_from_among_any_decoration(epochs, stamp, body, newline, read, cuts):
    lines = []
    for n, (value, extra) in enumerate(epochs, 1):
        line = stamp.format(n=n, **extra) + extra["colour"] + body.format(n=n, v=value)
        lines += [*extra["others"], f"{line}\x1b[0m{extra['suffix']}"]
    text = "".join(line + newline for line in lines)
    assert read_log(text, "val_loss", read, cuts=cuts).curve == [value for value, _ in epochs]


@pytest.mark.parametrize(
    ("read", "log"),
    [
        (None, each_epoch("epoch={e} val_loss={a}", after=["epoch=3 val_loss=0.1"])),
        (None, each_epoch("step={s} val_loss={a}", after=["step=300 val_loss=0.1"])),
        (None, each_epoch("Epoch {e}/3", "val_loss: {a}", after=["val_loss: 0.1"])),
        (
            None,
            each_epoch("Epoch {e} val_loss: {a}", after=["On the final weights: val_loss: 0.1"]),
        ),
        (None, each_epoch("epoch={e} val_loss={a}", after=["epoch=2 val_loss=0.1"])),
        (None, each_epoch("val_loss={a}", after=["Loading the best model", "val_loss=0.1"])),
        ("val_loss={val_loss}", each_epoch("Epoch {e} val_loss={a}", after=["val_loss=0.1"])),
    ],
)
def test_what_is_evaluated_again_after_the_last_row_is_final(read, log):
    result = read_log(log, "val_loss", read)
    assert result.curve == A and result.final["val_loss"] == 0.1


def test_one_epoch_and_its_closing_evaluation():
    log = ["{'eval_loss': 0.9, 'epoch': 1.0}", "{'train_loss': 1, 'epoch': 1.0}"]
    result = read_log([*log, "{'eval_loss': 0.1, 'epoch': 1.0}"], "eval_loss")
    assert result.curve == [0.9] and result.final == {"eval_loss": 0.1, "train_loss": 1}


def test_a_final_key_as_the_metric():
    log = each_epoch("val acc={a}", after=["test acc=0.1"])
    assert read_log(log, "final/acc").final["acc"] == 0.1
    assert read_log(["acc=0.1"], "final/acc").final["acc"] == 0.1
    assert read_log(["is 0.1"], "final/acc", "is {final/acc}").final["acc"] == 0.1
    assert "twice" in refusal([*log, "test acc=0.2"], "final/acc")


@pytest.mark.parametrize(
    "lines", [["epoch={e} x={a}", "epoch={e} x={b}"], ["Epoch {e}", "x={a}", "x={b}"]]
)
def test_two_values_for_one_count_are_refused(lines):
    log = each_epoch(*lines)
    assert "one count is one row" in refusal(log, "x")
    assert suggested_curves(log, "x") == [[0.9, 0.3, 0.7, 0.2, 0.8, 0.1]]


@pytest.mark.parametrize(
    "read", [None, "epoch={epoch} x={x}", {"regex": r"=(?P<epoch>\d) x=(?P<x>.*)"}]
)
def test_a_count_that_starts_again_is_folds(read):
    log = each_epoch("epoch={e} x={a}", after=each_epoch("epoch={e} x={b}"))
    assert "`repeats`" in refusal(log, "x", read)
    assert suggested_curves(log, "x", read) == [A + B]  # for stages of one training


@pytest.mark.parametrize("read", [None, "x={x}"])
@pytest.mark.parametrize(
    "lines",
    [
        ["fold={e} x={a}"],
        ["Fold {e}/3", "x={b}", "x={a}"],
        ["seed {e}: x={a}"],
        ["[CV {e}/3] END x={a}"],
    ],
)
def test_folds_that_are_named_are_refused_in_every_form(read, lines):
    said = refusal(each_epoch(*lines), "x", read)
    assert "`repeats`" in said and "read:" not in said


def test_a_program_that_goes_back_to_a_checkpoint_is_not_folds():
    log = [f"epoch={epoch} x={value}" for value, epoch in enumerate([0, 1, 2, 3, 2, 3, 4])]
    assert read_log(log, "x").curve == list(range(7))


@pytest.mark.parametrize("read", [None, "acc: {acc}"])
@pytest.mark.parametrize(
    "lines",
    [
        ["Epoch {e} [100/300] acc: {a}", "Epoch {e} [200/300] acc: {b}"],
        ["Epoch {e} step 100/300 acc: {a}", "Epoch {e} step 200/300 acc: {b}"],
        ["epoch {e} batch 0 acc: {a}", "epoch {e} batch 1 acc: {b}"],
        ["Val [1/2] acc: {a}", "Val [2/2] acc: {b}"],
        ["Test: [0/50] acc: {a}"],
        ["[{e},  2000] acc: {a}", "[{e},  4000] acc: {b}"],
    ],
)
def test_batches_are_refused(read, lines):
    assert "for each batch" in refusal(each_epoch(*lines), "acc", read)


def test_a_step_below_the_metric_in_a_table_is_its_rows():
    log = each_epoch("| steps | 1 |", "------", "| reward | {a} |", "| steps | {s} |", "------")
    result = read_log(log, "r", ["reward | {r}", "steps | {step}"])
    assert [row["step"] for row in result.rows] == [100, 200, 300] and result.curve == A


@pytest.mark.parametrize(
    "lines",
    [
        ["val_acc={b}", "val_loss={a}"],
        ["val_loss={a}", "val_acc={b}"],
        ["epoch={e} val_loss={a}", "epoch={e} val_acc={b}", "took=3"],
    ],
)
def test_the_other_numbers_of_an_evaluation_are_in_its_row(lines):
    assert [row["val_acc"] for row in read_log(each_epoch(*lines), "val_loss").rows] == B


def test_an_evaluations_loss_is_not_averaged_with_the_trainings():
    log = each_epoch("train loss: {b}", "val loss: {a} acc: 0.5")
    assert [row["loss"] for row in read_log(log, "acc").rows] == A


def test_a_constraint_before_the_metric_that_the_first_row_lacks():
    log = each_epoch("recall={b}", "loss={a}", before=["loss=2"])
    rows = read_log(log, "loss", constraints=["recall"]).rows
    assert [row.get("recall") for row in rows] == [None, *B]


def test_printed_settings_do_not_use_up_the_keys():
    settings = str({f"option{n}": n for n in range(1000)})
    rows = read_log(each_epoch("acc={b}", "loss={a}", before=[settings]), "loss").rows
    assert [row["acc"] for row in rows] == B and len(rows[0]) < 210
