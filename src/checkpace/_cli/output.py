"""Run a command's function, and send its answer, findings and progress where they belong."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, cast

import typer

from checkpace._cli import progress
from checkpace._core.errors import InputError
from checkpace._core.stopping import Interrupted
from checkpace._core.vocabulary import Progress

if TYPE_CHECKING:
    from checkpace._core.documents.base import Document

D = TypeVar("D", bound="Document")
_INPUT_FLAGS = ("plan", "costs", "request", "system", "log", "manifest")
_INTERRUPTED = 130


def answer(
    function: Callable[..., D],
    render: Callable[[D], str],
    logs: list[str] | None,
    flags: dict[str, Any],
    shown: Callable[[], AbstractContextManager[Progress | None]] = progress.reading,
) -> D:
    from checkpace._report import layout

    as_json, output, interrupted = flags.pop("json"), flags.pop("output", None), False
    try:
        if output:
            _check_output(output, [logs, *map(flags.get, _INPUT_FLAGS)])
        with shown() as report:
            document = function(*(logs or ()), progress=report, **flags)
    except (InputError, ModuleNotFoundError) as error:
        _refuse(error)
    except Interrupted as stop:
        document, interrupted = cast(D, stop.document), True
    except KeyboardInterrupt:
        raise typer.Exit(_INTERRUPTED) from None
    try:
        if output:
            document.save(output)
    except InputError as error:
        # An hour's measurements must not be lost to a full disk.
        typer.echo(document.to_json().encode())
        _refuse(error)
    typer.echo(document.to_json().encode() if as_json else render(document))
    # A plan with no interval has already led with the reason.
    if found := [each for each in document.findings if as_json or each.code != "infeasible"]:
        typer.echo("\n" + layout.findings(found), err=True)
    if interrupted:
        raise typer.Exit(_INTERRUPTED)
    return document


def in_silence(function: Callable[..., object], flags: dict[str, Any]) -> None:
    """For the ranks after the first. Were one to fail, torchrun would end the one that reports."""
    del flags["json"]
    flags.pop("output", None)
    with suppress(InputError, ModuleNotFoundError, KeyboardInterrupt):
        function(**flags)


def _refuse(error: Exception) -> NoReturn:
    from checkpace._report.layout import printable

    typer.echo("Error: " + "\n".join(map(printable, str(error).split("\n"))), err=True)
    raise typer.Exit(2) from None


def _check_output(output: str, inputs: list[str | list[str] | None]) -> None:
    path = Path(output)
    if path.is_dir() or not os.access(path if path.exists() else path.resolve().parent, os.W_OK):
        raise InputError(f"{output}: cannot be written. Choose a file in a folder that exists.")
    for each in filter(None, inputs):
        for name in [each] if isinstance(each, str) else each:
            if path.exists() and Path(name).exists() and Path(name).samefile(output):
                raise InputError(f"-o {output} would overwrite an input. Choose another file.")
