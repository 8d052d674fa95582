"""What the file in --costs holds, by its name and its first bytes."""

import shlex
from contextlib import suppress
from pathlib import Path

from checkpace._audit.claims import shipped
from checkpace._core.documents.peek import Head, head
from checkpace._core.errors import InputError

# Not .txt, which is as often a log.
_PAGES = (".md", ".markdown", ".mdx", ".rst", ".html", ".htm", ".xhtml", ".pdf")
_HEAD_BYTES = 2**16


def is_claim(path: str) -> bool:
    """Whether it names a claim file, or a claim that comes with checkpace."""
    return path.lower().endswith(".toml") or (path in shipped() and not Path(path).exists())


def refuse_a_page(path: str) -> None:
    if path.lower().endswith(_PAGES):
        raise InputError(
            f"{path}: is a page, whose figures a person should check before a plan rests on them. "
            f"Run: checkpace audit {shlex.quote(path)} --write-claim claim.toml. Correct that "
            "file, and give --costs claim.toml."
        )


def is_a_runs(path: str) -> bool:
    """Anything but one of our documents. A ledger is JSON too, but each line is whole."""
    if "://" in path or Path(path).is_dir():
        return True
    with suppress(OSError):
        if Path(path).is_file() and not path.lower().endswith(".toml"):
            with Path(path).open(encoding="utf-8-sig", errors="replace") as file:
                first, _, rest = file.read(_HEAD_BYTES).strip().partition("\n")
            return not first.startswith("{") or bool(rest and head(first) == Head())
    return False
