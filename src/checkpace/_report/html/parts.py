"""What a page is made of. All of it is plain text, which the template escapes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from checkpace._core.documents.audit import Evidence
from checkpace._report.layout import Notes, Row

Tone = Literal["good", "unsure", "bad"]
MOST_ROWS = 200
"""Of a table, so that a page stays small however much its documents hold."""


class Tile(NamedTuple):
    """A headline figure. `note` says how sure it is, or what it stands against."""

    label: str
    value: str
    note: str = ""


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    svg: bytes


@dataclass(frozen=True)
class Cell:
    text: str = ""
    mark: tuple[str, Tone] | None = None
    quotes: Sequence[Evidence] = ()
    output: Sequence[str] = ()


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    numeric: Sequence[str] = ()
    caption: str = ""


@dataclass(frozen=True)
class Listing:
    title: str
    lines: Sequence[str]
    code: bool = False


Block = Chart | Table | Listing


@dataclass(frozen=True)
class View:
    """One document's share of each of the page's three parts."""

    title: str
    decision: Sequence[str]
    tone: Tone | None = None
    tiles: Sequence[Tile] = ()
    pictures: Sequence[Block | None] = ()
    details: Sequence[Block | None] = ()
    notes: Notes = ()
    method: Sequence[str] = ()


def figures(
    title: str, rows: Sequence[Row], left: Iterable[str] = (), of: int | None = None
) -> Table | None:
    """A terminal view's rows, `of` so many in all. The first column and `left` hold words."""
    if not rows:
        return None
    shown, total = rows[:MOST_ROWS], of or len(rows)
    columns = [name for name in shown[0] if any(row[name] for row in shown)]
    return Table(
        title,
        columns,
        [[Cell(row[name]) for name in columns] for row in shown],
        numeric=[name for name in columns[1:] if name not in left],
        caption=some_of(len(shown), total),
    )


def some_of(shown: int, total: int) -> str:
    return f"These are {shown:,} of {total:,}. The document has them all." if shown < total else ""
