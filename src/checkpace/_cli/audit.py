from typing import Annotated, Any

import typer

import checkpace
from checkpace._cli import flags
from checkpace._cli.flags import Flag
from checkpace._cli.output import answer

_WRITE_CLAIM = Flag(
    "write_claim",
    str,
    "FILE",
    "Also write what was found as a claim file in TOML, for you to correct. With no FILE to "
    "audit, an empty one.",
)
_FILES = typer.Argument(
    metavar="FILE...",
    help="A saved page (Markdown, HTML, PDF or text), a claim file or a bench document. The "
    "claims cedana, coreweave and dynamo-snapshot come with checkpace.",
)


@flags.with_flags({"Output": [*flags.OUTPUT, _WRITE_CLAIM]})
def audit(files: Annotated[list[str] | None, _FILES] = None, **given: Any) -> None:
    """Check a benchmark claim, or whether several can be compared.

    It says what is disclosed, whether the arithmetic holds, and what to ask. It fetches nothing.

    \b
    checkpace audit page.html --write-claim claim.toml
    checkpace audit claim.toml cedana
    """
    from checkpace._report.terminal import render

    answer(checkpace.audit, render, files, given)
