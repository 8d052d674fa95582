"""Wraps and shortens text for an 80-column terminal. Users' text stays text."""

import re
import textwrap
from collections.abc import Iterable

from checkpace._core.findings import Finding

WIDTH = 80
_COMMAND_WIDTH = WIDTH - len(" \\")
_LONGEST_WORD = 64
_SEVERITIES = ("error", "warning", "info")

_SHELL_WORD = r"""(?:'[^']*'|"[^"]*"|\S)+"""
_FLAG_AND_VALUES = re.compile(rf"{_SHELL_WORD}(?: +(?!-){_SHELL_WORD})*")
_UNBREAKABLE_SPACE = re.compile(
    r"""(
        \d[dhm](?=\ \d+[hms])           # inside a duration: 1h 30m
        | --[a-z-]+(?=\ [\d'A-Z])       # between a flag and its value
        | \S(?=.{1,300}'checkpace\[)    # in a command that installs an extra
    )\ """,
    re.VERBOSE,
)


def printable(text: str) -> str:
    """Escape control characters, so that a job's name cannot move the cursor or change colours."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def shortened(text: str, most: int = 24) -> str:
    """Cut out the middle of a long name, as names often differ only at one end."""
    if len(text) <= most:
        return text
    half = most // 2
    return f"{text[: half - 2]}...{text[1 - half :]}"


def clipped(text: str, most: int) -> str:
    """Cut off the end of a long text, and break up any word that no line could hold."""
    text = printable(" ".join(text.split()))
    if len(text) > most:
        text = text[: most - 3] + "..."
    pieces = []
    for word in text.split():
        for start in range(0, len(word), _LONGEST_WORD):
            pieces.append(word[start : start + _LONGEST_WORD])
    return " ".join(pieces)


def paragraph(text: str, first: str = "", rest: str = "") -> str:
    """Wrap text, with `first` before its first line and `rest` before the others.

    What a user may want to copy, such as a path or a flag with its value, stays on one line.
    """
    # The text has no NUL once it is printable, so that can stand for a space that must not break.
    protected = _UNBREAKABLE_SPACE.sub("\\1\0", printable(text))
    wrapped = textwrap.fill(
        protected,
        WIDTH,
        initial_indent=first,
        subsequent_indent=rest,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return wrapped.replace("\0", " ")


def command(text: str) -> str:
    """Wrap a command over lines that a shell takes as one, breaking before a flag if possible."""
    lines = [" "]
    for piece in _command_pieces(printable(text)):
        if len(lines[-1]) + 1 + len(piece) > _COMMAND_WIDTH and lines[-1].strip():
            lines[-1] += " "
            lines.append("   ")
        lines[-1] += f" {piece}"
        # Between quotes, a backslash would become part of the word.
        if "'" not in piece and '"' not in piece:
            lines += _broken_inside_word(lines.pop())
    return "\\\n".join(lines)


def _command_pieces(text: str) -> list[str]:
    """Split a command into flags with their values, or into words where those are too long."""
    pieces = []
    for phrase in _FLAG_AND_VALUES.findall(text):
        if len(phrase) <= _COMMAND_WIDTH - 4:
            pieces.append(phrase)
        else:
            pieces += re.findall(_SHELL_WORD, phrase)
    return pieces


def _broken_inside_word(line: str) -> list[str]:
    """Break a line that is too long after its commas or slashes.

    The new lines have no indent, as the shell would split the word there.
    """
    lines = []
    while len(line) > _COMMAND_WIDTH:
        cut = max(line.rfind(",", 0, _COMMAND_WIDTH), line.rfind("/", 0, _COMMAND_WIDTH)) + 1
        if not cut:
            break
        lines.append(line[:cut])
        line = line[cut:]
    return [*lines, line]


def findings(found: Iterable[Finding]) -> str:
    """List findings, with the most severe first."""
    ranked = sorted(found, key=lambda finding: _SEVERITIES.index(finding.severity))
    return "\n".join(
        paragraph(f"{finding.code}: {finding.message}", "! ", "  ") for finding in ranked
    )
