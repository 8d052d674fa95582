"""One look for every command's help and usage errors."""

from collections import defaultdict
from typing import Any

import typer
from typer.core import TyperCommand

from checkpace._cli.output import refuse

# Typer has held its parser's classes in different modules, and exports only this subclass.
_UsageError: Any = typer.BadParameter.__base__


class Command(TyperCommand):
    """Typer groups flags only in Rich's help, which takes longer to import than ours to print."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = (each for each in self.params if each.param_type_name == "argument")
        return ["[FLAGS]", *(str(each.metavar) for each in arguments)]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[tuple[str, str]]] = defaultdict(list)
        parameters: list[Any] = self.params
        for each in parameters:
            if each.param_type_name == "argument":
                groups["Arguments"].append((each.metavar, each.help))
            else:
                name = f"{', '.join(sorted(each.opts, key=len))} {each.metavar or ''}"
                groups[each.rich_help_panel].append((name.strip(), each.help))
        # One column for all groups, which a name that is longer still overruns.
        width = min(max(len(name) for rows in groups.values() for name, _ in rows), 24)
        for title, rows in groups.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), text) for name, text in rows], width)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        typed = bool(args)
        try:
            return super().parse_args(ctx, args)
        except _UsageError as error:
            if not typed:
                raise
            refuse(f"{error.format_message()} For the flags: checkpace {ctx.info_name} --help")
