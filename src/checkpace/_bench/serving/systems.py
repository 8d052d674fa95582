"""A way to snapshot and restore a server, as commands in a TOML file."""

import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from checkpace._core import toml
from checkpace._core.errors import InputError

_LARGEST_BYTES = 2**20
_PLACE = re.compile(r"\{(\{\w+\})\}|(?<![$%])\{(\w+)\}")
"""Doubled braces stand for themselves."""
_COMMAND = "{command}"
_SHAPE = 'It holds name, snapshot and restore, each like restore = "tool restore {dir}".'

Words = Annotated[str, Meta(min_length=1)] | Annotated[list[str], Meta(min_length=1)]
Runner = Callable[[Sequence[str]], str]
"""Runs a command to its end, and returns its output."""


class System(Struct, forbid_unknown_fields=True, kw_only=True):
    name: Annotated[str, Meta(min_length=1, max_length=40)]
    snapshot: Words
    restore: Words
    launch: Words = _COMMAND
    stop: Words | None = None
    show_version: Words | None = None
    keeps_process: bool = False
    """As a sleep mode does. Otherwise the server is ended after its snapshot."""
    env: dict[Annotated[str, Meta(pattern=r"^\w+$")], str] = {}
    version: Literal[1] = 1
    """Of the file's format."""

    def before_snapshot(self, pids: Sequence[int], run: Runner) -> None:
        return None

    def after_restore(self, run: Runner) -> None:
        return None

    @property
    def waits_for_restore(self) -> bool:
        """A server that sleeps may already say that it is ready."""
        return self.keeps_process

    def commands(self) -> dict[str, list[str]]:
        names = ("launch", "snapshot", "restore", "stop", "show_version")
        given = {name: getattr(self, name) for name in names}
        return {
            name: shlex.split(each) if isinstance(each, str) else each
            for name, each in given.items()
            if each
        }

    @property
    def needs_foreground(self) -> bool:
        return False

    @property
    def launches_as_given(self) -> bool:
        return self.commands()["launch"] == [_COMMAND] and not self.env

    @property
    def configuration(self) -> str:
        hidden = ("show_version", "launch" * self.launches_as_given)
        shown = [
            f"{k}: {' '.join(words)}" for k, words in self.commands().items() if k not in hidden
        ]
        # Only the names, as a value may be a secret.
        shown += [f"sets {', '.join(self.env)}"] * bool(self.env)
        return "; ".join(shown + ["keeps the process"] * self.keeps_process)

    def filled(self, name: str, command: Sequence[str], values: Mapping[str, str]) -> list[str]:
        """No shell reads the result, so a value stays one argument whatever it holds."""
        return [
            each
            for word in self.commands().get(name, ())
            for each in (
                command if word == _COMMAND else [_PLACE.sub(lambda m: m[1] or values[m[2]], word)]
            )
        ]


def read_system(path: str) -> System:
    try:
        with Path(path).open("rb") as file:
            data = file.read(_LARGEST_BYTES + 1)
        if len(data) > _LARGEST_BYTES:
            raise ValueError("it is over the limit of 1 MiB")
        table = toml.loads(data.decode("utf-8-sig"))
        system = msgspec.convert({"name": Path(path).stem[:40]} | table, System)
        commands = system.commands()
    except OSError as error:
        raise InputError(f"--system {path} cannot be read: {error.strerror}. {_SHAPE}") from None
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise InputError(
            f"--system {path} is not a system in TOML and UTF-8: {error}. {_SHAPE}"
        ) from None
    for name, words in commands.items():
        if problem := _problem(name, getattr(system, name), words):
            raise InputError(f"--system {path}: {name} {problem}")
    for name, value in system.env.items():
        if "\0" in value or re.search(r"\{(dir|id|pid|command)\}", value):
            raise InputError(
                f"--system {path}: {name} in env is taken as it is. For a place such as {{dir}}, "
                f"begin the command with: env {name}={{dir}}"
            )
    return system


def _problem(name: str, written: Words, words: list[str]) -> str | None:
    known = {"launch": {"dir", "id"}, "show_version": set()}.get(name, {"dir", "id", "pid"})
    used = {m[2] for word in words if word != _COMMAND for m in _PLACE.finditer(word) if m[2]}
    if not words or any("\0" in word for word in words):
        return "is not a command. Write one."
    if unknown := sorted(used - known):
        return (
            f"uses {{{unknown[0]}}}, which has no value there. It may use "
            f"{''.join(f'{{{each}}}, ' for each in sorted(known))}and {_COMMAND} as a whole "
            "argument. For braces themselves, double them."
        )
    unquoted = (
        re.sub(r"""\\.|'[^']*'|"[^"]*"|://\S*""", "", written) if isinstance(written, str) else ""
    )
    if operator := re.search("[&|;<>]+", unquoted):
        return (
            f"has {operator[0]}, but no shell runs it. Write it as "
            """["sh", "-c", "first $0 && second", "{dir}"]"""
        )
    return None
