"""The public interface, one fact a line, so that an addition only adds lines.

`make interface` records it in tests/interface.txt.
"""

import argparse
import ast
import inspect
import pkgutil
import re
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Literal, Union, Unpack, get_args, get_origin, get_type_hints

from pydantic import BaseModel
from typer.main import get_command

import checkpace
from checkpace import integrations
from checkpace._audit.arithmetic import ClaimedRatio
from checkpace._audit.claim_schema import ClaimFile
from checkpace._audit.figures import Figure
from checkpace._bench.serving.systems import System
from checkpace._cli.main import app
from checkpace._core import ledger
from checkpace._core.documents.base import Document, Record
from checkpace._core.documents.kinds import KINDS
from tests.docs.pages import ROOT, rows

SNAPSHOT = Path(__file__).parents[1] / "interface.txt"
HEADING = "# The public interface. `make interface` records additions. A lost line breaks someone."
WRITTEN_AS_TEXT = (ClaimedRatio, Figure)
TYPED = re.compile(r"(?P<name>.*?): (?P<type>.*?)(?P<default> = .*)?$")


def is_ours(kind):
    return isinstance(kind, type) and kind.__module__.startswith("checkpace.")


def is_a(kind, base):
    return is_ours(kind) and issubclass(kind, base)


def spelled(kind):
    """A type without aliases and modules, and without the private names of documents' parts."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return spelled(parts[0])
    if origin in (Union, UnionType):
        return " | ".join(sorted(set(map(spelled, parts)), key=lambda e: (e == "None", e)))
    if origin is Literal:
        return " | ".join(sorted(map(repr, parts)))
    if origin is Callable and isinstance(parts[0], list):
        return f"Callable[[{', '.join(map(spelled, parts[0]))}], {spelled(parts[1])}]"
    if origin:
        return f"{origin.__name__}[{', '.join(map(spelled, parts))}]"
    if kind in WRITTEN_AS_TEXT:
        return "str"
    if is_a(kind, Document) and kind is not Document:
        return f"<{kind.model_fields['kind'].default}>"
    if is_ours(kind) and issubclass(kind, BaseModel):
        return "<document>" if kind is Document else "<record>"
    return {None: "None", NoneType: "None", ...: "..."}.get(kind) or kind.__name__


def function_lines(name, function):
    """First the shortest call, which a new required argument or a new order changes."""
    hints, call, lines = get_type_hints(function), [], []
    for each in inspect.signature(function).parameters.values():
        if each.name == "self":
            continue
        hint, optional = hints[each.name], each.default is not each.empty
        if get_origin(hint) is Unpack:
            (options,) = get_args(hint)
            call += [f"{key}=" for key in sorted(options.__required_keys__)]
            lines += [f"{name}({k}=): {spelled(v)}" for k, v in get_type_hints(options).items()]
            continue
        form = {each.VAR_POSITIONAL: "*{}", each.VAR_KEYWORD: "**{}", each.KEYWORD_ONLY: "{}="}
        shown = form.get(each.kind, "{}").format(each.name)
        if not (optional and each.kind == each.KEYWORD_ONLY):
            call.append(shown)
        # A signal's number varies with the system.
        default = re.sub(r"<Signals\.(\w+): \d+>", r"\1", f" = {each.default!r}")
        lines.append(f"{name}({shown}): {spelled(hint)}" + default * optional)
    return [f"{name}({', '.join(call)}) -> {spelled(hints['return'])}", *lines]


def classes_in(hint):
    if is_ours(hint):
        yield hint
    for each in get_args(hint):
        yield from classes_in(each)


def assigned_attributes(kind):
    for node in ast.walk(ast.parse(inspect.getsource(kind))):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
            yield from [node.attr] * isinstance(node.ctx, ast.Store)


def own_members(kind):
    """Without the overrides, such as a trainer's hooks, which are the other library's to keep."""
    theirs = [base for base in kind.__mro__ if not is_ours(base)]
    return {
        name: member
        for base in filter(is_ours, reversed(kind.__mro__))
        for name, member in vars(base).items()
        if (inspect.isfunction(member) or isinstance(member, property))
        and (name in ("__enter__", "__iter__") or not name.startswith("_"))
        and not any(hasattr(each, name) for each in theirs)
    }


def member_lines(name, kind):
    for key, member in own_members(kind).items():
        if isinstance(member, property):
            yield f"{name}.{key}: {spelled(get_type_hints(member.fget)['return'])}"
        else:
            yield from function_lines(f"{name}.{key}", member)


def class_lines(name, kind):
    """With the classes of what it returns, each under its bare name."""
    for base in kind.__bases__:
        yield from [f"{name} is a {base.__name__}"] * (base is not object)
    fields = get_type_hints(kind) if "__annotations__" in vars(kind) else {}
    yield from (f"{name}.{key}: {spelled(hint)}" for key, hint in fields.items())
    for base in filter(is_ours, kind.__mro__):
        yield from (f"{name}.{e}" for e in assigned_attributes(base) if not e.startswith("_"))
    yield from member_lines(name, kind)
    for member in own_members(kind).values():
        for each in classes_in(get_type_hints(getattr(member, "fget", member))["return"]):
            if each is not kind and not is_a(each, Record):
                yield from class_lines(each.__name__, each)


def python_lines():
    names = [each.name for each in pkgutil.iter_modules(integrations.__path__)]
    public = [import_module(f"{integrations.__name__}.{e}") for e in names if e[0] != "_"]
    for module in (checkpace, *public):
        for key in module.__all__:
            name, value = f"{module.__name__}.{key}", getattr(module, key)
            if inspect.isclass(value):
                yield from class_lines(name, value)
                if inspect.isfunction(value.__init__):
                    yield from function_lines(name, value.__init__)
            elif inspect.isfunction(value):
                yield from function_lines(name, value)
            else:
                yield f"{name}: {type(value).__name__}"


def command_lines(name, command):
    call = []
    for each in command.params:
        if each.param_type_name == "argument":
            word = "ARGUMENT" + "..." * (each.nargs == -1)
            call.append(word if each.required else f"[{word}]")
            continue
        call += [max(each.opts, key=len)] * each.required
        takes = "" if each.is_flag else " VALUE" + " (repeatable)" * each.multiple
        yield from (f"$ {name} {spelling}{takes}" for spelling in each.opts)
    yield " ".join(["$", name, *call])
    for key, each in getattr(command, "commands", {}).items():
        yield from command_lines(f"{name} {key}", each)


def key_lines(path, hint):
    """Everything below a value of this type. A document inside another has its own lines."""
    if is_ours(hint) and not is_a(hint, Document) and hint not in WRITTEN_AS_TEXT:
        yield from record_lines(path, hint)
    step = {tuple: "[]", list: "[]", dict: ".*"}.get(get_origin(hint), "")
    for each in get_args(hint):
        yield from key_lines(path + step, each)


def record_lines(path, kind):
    hints = get_type_hints(kind)
    for key in kind.model_fields if is_a(kind, BaseModel) else hints:
        yield f"{path}.{key}: {spelled(hints[key])}"
        yield from key_lines(f"{path}.{key}", hints[key])
    # Only documents reach the user as objects.
    yield from member_lines(path, kind) if is_a(kind, Record) else ()


def file_lines():
    for each in get_args(ledger.Record):
        yield from record_lines(f"<ledger {each.__struct_config__.tag}>", each)
    yield from record_lines("<claim file>", ClaimFile)
    yield from record_lines("<system file>", System)


def finding_lines():
    """Another test holds this page to the source."""
    return [f"finding {code.strip('`')}" for code, *_ in rows(ROOT / "docs/findings.md")]


def current():
    documents = [line for kind, model in KINDS.items() for line in record_lines(f"<{kind}>", model)]
    commands = command_lines("checkpace", get_command(app))
    parts = python_lines(), commands, documents, file_lines(), finding_lines()
    return [line for part in parts for line in sorted(set(part))]


def recorded(path):
    return [line for line in path.read_text().splitlines() if line != HEADING]


def is_widened(old, new):
    """An argument may come to take more types, and anything to have more named values."""
    before, after = (set(each["type"].split(" | ")) for each in (old, new))
    harmless = old["name"].endswith(")") or all(each.startswith("'") for each in after - before)
    return old["default"] == new["default"] and before <= after and harmless


def broken(before, after):
    """The lines that someone may rely on, and that hold no longer."""
    typed = {each["name"]: each for each in map(TYPED.match, after) if each}
    gone = set(before) - set(after)
    changed = (each for each in map(TYPED.match, gone) if each and each["name"] in typed)
    return sorted(gone - {old.string for old in changed if is_widened(old, typed[old["name"]])})


def record(path, lines, force=False):
    if not force and (lost := broken(recorded(path), lines)):
        advice = "These would be removed or changed. If that is meant: make interface FORCE=1"
        sys.exit("\n".join([*lost, "", advice]))
    path.write_text("\n".join([HEADING, *lines]) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--force", action="store_true", help="also remove and change lines")
    force = parser.parse_args().force
    record(SNAPSHOT, current(), force)
