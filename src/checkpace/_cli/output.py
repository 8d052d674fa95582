"""Run a command's function, and send its answer, findings and progress where they belong."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import typer

from checkpace._core.errors import InputError
from checkpace._core.vocabulary import Progress

if TYPE_CHECKING:
    from checkpace._core.documents.base import Document

D = TypeVar("D", bound="Document")


def answer(
    function: Callable[..., D],
    render: Callable[[D], str],
    logs: list[str] | None,
    flags: dict[str, Any],
) -> D:
    from checkpace._report import layout

    as_json, output = flags.pop("json"), flags.pop("output")
    try:
        _refuse_to_overwrite(output, [*(logs or ()), *filter(None, [flags.get("plan")])])
        with _progress_bar() as progress:
            document = function(*(logs or ()), progress=progress, **flags)
        if output:
            document.save(output)
    except (InputError, ModuleNotFoundError) as error:
        lines = map(layout.printable, str(error).split("\n"))
        typer.echo("Error: " + "\n".join(lines), err=True)
        raise typer.Exit(2) from None
    typer.echo(document.to_json().encode() if as_json else render(document))
    # A plan with no interval has already led with the reason.
    if found := [each for each in document.findings if as_json or each.code != "infeasible"]:
        typer.echo("\n" + layout.findings(found), err=True)
    return document


def _refuse_to_overwrite(output: str | None, inputs: list[str]) -> None:
    if output and Path(output).exists():
        for name in inputs:
            if Path(name).exists() and Path(name).samefile(output):
                raise InputError(f"-o {output} would overwrite an input. Choose another file.")


@contextmanager
def _progress_bar() -> Iterator[Progress | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    from checkpace._report.layout import printable

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
    )
    with ExitStack() as stack:

        def report(name: str, done: int, total: int | None) -> None:
            if not bar.tasks:
                stack.enter_context(bar)
                bar.add_task("", total=None)
            bar.update(
                bar.task_ids[0],
                description=printable(f"Reading {Path(name).name}"),
                completed=done,
                total=total,
            )

        yield report
