import math

import pytest

from trialwatch._errors import SearchError
from trialwatch._objectives.program.line_readers import Pairs, Pattern, Regex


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
    for reader in (Pairs("x", []), Pattern("x = {x}"), Regex(r"x = (?P<x>.*) \|")):
        assert repr(reader.read(f"| x = {text} |").get("x")) == repr(value and float(value))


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
    assert repr(Pairs("loss", ["top 1"]).read(line)) == repr(values)


@pytest.mark.parametrize(
    "lines",
    [
        ["Train loss: 1", "Validation loss: 2"],
        ["a loss=1 b loss=2"],
        ["loss=1", "[val] epoch=0 loss=2"],
        ['{"phase": "val", "loss": 1}', '{"phase": "test", "loss": 1}'],
    ],
)
def test_two_things_under_one_name_are_refused(lines):
    with pytest.raises(SearchError, match="two things"):
        list(map(Pairs("loss", []).read, lines))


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
    ],
)
def test_patterns(pattern, line, values):
    assert list(Pattern(pattern).read(line).values()) == values


@pytest.mark.parametrize("unit", ["a", "1", " ", "a=", "1,000", "{", "tensor(1, a", "a 1 "])
def test_a_line_that_would_make_a_plain_regex_hang(unit):
    line = unit * (200_000 // len(unit)) + ":"
    assert not Pattern("{}a{} {x}{}a{}a{}b").read(line) and not Pairs("x", []).read(line)
