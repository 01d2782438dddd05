"""What a report is made of, before it is written as HTML or as Markdown.

    Section("budget", "The budget", [Facts({"Limit": "40 trials"})])

Every text in a block is plain, and may be the user's. It is the writer of each format that escapes
it, masks its secrets and spells out its control characters.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Paragraph:
    text: str


@dataclass(frozen=True)
class Headline:
    """A paragraph that stands out."""

    text: str


@dataclass(frozen=True)
class Code:
    """Lines that keep their spaces, such as a command or a log."""

    text: str


@dataclass(frozen=True)
class Facts:
    """Texts under their labels. A label with no text is left out."""

    by_label: Mapping[str, str | None]

    @property
    def known(self) -> dict[str, str]:
        return {label: text for label, text in self.by_label.items() if text}


@dataclass(frozen=True)
class Table:
    """Rows that are each named by their first cell."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Fold:
    """Blocks that the page shows when their summary is clicked. Markdown always shows them."""

    summary: str
    blocks: Sequence["Block"]
    is_open: bool = False


@dataclass(frozen=True)
class Plot:
    """A place on the page where `plots.js` draws. Markdown has nothing for it."""

    element_id: str


Block = Paragraph | Headline | Code | Facts | Table | Fold | Plot


@dataclass(frozen=True)
class Section:
    """A heading and its blocks. A section with no blocks is left out."""

    element_id: str
    title: str
    blocks: Sequence[Block]
