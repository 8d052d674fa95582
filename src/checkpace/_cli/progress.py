"""Show a command's progress on standard error."""

import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

import typer

from checkpace._core.vocabulary import Progress
from checkpace._core.wording import format_duration


def reading() -> AbstractContextManager[Progress | None]:
    """Show a bar for the files that are read, if there is a terminal to show it on."""
    return _bar() if sys.stderr.isatty() else nullcontext()


@contextmanager
def stages() -> Iterator[Progress]:
    """Print a line for each stage. Unlike a bar, that suits a job's log and disturbs no timing."""
    from checkpace._report.layout import paragraph

    began = time.monotonic()

    def report(stage: str, done: int, total: int | None) -> None:
        share = f"[{done / total:4.0%}] " if total else ""
        left = ""
        if total and done > 1:
            left_s = (time.monotonic() - began) * (total / done - 1)
            left = f"; about {format_duration(round(left_s))} left"
        # A closed terminal or a full disk must not cost the results.
        with suppress(OSError):
            typer.echo(paragraph(f"{stage}{left}", share, " " * len(share)), err=True)

    yield report


@contextmanager
def _bar() -> Iterator[Progress]:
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
            description = printable(f"Reading {Path(name).name}")
            bar.update(bar.task_ids[0], description=description, completed=done, total=total)

        yield report
