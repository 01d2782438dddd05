import math

import pytest

from tests.logs import read_log, refusal
from trialwatch._objectives.program.reading.line_readers import (
    PairReader,
    PatternReader,
    RegexReader,
)
from trialwatch._objectives.program.reading.parsing import numbers_in
from trialwatch._objectives.program.reading.readings import WantedKeys

WANTED = WantedKeys(("x",), bests=("top 1", "Acc@1"))


def values_in(line, reader):
    match = reader.read(" ".join(line.split()), line)
    return (
        numbers_in(match.fields) | {each.key: each.value for each in match.numbers} if match else {}
    )


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-05", 1e-5),
        ("-2.5E+3", -2500),
        ("1,234.5", 1234.5),
        ("93.1%", 93.1),
        (".5", 0.5),
        ("-inf", -math.inf),
        ("NaN", math.nan),
        ("tensor(0.53)", 0.53),
        ("tensor([0.53], device='cuda:0', grad_fn=<MeanBackward0>)", 0.53),
        ("np.float64(0.53)", 0.53),
        *[(text, None) for text in ("0,53", "1.2M", "1.2.3", "info", "nano", "None", "12,34.5")],
    ],
)
def test_a_number_is_read_alike_in_every_form(text, value):
    for reader in (
        PairReader(WANTED),
        PatternReader("x = {x}"),
        RegexReader(r"x = (?P<x>.*) \|", WANTED),
    ):
        assert repr(values_in(f"| x = {text} |", reader).get("x")) == repr(value and float(value))


@pytest.mark.parametrize(
    ("line", "values"),
    [
        ("INFO:root:val/loss=0.5,lr=1e-3", {"val/loss": 0.5, "lr": 1e-3}),
        ('{"val": {"loss": NaN}, "ok": true, "name": "a=1"}', {"val/loss": math.nan}),
        ("{'loss': '0.25', 'eval_loss': 1.5}", {"loss": 0.25, "eval_loss": 1.5}),
        ("5/9 {'loss': nan, 'acc': tensor(0.5)}", {"loss": math.nan, "acc": 0.5}),
        ("time: 12:30 date: 2026-01-02 id=3fa a.py:12 took: 2.5s", {"took": 2.5}),
        ("{'val': {'loss': np.float64(0.5)}, 'norm': inf}", {"val/loss": 0.5, "norm": math.inf}),
        ("Saving epoch=0-loss=0.50.ckpt", {}),
        ("top 1: 0.75.", {"top 1": 0.75}),
    ],
)
def test_pairs(line, values):
    assert repr(values_in(line, PairReader(WANTED))) == repr(values)


@pytest.mark.parametrize(
    ("pattern", "line", "values"),
    [
        ("epoch {e} | time: {}s | loss {l}", "| epoch   2 | time: 3.1s | loss  5.2 |", [2, 5.2]),
        ("[{a}/{b}] ({c}%) {{x}}", "[3/10] (30%) {x}", [3, 10, 30]),
        ("{a},{b}", "1,2", [1, 2]),
        ("size {a}M loss:{b:.2f}", "size 1.5M loss: 2", [1.5, 2]),
        ("{}{a} left", "x -12.5 left", [-12.5]),
        ("loss {a},", "loss 0,53, acc", []),
        ("loss {a}, then", "loss 1 then", []),
        ("AP: {a},", "AP: 17.5,50.1", [17.5]),
        ("all {a} {b}", "football 128 0.9", []),
        ("loss {a}", "val_loss 1", []),
        ("{a} on val", "0.5 on values", []),
        ("[{a}/{a}] {b}", "[ 3/7] 0.5", []),
        ("[{a}/{a}] {b}", "[ 7/7] 0.5", [7, 0.5]),
    ],
)
def test_patterns(pattern, line, values):
    assert list(values_in(line, PatternReader(pattern)).values()) == values


@pytest.mark.parametrize("unit", ["a", "1", " ", "a=", "1,000", "{", "tensor(1, a", "a 1 "])
def test_a_line_that_would_make_a_plain_regex_hang(unit):
    line = unit * (200_000 // len(unit)) + ":"
    assert not values_in(line, PatternReader("{}a{} {x}{}a{}a{}b"))
    assert read_log([line, "x=1"], "x").curve == [1]


@pytest.mark.parametrize(
    ("regex", "line", "values"),
    [
        (r"mse: (?P<x>[0-9.]+)", "mse: 9.5e-05", {"x": 9.5e-5}),
        (r"mse: (?P<x>[0-9.]+).*done", "mse: 9.5e-05, done", {"x": 9.5e-5}),
        (r"reward.*?(?P<x>[0-9.]+)", "reward  -12.5", {"x": -12.5}),
        (r"loss.*(?P<x>[0-9.]+)", "loss 0.25", {"x": 0.25}),
        (r"loss (?P<x>\d+)", "loss 1,234.5", {"x": 1234.5}),
        (r"loss (?P<x>\S+)", "loss 0.5, acc 1", {"x": 0.5}),
        (r"loss (?P<x>[\d.]+)", "loss 0.5.", {"x": 0.5}),
        (r"loss (?P<x>[\d.]+)", "loss 0,53", {}),
        (r"size (?P<x>[\d.]+)M", "size 1.5M", {"x": 1.5}),
        (r"loss -(?P<x>[\d.]+)", "loss -0.5", {"x": 0.5}),
        (r"(?P<a>\d+),(?P<b>\d+)", "1,234", {"a": 1, "b": 234}),
        (r"\tacc (?P<Acc_1>\S+)", "a\tacc 7", {"Acc@1": 7}),
    ],
)
def test_a_regex_reads_whole_numbers(regex, line, values):
    assert values_in(line, RegexReader(regex, WANTED)) == values


def test_a_long_record_is_read_and_one_past_the_limit_stops_the_launch():
    def record(loss, items):
        return f'{{"predictions": [{"0.5, " * items}1], "val": {{"loss": {loss}}}}}'

    log = [record(0.9, 1), record(0.1, 30_000), record(0.4, 1)]
    assert read_log(log, "val/loss", cuts=range(0, 150_000, 65_536)).curve == [0.9, 0.1, 0.4]
    said = refusal([log[0], record(0.1, 900_000)], "val/loss", cuts=range(0, 1 << 22, 65_536))
    assert "Line 2 of the program's output" in said and "longer than 4 MiB" in said
    assert read_log(["." * (5 << 20), log[0]], "val/loss").curve == [0.9]


@pytest.mark.parametrize(
    ("metric", "line"),
    [("val/loss", "{'val': {'loss': 0.1}, 'model': <Net>}"), ("reward", "reward: 1.2K")],
)
def test_a_line_whose_metric_cannot_be_read_is_not_dropped(metric, line):
    assert "Line 2 of the program's output may hold" in refusal([f"{metric}=1", line], metric)
