"""Read the grace period in a Kubernetes manifest, of a pod or of anything with a pod's template."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import yaml

from checkpace._core.errors import InputError, quote
from checkpace._drill.scripts import calls

_MAX_BYTES = 2**20
_DEFAULT_GRACE_S = 30
# A leading zero is refused, as YAML would read the number as octal.
_WHOLE_NUMBER = re.compile(r"0|[1-9][0-9]{0,11}")
_REMEDY = "Give the Job's or the pod's YAML, with any template filled in."


class PodSpec(NamedTuple):
    """What a manifest says about how its pod is stopped."""

    grace_s: int
    pre_stop_s: int
    """How long the preStop hook sleeps. It runs before the signal, within the grace period."""
    shell_blocks_signal: bool
    text: str
    """The containers' commands and variables, in which to look for torchrun's options."""


class _TextLoader(yaml.SafeLoader):
    """Leaves every scalar as text, since PyYAML's converters raise assorted errors on bad ones."""


for _tag in ("bool", "int", "float", "timestamp", "binary"):
    _TextLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: str(node.value))


def read_manifest(path: str) -> PodSpec:
    """Read a manifest. If it has several pods, the one with the least time counts."""
    pods = [_read_pod(spec, path) for spec in _find_pod_specs(_load_documents(path))]
    if not pods:
        raise InputError(f"{path}: has no pod with containers. {_REMEDY}")
    shortest = min(pods, key=lambda pod: pod.grace_s - pod.pre_stop_s)
    return shortest._replace(shell_blocks_signal=any(pod.shell_blocks_signal for pod in pods))


def _load_documents(path: str) -> list[Any]:
    try:
        with Path(path).open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) <= _MAX_BYTES:
            nodes = list(yaml.compose_all(data, yaml.SafeLoader))
            if _fits_with_aliases_expanded(nodes):
                return [_TextLoader("").construct_document(node) for node in nodes]
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}. {_REMEDY}") from None
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        problem = " ".join(str(error).split())
        raise InputError(f"{path}: is not YAML ({problem}). {_REMEDY}") from None
    raise InputError(
        f"{path}: is over the limit of 1 MiB for a manifest, with any aliases written out. "
        + _REMEDY
    )


def _fits_with_aliases_expanded(nodes: list[yaml.Node]) -> bool:
    """Guard against a small file whose aliases name one node many times over, or themselves."""
    waiting, size = list(nodes), 0
    while waiting and size <= _MAX_BYTES:
        node = waiting.pop()
        size += len(node.value)
        if isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                waiting += [key, value]
        elif isinstance(node, yaml.SequenceNode):
            waiting += node.value
    return size <= _MAX_BYTES


def _find_pod_specs(documents: list[Any]) -> Iterator[dict[str, Any]]:
    """Yield every mapping that has containers, at any depth, so that any kind of resource works."""
    waiting = list(documents)
    while waiting:
        node = waiting.pop()
        if isinstance(node, list):
            waiting += node
        elif isinstance(node, dict):
            if isinstance(node.get("containers"), list):
                yield node
            else:
                waiting += node.values()


def _read_pod(spec: dict[str, Any], path: str) -> PodSpec:
    containers = _mappings(spec["containers"])
    commands = [
        _strings(container.get("command")) + _strings(container.get("args"))
        for container in containers
    ]
    variables = [
        "=".join(_strings([variable.get("name"), variable.get("value")]))
        for container in containers
        for variable in _mappings(container.get("env"))
    ]
    return PodSpec(
        grace_s=_read_grace_s(spec, path),
        pre_stop_s=max(map(_pre_stop_s, containers), default=0),
        # The first container is taken to be the one that trains.
        shell_blocks_signal=bool(commands) and _shell_stays(commands[0]),
        text="\n".join([*map(" ".join, commands), *variables]),
    )


def _read_grace_s(spec: dict[str, Any], path: str) -> int:
    grace = spec.get("terminationGracePeriodSeconds")
    if grace is None:
        return _DEFAULT_GRACE_S
    if isinstance(grace, str) and _WHOLE_NUMBER.fullmatch(grace):
        return int(grace)
    shown = quote(grace) if isinstance(grace, str) else "a list or a mapping"
    raise InputError(f"{path}: terminationGracePeriodSeconds is {shown}. Give whole seconds.")


def _pre_stop_s(container: dict[str, Any]) -> int:
    """Add up the hook's own sleep and every `sleep N` in its command."""
    hook = _dig(container, "lifecycle", "preStop")
    seconds, command = _dig(hook, "sleep", "seconds"), _dig(hook, "exec", "command")
    text = " ".join(["sleep", *_strings(seconds), ";", *_strings(command)])
    return sum(map(int, re.findall(r"\bsleep +([0-9]{1,9})", text)))


def _shell_stays(command: list[str]) -> bool:
    """Tell whether `sh -c SCRIPT` stays the first process, and keeps a signal to itself.

    A shell replaces itself with a lone command, but stays for a list or a pipeline.
    """
    if len(command) < 3 or not PurePosixPath(command[0]).name.endswith("sh"):
        return False
    script = command[-1].replace("\\\n", " ").strip()
    if calls(script, "exec") or calls(script, "trap"):
        return False
    return bool(re.search(r"[;|\n]|&&", script))


def _dig(node: Any, *keys: str) -> Any:
    """Follow keys through nested mappings, and return None where the path ends early."""
    for key in keys:
        node = node.get(key) if isinstance(node, dict) else None
    return node


def _strings(value: Any) -> list[str]:
    """Return the strings in a list, or a lone string as a list."""
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, str)]


def _mappings(value: Any) -> list[dict[str, Any]]:
    """Return the mappings in a list. Anything but a list has none."""
    items = value if isinstance(value, list) else []
    return [item for item in items if isinstance(item, dict)]
