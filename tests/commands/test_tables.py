import sys

import pytest

from tests.support import NASTY
from trialwatch._commands.tables import side_by_side, table

ROWS = [["trial", "", "parameters"], ["0001", "漢字", "lr=0.001 width=256 dropout=0.25"]]


@pytest.fixture(autouse=True)
def narrow(monkeypatch):
    monkeypatch.setenv("COLUMNS", "30")
    monkeypatch.setenv("FORCE_COLOR", "1")


def test_in_a_pipe_a_row_is_one_plain_line():
    assert table(ROWS).splitlines() == [
        "trial        parameters",
        "0001   漢字  lr=0.001 width=256 dropout=0.25",
    ]


def test_on_a_narrow_terminal_the_last_column_goes_below(monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    lines = ["trial", "0001   漢字", "  lr=0.001 width=256", "  dropout=0.25"]
    assert table(ROWS).splitlines() == lines


def test_columns_side_by_side_share_the_width():
    rows = [["goal", "minimize val/loss", "-"], ["", "", ""], ["  x", "1", "2"]]
    lines = ["goal  minimize    -", "      val/loss", "", "  x   1           2"]
    assert side_by_side(rows).splitlines() == lines


def test_text_stays_text():
    shown = table([["[red]title"], [f"{NASTY}:smile:\n"]])
    assert shown == "[red]title\n" + NASTY.replace("\x1b", r"\x1b") + r":smile:\n"
