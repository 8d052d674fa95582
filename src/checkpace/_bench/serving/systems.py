"""Read a system file, which gives the commands that snapshot and restore a server."""

import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from checkpace._core import toml
from checkpace._core.errors import InputError

_MAX_FILE_BYTES = 2**20
_SERVER_COMMAND = "{command}"
_PLACEHOLDER = re.compile(r"\{(?P<escaped>\{\w+\})\}|(?<![$%])\{(?P<name>\w+)\}")
"""Matches {name}, but not a shell's ${name} or curl's %{name}. {{name}} stands for {name}."""
_PLACEHOLDERS_OF = {
    "launch": {"dir", "id"},
    "snapshot": {"dir", "id", "pid"},
    "restore": {"dir", "id", "pid"},
    "stop": {"dir", "id", "pid"},
    "show_version": set(),
}
"""A system's commands, each with the placeholders that have a value when it runs."""
_QUOTED_OR_URL = re.compile(r"""\\.|'[^']*'|"[^"]*"|://\S*""")
_FORMAT_HINT = 'It holds name, snapshot and restore, each like restore = "tool restore {dir}".'

CommandLine = Annotated[str, Meta(min_length=1)] | Annotated[list[str], Meta(min_length=1)]
RunCommand = Callable[[Sequence[str]], str]
"""Runs a command to its end, and returns its output."""


class System(Struct, forbid_unknown_fields=True, kw_only=True):
    """A system is a way to snapshot and restore a server. Its fields are the keys of its file."""

    name: Annotated[str, Meta(min_length=1, max_length=40)]
    snapshot: CommandLine
    restore: CommandLine
    launch: CommandLine = _SERVER_COMMAND
    stop: CommandLine | None = None
    """Ends a server that a daemon started, and that the benchmark therefore cannot end."""
    show_version: CommandLine | None = None
    keeps_process: bool = False
    """True for a sleep mode. Otherwise the server is ended after its snapshot."""
    env: dict[Annotated[str, Meta(pattern=r"^\w+$")], str] = {}
    version: Literal[1] = 1
    """The version of the file's format."""

    def before_snapshot(self, pids: Sequence[int], run: RunCommand) -> None:
        """Prepare the server's processes for the snapshot. Only a built-in system needs to."""

    def after_restore(self, run: RunCommand) -> None:
        """Undo what `before_snapshot` did."""

    @property
    def waits_for_restore(self) -> bool:
        """Tell whether the restore command must end first. A sleeping server may claim to be up."""
        return self.keeps_process

    @property
    def needs_foreground(self) -> bool:
        """Tell whether the launched process must itself still run at the snapshot."""
        return False

    @property
    def launches_as_given(self) -> bool:
        """Tell whether the server is launched just as it is for the baseline."""
        return self.commands()["launch"] == [_SERVER_COMMAND] and not self.env

    @property
    def configuration(self) -> str:
        """Describe the system in one line, for the disclosure."""
        commands = self.commands()
        commands.pop("show_version", None)
        if self.launches_as_given:
            del commands["launch"]
        parts = [f"{name}: {' '.join(words)}" for name, words in commands.items()]
        if self.env:
            # The values are left out, since one may be a secret.
            parts.append(f"sets {', '.join(self.env)}")
        if self.keeps_process:
            parts.append("keeps the process")
        return "; ".join(parts)

    def commands(self) -> dict[str, list[str]]:
        """Return the words of each command that the system has, with placeholders unfilled."""
        commands = {}
        for name in _PLACEHOLDERS_OF:
            if line := getattr(self, name):
                commands[name] = shlex.split(line) if isinstance(line, str) else line
        return commands

    def filled(
        self, name: str, server_command: Sequence[str], values: Mapping[str, str]
    ) -> list[str]:
        """Return a command with its placeholders filled in. A value is never split into words."""

        def value_of(match: re.Match[str]) -> str:
            return match["escaped"] or values[match["name"]]

        words: list[str] = []
        for word in self.commands().get(name, ()):
            if word == _SERVER_COMMAND:
                words += server_command
            else:
                words.append(_PLACEHOLDER.sub(value_of, word))
        return words


def read_system(path: str) -> System:
    """Read a system file, or raise `InputError` with what is wrong in it."""
    try:
        with Path(path).open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise ValueError("it is over the limit of 1 MiB")
        table = toml.loads(data.decode("utf-8-sig"))
        system = msgspec.convert({"name": Path(path).stem[:40]} | table, System)
        commands = system.commands()
    except OSError as error:
        raise InputError(
            f"--system {path} cannot be read: {error.strerror}. {_FORMAT_HINT}"
        ) from None
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise InputError(
            f"--system {path} is not a system in TOML and UTF-8: {error}. {_FORMAT_HINT}"
        ) from None
    for name, words in commands.items():
        if problem := _problem_with(name, getattr(system, name), words):
            raise InputError(f"--system {path}: {name} {problem}")
    for name, value in system.env.items():
        if "\0" in value or re.search(r"\{(dir|id|pid|command)\}", value):
            raise InputError(
                f"--system {path}: {name} in env is taken as it is. For a place such as {{dir}}, "
                f"begin the command with: env {name}={{dir}}"
            )
    return system


def _problem_with(name: str, line: CommandLine, words: list[str]) -> str | None:
    """Say what is wrong with a command, as the rest of a sentence that begins with its name."""
    if not words or any("\0" in word for word in words):
        return "is not a command. Write one."
    allowed = _PLACEHOLDERS_OF[name]
    used = {
        match["name"]
        for word in words
        if word != _SERVER_COMMAND
        for match in _PLACEHOLDER.finditer(word)
        if match["name"]
    }
    if unknown := used - allowed:
        choices = "".join(f"{{{placeholder}}}, " for placeholder in sorted(allowed))
        return (
            f"uses {{{min(unknown)}}}, which has no value there. It may use {choices}and "
            f"{_SERVER_COMMAND} as a whole argument. For braces themselves, double them."
        )
    if isinstance(line, str) and (operator := re.search("[&|;<>]+", _QUOTED_OR_URL.sub("", line))):
        return (
            f"has {operator[0]}, but no shell runs it. Write it as "
            """["sh", "-c", "first $0 && second", "{dir}"]"""
        )
    return None
