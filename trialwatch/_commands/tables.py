"""Lays out every table of text that trialwatch prints, with rich.

    print(table([["trial", "val/loss"], ["0007-4d4e195f", "0.31"]]))

A table is a list of rows, of which the first is the header. Its cells hold the user's text, so
they are never read as markup, and their control characters are spelt out. Only `live_table` has
colours. In a pipe or a log each row is one line, however long, except in `side_by_side`.

rich is imported on first use, so that `--json` and `trialwatch.load` do not wait for it.
"""

import io
import shutil
import sys
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

from trialwatch._core.text import printable

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.table import Table
    from rich.text import Text

Rows = Sequence[Sequence[str]]

GAP = 2  # spaces between columns
UNLIMITED_WIDTH = 10**9
MIN_WRAPPED_WIDTH = 10  # however many columns share a terminal, their words stay legible

# The widths of a live table's columns. The first stops them from shifting as numbers change, and
# the second leaves room for the last column.
MIN_LIVE_WIDTH = 7
MAX_LIVE_WIDTH = 30


def plain_table(rows: Rows) -> str:
    """A table with one line for each row, whatever the terminal's width."""
    return "\n".join(_table_lines(rows))


def table(rows: Rows) -> str:
    """A table whose last column may be long, such as a trial's parameters.

    On a terminal that is too narrow, each row's last cell goes on lines of its own below the row.
    """
    width = shutil.get_terminal_size().columns
    if not sys.stdout.isatty() or _table_width(rows) <= width:
        return plain_table(rows)
    header, *shortened_rows = _table_lines([row[:-1] for row in rows])
    lines = [header]
    for shortened, row in zip(shortened_rows, rows[1:], strict=True):
        lines.append(shortened)
        lines += textwrap.wrap(
            printable(row[-1]), width, initial_indent="  ", subsequent_indent="  "
        )
    return "\n".join(lines)


def side_by_side(rows: Rows) -> str:
    """A table of labels, and of columns that share the rest of the terminal's width equally.

    Long cells wrap even in a pipe, as one of them would push the other columns out of sight.
    """
    width = shutil.get_terminal_size().columns
    labels_width = column_width([row[0] for row in rows]) + GAP
    n_columns = len(rows[0]) - 1
    share = (width - labels_width) // n_columns - GAP
    return "\n".join(_table_lines(rows, wrap_at=max(MIN_WRAPPED_WIDTH, share)))


def live_table(rows: Rows, colour: str) -> "Table":
    """A table for a view that is redrawn: as wide as the console, and with long cells cut short.

    `colour` is that of the first column.
    """
    from rich.table import Table

    header, *body = rows
    grid = Table(box=None, pad_edge=False, expand=True, header_style="bold")
    for title in header[:-1]:
        grid.add_column(
            single_line(title), no_wrap=True, min_width=MIN_LIVE_WIDTH, max_width=MAX_LIVE_WIDTH
        )
    grid.add_column(single_line(header[-1]), no_wrap=True, ratio=1)
    for first, *rest in body:
        grid.add_row(single_line(first, colour), *map(single_line, rest))
    return grid


def single_line(text: str, style: str = "") -> "Text":
    """Text for rich that is not read as markup, and is cut short instead of wrapped."""
    from rich.text import Text

    return Text(printable(text), style, no_wrap=True, overflow="ellipsis")


def column_width(cells: Sequence[str]) -> int:
    """The width that a column takes on a terminal, where some characters are twice as wide."""
    from rich.cells import cell_len

    return max(cell_len(printable(cell)) for cell in cells)


def render_lines(renderable: "RenderableType", width: int) -> list[str]:
    """What rich draws in that width, with no colours and no spaces at the ends of lines."""
    from rich.console import Console

    console = Console(file=io.StringIO(), color_system=None, force_jupyter=False)
    lines = console.render_lines(renderable, console.options.update_width(width), pad=False)
    return ["".join(segment.text for segment in line).rstrip() for line in lines]


def _table_lines(rows: Rows, wrap_at: int | None = None) -> list[str]:
    """A table's lines. Cells wider than `wrap_at` are wrapped, except in the first column."""
    from rich.table import Table
    from rich.text import Text

    grid = Table.grid(padding=(0, GAP, 0, 0))
    for index, cells in enumerate(zip(*rows, strict=True)):
        width = column_width(cells)  # rich would measure each cell, which is far slower
        if wrap_at is not None and index > 0:
            width = min(width, wrap_at)
        grid.add_column(width=width, overflow="fold")
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    return render_lines(grid, UNLIMITED_WIDTH)


def _table_width(rows: Rows) -> int:
    widths = [column_width(cells) for cells in zip(*rows, strict=True)]
    return sum(widths) + GAP * (len(widths) - 1)
