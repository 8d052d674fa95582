"""Paragraphs and tables for an 80-column terminal. Users' text stays text."""

import io
import re
import textwrap
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from checkpace._core.documents.base import Finding

WIDTH = 80
_LABEL_WIDTH = 12
_TOGETHER = re.compile(r"(\d[dhm](?= \d+[hms])|--[a-z-]+(?= [\d'A-Z])) ")


def printable(text: str) -> str:
    """A job's name must not move the cursor or change the colours."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def paragraph(text: str, first: str = "", rest: str = "") -> str:
    # Words stay whole, as do durations and a flag with its value, so that they can be copied.
    return textwrap.fill(
        _TOGETHER.sub("\\1\0", printable(text)),
        WIDTH,
        initial_indent=first,
        subsequent_indent=rest,
        break_long_words=False,
        break_on_hyphens=False,
    ).replace("\0", " ")


def notes(entries: Iterable[tuple[str, Iterable[str]]]) -> str:
    """Labelled paragraphs. One with no sentences is left out."""
    texts = ((label, " ".join(sentences)) for label, sentences in entries)
    return "\n".join(
        paragraph(text, label.ljust(_LABEL_WIDTH), " " * _LABEL_WIDTH)
        for label, text in texts
        if text
    )


def table(rows: Sequence[dict[str, str]], left: Iterable[str] = ()) -> str:
    """Columns in the first row's order, without those that are empty throughout."""
    names = [name for name in (rows[0] if rows else ()) if any(row[name] for row in rows)]
    grid = Table(
        *(
            Column(Text(printable(name)), justify="left" if name in left else "right")
            for name in names
        ),
        box=None,
        pad_edge=False,
    )
    for row in rows:
        grid.add_row(*(Text(printable(row[name])) for name in names))
    out = io.StringIO()
    Console(file=out, width=1000, color_system=None, force_jupyter=False).print(grid)
    return "\n".join(line.rstrip() for line in out.getvalue().splitlines())


def page(*blocks: str) -> str:
    return "\n\n".join(filter(None, blocks))


def findings(found: Iterable[Finding]) -> str:
    return "\n".join(paragraph(f"{each.code}: {each.message}", "! ", "  ") for each in found)
