"""The document of `checkpace bench`."""

from typing import Literal

from checkpace._core.documents.base import Record
from checkpace._core.documents.measured import Measurement, Overhead, Ratio, Samples

CLOCKS = ("blocked_s", "added_s", "durable_s", "load_s", "restore_s")
LIMIT_OF = {"blocked_s": "copy_s", "durable_s": "write_s", "load_s": "read_s"}
"""For a clock, its key in `Limits`."""
MACHINE = "the machine"
"""Stands in a comparison for the limit of that clock."""


class BenchInputs(Record):
    workload: str
    engines: tuple[str, ...]
    storages: tuple[str, ...]
    baseline: str | None
    runs: int
    timeout_s: float


class Workload(Record):
    name: str
    division: Literal["closed", "open"]
    description: str
    parameters: int
    tensors: int | None
    bytes: int
    """Of its tensors over all ranks, with each tied or replicated one counted once."""
    ranks: int


class WarmUp(Record):
    """The first save of each process, which also allocates its buffers."""

    blocked_s: Samples
    durable_s: Samples


class Result(Record):
    """A clock is None until it has a sample."""

    engine: str
    storage: str
    configuration: str
    error: str | None
    bytes: int | None
    blocked_s: Samples | None
    added_s: Samples | None
    durable_s: Samples | None
    load_s: Samples | None
    restore_s: Samples | None
    lag_s: Samples | None
    slowdown_s: Samples | None
    """As measured, so noise can make it negative. `added_s` counts it from 0 to `durable_s`."""
    warm_up: WarmUp | None
    overhead: Overhead | None
    identical: bool | None
    differed: tuple[str, ...]
    """The first tensors and values that did not come back as saved."""
    step_s: Samples | None
    """After the restore."""
    step_over_fresh: Ratio | None


class Fresh(Record):
    """A process that restores nothing."""

    start_s: Samples
    step_s: Samples


class Limits(Record):
    """The workload's bytes, moved with nothing else running."""

    storage: str
    copy_s: Samples
    write_s: Samples
    read_s: Samples


class Bench(Measurement):
    kind: Literal["bench"] = "bench"
    inputs: BenchInputs
    workload: Workload
    results: tuple[Result, ...]
    fresh: Fresh | None
    limits: tuple[Limits, ...]
