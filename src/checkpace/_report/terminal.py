"""Renders a view as text for an 80-column terminal."""

import textwrap
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from rich.cells import cell_len

from checkpace._core.documents.base import Document
from checkpace._report.layout import WIDTH, clipped, command, paragraph, printable
from checkpace._report.view import (
    Checklist,
    DataTable,
    Notes,
    Paragraph,
    Quote,
    RichCell,
    Row,
    SideBySide,
    Subheading,
    TextList,
    View,
    ViewPart,
    as_cell,
)
from checkpace._report.views import view_of

_NOTE_LABEL_WIDTH = 12
_ROW_LABEL_WIDTH = 14
_LONGEST_CELL = 150
_LONGEST_QUOTE = 200


def render(document: Document) -> str:
    """Give a document's text for standard output. Its findings are not part of that."""
    view = view_of(document)
    blocks = [_part(part) for part in view.parts if not part.page_only]
    return "\n\n".join([_headline(view), *blocks])


def _headline(view: View) -> str:
    if view.one_paragraph:
        lines = [paragraph(" ".join(view.headline))]
    else:
        lines = [paragraph(sentence) for sentence in view.headline]
    return "\n".join([*lines, *map(_bullet, view.reasons)])


def _part(part: ViewPart) -> str:
    match part:
        case Paragraph():
            return paragraph(part.text)
        case Subheading():
            return paragraph(f"{part.text}:")
        case Notes():
            return "\n".join(_note(label, text) for label, text in part.entries)
        case TextList():
            return _list(part)
        case DataTable():
            return _table(part)
        case SideBySide():
            return _side_by_side(part)
        case Checklist():
            return _checklist(part)
    raise TypeError(f"The terminal cannot show a {type(part).__name__}.")


def _bullet(text: str) -> str:
    return paragraph(text, "- ", "  ")


def _note(label: str, text: str) -> str:
    label = printable(label)
    if len(label) >= _NOTE_LABEL_WIDTH:
        return paragraph(f"{label}: {text}", rest="  ")
    return paragraph(text, label.ljust(_NOTE_LABEL_WIDTH), " " * _NOTE_LABEL_WIDTH)


def _list(part: TextList) -> str:
    if part.style == "bullets":
        return "\n".join([paragraph(part.title), *map(_bullet, part.items)])
    lines = [paragraph(f"{part.title}:")]
    for number, item in enumerate(part.items, 1):
        if part.style == "commands":
            lines.append(command(item))
        else:
            lines.append(paragraph(item, f"{number:>2}. ", "    "))
    return "\n".join(lines)


def _cell_lines(cell: str | RichCell) -> Sequence[str]:
    cell = as_cell(cell)
    return cell.brief or [cell.text]


def _table(table: DataTable) -> str:
    rows = table.top_rows(table.terminal_rows)
    columns = list(rows[0])
    lines = _aligned(columns, rows, table.left)
    for dropped in table.droppable:
        if max(map(len, lines)) > WIDTH:
            columns = [name for name in columns if name != dropped]
            lines = _aligned(columns, rows, table.left)
    if more := table.total_rows - len(rows):
        lines.append(paragraph(f"... and {more:,} more, which --json lists. {table.when_cut}"))
    if table.legend:
        lines.append(paragraph(table.legend))
    if table.caption:
        lines += ["", paragraph(table.caption)]
    return "\n".join(lines)


def _aligned(columns: Sequence[str], rows: Sequence[Row], left: Sequence[str]) -> list[str]:
    """Pad the cells into columns. Rich's own table would take half a second for 200 rows."""
    grid = [list(map(printable, columns))]
    for row in rows:
        for line in zip_longest(*(_cell_lines(row[name]) for name in columns), fillvalue=""):
            grid.append(list(map(printable, line)))
    widths = [max(map(cell_len, column)) for column in zip(*grid, strict=True)]

    def padded(text: str, column: str, width: int) -> str:
        padding = " " * (width - cell_len(text))
        return text + padding if column in left else padding + text

    return ["  ".join(map(padded, line, columns, widths)).rstrip() for line in grid]


def _side_by_side(part: SideBySide) -> str:
    blocks = []
    for table in part.in_threes():
        lines = list(_wrapped_row("", table.subjects))
        for label, cells in table.rows:
            lines += _wrapped_row(" ".join(_cell_lines(label)), [cell.text for cell in cells])
        blocks.append("\n".join(lines))
    text = "\n\n".join(blocks)
    return f"{text}\n{part.legend}" if part.legend else text


def _wrapped_row(label: str, cells: Sequence[str]) -> Iterator[str]:
    # A last column that stands alone is no wider than one of two.
    width = (WIDTH - _ROW_LABEL_WIDTH) // max(len(cells), 2) - 2
    wrapped = [textwrap.wrap(clipped(cell, _LONGEST_CELL), width) for cell in cells]
    for first, *pieces in zip_longest([label], *wrapped, fillvalue=""):
        padded = [piece.ljust(width) for piece in pieces]
        yield "  ".join([first.ljust(_ROW_LABEL_WIDTH), *padded]).rstrip()


def _checklist(checklist: Checklist) -> str:
    width = checklist.mark_width
    lines = []
    for entry in checklist.entries:
        text = f"{entry.name}: {entry.text}" if entry.text else entry.name
        lines.append(paragraph(text, entry.mark.text.ljust(width), " " * width))
        lines += map(_quote, entry.quotes)
    return "\n".join(lines)


def _quote(quote: Quote) -> str:
    if quote.line is None:
        return paragraph(quote.text, "  | ", "  |   ")
    return paragraph(clipped(quote.text, _LONGEST_QUOTE), f"{quote.line:>8} | ", f"{'':>8} | ")
