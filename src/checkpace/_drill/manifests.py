"""The grace period in a Kubernetes manifest, for a pod or anything with a pod's template."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import yaml

from checkpace._core.errors import InputError, quote
from checkpace._drill import scripts

_LARGEST_BYTES = 2**20
_DEFAULT_S = 30
# With a zero in front, YAML reads it as octal.
_WHOLE = re.compile(r"0|[1-9][0-9]{0,11}")
_REMEDY = "Give the Job's or the pod's YAML, with any template filled in."


class Pod(NamedTuple):
    grace_s: int
    pre_stop_s: int
    """The hook runs first, and within the grace period."""
    shell_in_the_way: bool
    text: str
    """Its commands and variables."""


class _AsText(yaml.SafeLoader):
    """Leaves scalars as they are written. PyYAML's own raise most of Python's errors on some."""


for _kind in ("bool", "int", "float", "timestamp", "binary"):
    _AsText.add_constructor(f"tag:yaml.org,2002:{_kind}", lambda _, node: str(node.value))


def read(path: str) -> Pod:
    """Of several pods, the one with the least time."""
    pods = [_pod(each, path) for each in _specs(_documents(path))]
    if not pods:
        raise InputError(f"{path}: has no pod with containers. {_REMEDY}")
    shortest = min(pods, key=lambda each: each.grace_s - each.pre_stop_s)
    return shortest._replace(shell_in_the_way=any(each.shell_in_the_way for each in pods))


def _documents(path: str) -> list[Any]:
    try:
        with Path(path).open("rb") as file:
            data = file.read(_LARGEST_BYTES + 1)
        if len(data) <= _LARGEST_BYTES:
            nodes = list(yaml.compose_all(data, yaml.SafeLoader))
            if _fit_written_out(nodes):
                return [_AsText("").construct_document(each) for each in nodes]
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}. {_REMEDY}") from None
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        raise InputError(
            f"{path}: is not YAML ({' '.join(str(error).split())}). {_REMEDY}"
        ) from None
    raise InputError(
        f"{path}: is over the limit of 1 MiB for a manifest, with any aliases written out. "
        + _REMEDY
    )


def _fit_written_out(nodes: list[yaml.Node]) -> bool:
    """An alias can name one node many times, or itself, and a merge copies what it names."""
    waiting, size = list(nodes), 0
    while waiting and size <= _LARGEST_BYTES:
        node = waiting.pop()
        size += len(node.value)
        if isinstance(node, yaml.MappingNode):
            waiting += (each for pair in node.value for each in pair)
        elif isinstance(node, yaml.SequenceNode):
            waiting += node.value
    return size <= _LARGEST_BYTES


def _specs(root: Any) -> Iterator[dict[str, Any]]:
    waiting = [root]
    while waiting:
        node = waiting.pop()
        if isinstance(node, dict) and isinstance(node.get("containers"), list):
            yield node
        elif isinstance(node, dict | list):
            waiting += node.values() if isinstance(node, dict) else node


def _pod(spec: dict[str, Any], path: str) -> Pod:
    grace = spec.get("terminationGracePeriodSeconds")
    if grace is not None and not (isinstance(grace, str) and _WHOLE.fullmatch(grace)):
        shown = quote(grace) if isinstance(grace, str) else "a list or a mapping"
        raise InputError(f"{path}: terminationGracePeriodSeconds is {shown}. Give whole seconds.")
    containers = [each for each in spec["containers"] if isinstance(each, dict)]
    commands = [[*_words(each.get("command")), *_words(each.get("args"))] for each in containers]
    variables = [
        "=".join(_words([variable.get("name"), variable.get("value")]))
        for each in containers
        if isinstance(each.get("env"), list)
        for variable in each["env"]
        if isinstance(variable, dict)
    ]
    return Pod(
        _DEFAULT_S if grace is None else int(grace),
        max(map(_pre_stop_s, containers), default=0),
        any(map(_keeps_a_shell, commands[:1])),
        "\n".join([*map(" ".join, commands), *variables]),
    )


def _words(value: Any) -> list[str]:
    given = value if isinstance(value, list) else [value]
    return [each for each in given if isinstance(each, str)]


def _pre_stop_s(container: dict[str, Any]) -> int:
    def at(*keys: str) -> Any:
        node: Any = container
        for key in ("lifecycle", "preStop", *keys):
            node = node.get(key) if isinstance(node, dict) else None
        return node

    words = ["sleep", *_words(at("sleep", "seconds")), ";", *_words(at("exec", "command"))]
    return sum(map(int, re.findall(r"\bsleep +([0-9]{1,9})", " ".join(words))))


def _keeps_a_shell(command: list[str]) -> bool:
    """A shell gives way to a lone command, but stays for a list or a pipeline."""
    if len(command) < 3 or not PurePosixPath(command[0]).name.endswith("sh"):
        return False
    script = command[-1].replace("\\\n", " ").strip()
    hands_over = scripts.has("exec", script) or scripts.has("trap", script)
    return bool(re.search(r"[;|\n]|&&", script)) and not hands_over
