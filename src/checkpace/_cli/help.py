"""One look for every command's help and usage errors."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from checkpace._cli.output import refuse

# Typer has held its parser's classes in different modules, and exports only this subclass.
_UsageError: Any = typer.BadParameter.__base__
_WIDEST_NAME = 24


class GroupedCommand(TyperCommand):
    """Lists a command's flags under headings. Typer does so only with Rich, which loads slowly."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = [param for param in self.params if param.param_type_name == "argument"]
        return ["[FLAGS]", *(str(argument.metavar) for argument in arguments)]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        _write_flags(self.params, formatter)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with _refusing_bad_usage(ctx, args):
            return super().parse_args(ctx, args)


class CommandList(TyperGroup):
    """Lists the commands before the program's own flags."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["COMMAND [FLAGS] ..."]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        self.format_commands(ctx, formatter)
        _write_flags(self.get_params(ctx), formatter)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with _refusing_bad_usage(ctx, args):
            return super().parse_args(ctx, args)

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        with _refusing_bad_usage(ctx, args):
            return super().resolve_command(ctx, args)


def _write_flags(parameters: list[Any], formatter: Any) -> None:
    groups: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for parameter in parameters:
        if parameter.param_type_name == "argument":
            groups["Arguments"].append((parameter.metavar, parameter.help))
        else:
            name = f"{', '.join(sorted(parameter.opts, key=len))} {parameter.metavar or ''}"
            title = getattr(parameter, "rich_help_panel", None) or "Flags"
            groups[title].append((name.strip(), parameter.help))
    # The help texts of all groups line up. A very long name overruns the column.
    width = min(max(len(name) for rows in groups.values() for name, _ in rows), _WIDEST_NAME)
    for title, rows in groups.items():
        with formatter.section(title):
            formatter.write_dl([(name.ljust(width), text) for name, text in rows], width)


@contextmanager
def _refusing_bad_usage(ctx: Any, args: list[str]) -> Iterator[None]:
    """Word the parser's errors like our own."""
    has_arguments = bool(args)
    try:
        yield
    except _UsageError as error:
        if not has_arguments:
            # The parser's error is then the help itself.
            raise
        problem = re.sub(r"(such|Possible|Missing) option", r"\1 flag", error.format_message())
        stop = "" if problem.endswith((".", "?")) else "."
        refuse(f"{problem}{stop}\nFor help: {ctx.command_path} --help")
