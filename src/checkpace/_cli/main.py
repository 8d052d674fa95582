import gc
from typing import Annotated

import typer

from checkpace._cli.audit import audit
from checkpace._cli.bench import bench
from checkpace._cli.bench_serve import bench_serve
from checkpace._cli.checkpoints import checkpoints
from checkpace._cli.drill import drill
from checkpace._cli.fit import fit
from checkpace._cli.help import Command, Root
from checkpace._cli.plan import plan
from checkpace._cli.replay import replay
from checkpace._cli.report import report
from checkpace._cli.review import review
from checkpace._core.version import __version__

# Plain help: Rich's takes longer to import than the rest of --help takes to run.
app = typer.Typer(
    cls=Root,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (plan, fit, replay, checkpoints, bench, bench_serve, drill, review, audit, report):
    app.command(cls=Command, no_args_is_help=True)(command)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"checkpace {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """How often to checkpoint a training job, and whether it can recover.

    Each command prints its answer, and takes --json for its document or -o FILE to save it. The
    exit status is 0 when done, 1 when a check failed, and 2 for bad usage or input.

    \b
    checkpace plan --mtbf 72h --save 6m -o plan.json
    checkpace report plan.json -o report.html
    """


def main() -> None:
    # A command is short and makes few cycles, and scanning the libraries' objects is slow.
    gc.set_threshold(200_000)
    try:
        app(prog_name="checkpace")
    finally:
        gc.freeze()
