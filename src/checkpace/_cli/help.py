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


class Command(TyperCommand):
    """Typer groups flags only in Rich's help, which takes longer to import than ours to print."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = (each for each in self.params if each.param_type_name == "argument")
        return ["[FLAGS]", *(str(each.metavar) for each in arguments)]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        _write_flags(self.params, formatter)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with _usage(ctx, args):
            return super().parse_args(ctx, args)


class Root(TyperGroup):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["COMMAND [FLAGS] ..."]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        self.format_commands(ctx, formatter)
        _write_flags(self.get_params(ctx), formatter)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with _usage(ctx, args):
            return super().parse_args(ctx, args)

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        with _usage(ctx, args):
            return super().resolve_command(ctx, args)


def _write_flags(parameters: list[Any], formatter: Any) -> None:
    groups: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for each in parameters:
        if each.param_type_name == "argument":
            groups["Arguments"].append((each.metavar, each.help))
        else:
            name = f"{', '.join(sorted(each.opts, key=len))} {each.metavar or ''}"
            title = getattr(each, "rich_help_panel", None) or "Flags"
            groups[title].append((name.strip(), each.help))
    # One column for all groups, which a name that is longer still overruns.
    width = min(max(len(name) for rows in groups.values() for name, _ in rows), _WIDEST_NAME)
    for title, rows in groups.items():
        with formatter.section(title):
            formatter.write_dl([(name.ljust(width), text) for name, text in rows], width)


@contextmanager
def _usage(ctx: Any, args: list[str]) -> Iterator[None]:
    """With nothing typed, the parser's error is the help itself."""
    typed = bool(args)
    try:
        yield
    except _UsageError as error:
        if not typed:
            raise
        problem = re.sub(r"(such|Possible|Missing) option", r"\1 flag", error.format_message())
        stop = "" if problem.endswith((".", "?")) else "."
        refuse(f"{problem}{stop}\nFor help: {ctx.command_path} --help")
