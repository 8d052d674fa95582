"""The commands in docs/reference.md, from their help texts.

python -m tests.docs.reference
"""

import inspect
import textwrap

import typer

from checkpace._cli.commands import COMMANDS
from checkpace._cli.flags import build_command
from checkpace._cli.main import app
from tests.docs.pages import ROOT

CLI = typer.main.get_command(app)
PARSERS = {name: build_command(name) for name in COMMANDS}
PAGE = ROOT / "docs/reference.md"
MARK = "<!-- The rest is generated from the help texts by: python -m tests.docs.reference -->\n"


def _filled(text):
    return textwrap.fill(" ".join(text.split()), 100, break_on_hyphens=False)


def _row(parameter):
    names = [] if parameter.param_type_name == "argument" else [", ".join(parameter.opts)]
    spelled = " ".join(filter(None, [*names, parameter.metavar]))
    return f"| `{spelled}` | {parameter.help} |"


def _section(title, command, first_with):
    """A flag that an earlier command has too is only named. `first_with` remembers those."""
    about = inspect.cleandoc(command.help).partition("\b")[0].strip()
    own, shared = [], {}
    for parameter in command.params:
        first = first_with.setdefault(_row(parameter), title)
        if first == title or parameter.param_type_name == "argument":
            own.append(_row(parameter))
        else:
            shared.setdefault(first, []).append(f"`{parameter.opts[-1]}`")
    yield f"### {title}"
    yield _filled(about)
    yield "\n".join(["| Argument | Meaning |", "|---|---|", *own])
    for first, flags in shared.items():
        yield _filled(f"As in [{first}](#{first.replace(' ', '-')}): {', '.join(flags)}.")


def text():
    commands = {"checkpace": CLI} | {f"checkpace {name}": PARSERS[name] for name in PARSERS}
    first_with = {}
    parts = []
    for title, command in commands.items():
        parts += _section(title, command, first_with)
    return PAGE.read_text("utf-8").partition(MARK)[0] + "\n".join([MARK, "\n\n".join(parts), ""])


if __name__ == "__main__":
    PAGE.write_text(text(), "utf-8")
