"""Order a benchmark's runs, and record what it takes to repeat them."""

import platform
from collections.abc import Sequence
from typing import TypeVar

from checkpace._core.documents.bench import BenchInputs
from checkpace._core.documents.serve import ServeInputs
from checkpace._core.options import write_flags
from checkpace._core.version import __version__

T = TypeVar("T")


def rotated(cases: Sequence[T], round_number: int) -> list[T]:
    """Order the cases for one round. Each round begins with another, so none is always first."""
    first = round_number % len(cases)
    return [*cases[first:], *cases[:first]]


def base_versions() -> dict[str, str]:
    """Return the versions that every benchmark's document states."""
    return {"checkpace": __version__, "python": platform.python_version()}


def flags_to_repeat(inputs: BenchInputs | ServeInputs) -> list[str]:
    """Write the flags that repeat a benchmark. They state the defaults too, which may change."""
    record, fields = type(inputs), dict(inputs)
    if inputs.timeout_s <= record.model_fields["timeout_s"].default:
        # A timeout changes no result, so it is needed only if the default is too short.
        del fields["timeout_s"]
    if isinstance(inputs, ServeInputs) and inputs.request_url == inputs.ready:
        del fields["request_url"]
    return write_flags(record, fields)
