"""Run a command's function, and send its answer, findings and progress where they belong."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, cast

import typer

from checkpace._cli import progress
from checkpace._core.errors import InputError
from checkpace._core.files import check_output
from checkpace._core.stopping import Interrupted
from checkpace._core.vocabulary import SACCT_COMMAND, Progress

if TYPE_CHECKING:
    from checkpace._core.documents.base import Document

D = TypeVar("D", bound="Document")
_INPUT_FLAGS = ("plan", "costs", "request", "system", "log", "manifest", "scheduler_log")
_INTERRUPTED = 130


def answer(
    function: Callable[..., D],
    render: Callable[[D], str],
    logs: list[str] | None,
    flags: dict[str, Any],
    shown: Callable[[], AbstractContextManager[Progress | None]] = progress.reading,
) -> D:
    from checkpace._report import layout

    as_json, output, interrupted = flags.pop("json"), flags.pop("output"), False
    with refusing():
        if output:
            _check_output(output, [logs, *map(flags.get, _INPUT_FLAGS)])
        try:
            with shown() as report:
                document = function(*(logs or ()), on_progress=report, **typed(flags))
        except Interrupted as stop:
            document, interrupted = cast(D, stop.document), True
    try:
        if output:
            document.save(output)
    except InputError as error:
        # An hour's measurements must not be lost to a full disk.
        typer.echo(document.to_json().encode())
        refuse(error)
    typer.echo(document.to_json().encode() if as_json else render(document))
    # A plan with no interval has already led with the reason.
    if found := [each for each in document.findings if as_json or each.code != "infeasible"]:
        typer.echo("\n" + layout.findings(found), err=True)
    if interrupted:
        raise typer.Exit(_INTERRUPTED)
    return document


def typed(flags: dict[str, Any]) -> dict[str, Any]:
    """Without the flags that were not given, as the functions have defaults of their own."""
    return {name: value for name, value in flags.items() if value is not None}


def _check_output(output: str, inputs: list[str | list[str] | None]) -> None:
    listed = ([each] if isinstance(each, str) else each for each in inputs if each)
    check_output(output, [name for each in listed for name in each], "-o")
    if output.lower().endswith((".html", ".htm", ".pdf")):
        raise InputError(
            "-o saves a document in JSON. Name it like out.json, and for a page run: "
            "checkpace report out.json -o report.html"
        )


@contextmanager
def refusing() -> Iterator[None]:
    """Bad input and Ctrl-C end the command with their exit status, and no traceback."""
    try:
        yield
    except (InputError, ModuleNotFoundError) as error:
        refuse(error)
    except KeyboardInterrupt:
        raise typer.Exit(_INTERRUPTED) from None


def say(text: str) -> None:
    from checkpace._report.layout import paragraph

    typer.echo(paragraph(text))


def in_silence(function: Callable[..., object], flags: dict[str, Any]) -> None:
    """For the ranks after the first. Were one to fail, torchrun would end the one that reports."""
    del flags["json"], flags["output"]
    with suppress(InputError, ModuleNotFoundError, KeyboardInterrupt):
        function(**typed(flags))


def refuse(problem: object) -> NoReturn:
    from checkpace._report.layout import command, paragraph

    lines = f"Error: {problem}".split("\n")
    shown = (
        command(each) if each == SACCT_COMMAND else paragraph(each, rest="  ") for each in lines
    )
    typer.echo("\n".join(shown), err=True)
    raise typer.Exit(2) from None
