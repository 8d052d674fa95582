"""Paragraphs and tables for an 80-column terminal. Users' text stays text."""

import re
import textwrap
from collections.abc import Iterable, Sequence

from rich.cells import cell_len

from checkpace._core.findings import Finding

Row = dict[str, str]
"""A table's cells, by their column's name."""
Notes = Iterable[tuple[str, Iterable[str]]]
"""Labels, each with its sentences."""

WIDTH = 80
_ROOM = WIDTH - 2
_LABEL_WIDTH = 12
_WORD = r"""(?:'[^']*'|"[^"]*"|\S)+"""
_PHRASE = re.compile(rf"{_WORD}(?: +(?!-){_WORD})*")
_TOGETHER = re.compile(r"(\d[dhm](?= \d+[hms])|--[a-z-]+(?= [\d'A-Z])|\S(?=.{1,300}'checkpace\[)) ")


def printable(text: str) -> str:
    """A job's name must not move the cursor or change the colours."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def paragraph(text: str, first: str = "", rest: str = "") -> str:
    # To be copied, words stay whole, as do durations, a flag with its value and an install command.
    return textwrap.fill(
        _TOGETHER.sub("\\1\0", printable(text)),
        WIDTH,
        initial_indent=first,
        subsequent_indent=rest,
        break_long_words=False,
        break_on_hyphens=False,
    ).replace("\0", " ")


def command(text: str) -> str:
    """Over several lines that a shell takes as one, broken before a flag where that will do."""
    lines = [" "]
    for phrase in _PHRASE.findall(printable(text)):
        for part in [phrase] if len(phrase) <= _ROOM - 4 else re.findall(_WORD, phrase):
            if len(lines[-1]) + 1 + len(part) > _ROOM and lines[-1].strip():
                lines[-1] += " "
                lines.append("   ")
            lines[-1] += f" {part}"
            # Inside a word the next line has no indent, as the shell would part the word there.
            while len(last := lines[-1]) > _ROOM and (cut := _cut(last, part)):
                lines[-1:] = last[:cut], last[cut:]
    return "\\\n".join(lines)


def _cut(line: str, word: str) -> int:
    """After a comma or a slash. Between quotes, a backslash would become part of the word."""
    return 0 if re.search("['\"]", word) else max(line.rfind(each, 0, _ROOM) for each in ",/") + 1


def notes(entries: Notes) -> str:
    """Labelled paragraphs. One with no sentences is left out."""
    texts = ((label, " ".join(sentences)) for label, sentences in entries)
    return "\n".join(
        paragraph(text, label.ljust(_LABEL_WIDTH), " " * _LABEL_WIDTH)
        for label, text in texts
        if text
    )


def table(rows: Sequence[Row], left: Iterable[str] = ()) -> str:
    """Columns in the first row's order, without those that are empty throughout."""
    names = [name for name in (rows[0] if rows else ()) if any(row[name] for row in rows)]
    columns = []
    # Rich's own table takes half a second for 200 candidates.
    for name in names:
        cells = [printable(cell) for cell in (name, *(row[name] for row in rows))]
        width = max(map(cell_len, cells))
        pad = str.ljust if name in left else str.rjust
        columns.append([pad(cell, width - cell_len(cell) + len(cell)) for cell in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def page(*blocks: str) -> str:
    return "\n\n".join(filter(None, blocks))


def findings(found: Iterable[Finding]) -> str:
    """List findings, with the most severe first."""
    order = ("error", "warning", "info")
    ranked = sorted(found, key=lambda finding: order.index(finding.severity))
    return "\n".join(paragraph(f"{f.code}: {f.message}", "! ", "  ") for f in ranked)
