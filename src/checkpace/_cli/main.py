"""The `checkpace` program, which lists the commands and runs one."""

import gc
from typing import Annotated, Any

import typer

from checkpace._cli.commands import COMMANDS
from checkpace._cli.help import CommandList
from checkpace._core.version import __version__


class _Program(CommandList):
    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        """Put the whole command, with its flags, in place of its entry in the list."""
        from checkpace._cli.flags import build_command

        name, entry, rest = super().resolve_command(ctx, args)
        return name, build_command(name) if entry else None, rest


# The help is plain text, as Rich takes longer to import than the rest of --help takes to run.
app = typer.Typer(
    cls=_Program,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _name, _command in COMMANDS.items():
    app.command(_name, help=_command.function.__doc__)(lambda: None)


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
    # A command is short and makes few reference cycles, so the garbage collector would only
    # spend time on scanning the libraries' objects: while it runs, and again at exit.
    gc.set_threshold(200_000)
    try:
        app(prog_name="checkpace")
    finally:
        gc.freeze()
