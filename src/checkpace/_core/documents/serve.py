"""The document of `checkpace bench-serve`."""

from typing import Literal

from checkpace._core.documents.base import Record
from checkpace._core.documents.measured import Measurement, Overhead, Ratio, Samples

COLD_START = "a cold start"
"""A comparison has this as its `against` when it is with the baseline."""


class ServeInputs(Record):
    """Holds the command's options, with their defaults filled in."""

    command: tuple[str, ...]
    ready: str
    request: str | None
    request_url: str
    storages: tuple[str, ...]
    runs: int
    requests: int
    concurrency: int
    criu: str | None
    systems: tuple[str, ...]
    phases: dict[str, str]
    ignore: tuple[str, ...]
    evict: tuple[str, ...]
    disclose: dict[str, str]
    timeout_s: float


class Service(Record):
    """Says how fast the server answered. Each sample sums up the requests of one run."""

    latency_s: Samples
    """The median latency of a run's requests."""
    slowest_s: Samples
    requests_per_s: Samples


class ColdStarts(Record):
    """Gives the times of the cold starts under no system."""

    error: str | None
    cold_start_s: Samples | None
    phases_s: dict[str, Samples]
    service: Service | None
    warm_up: dict[str, float]


class ServeResult(Record):
    """Gives the times of one snapshot system on one storage."""

    system: str
    storage: str
    configuration: str
    launches_as_given: bool
    """If this is true, nothing runs beside the server, and the overhead can only be noise."""
    error: str | None
    bytes: int | None
    """The snapshot's size, or None if the system left nothing in the storage."""
    cold_start_s: Samples | None
    """The time of a cold start under the system."""
    snapshot_s: Samples | None
    restore_s: Samples | None
    speedup: Ratio | None
    """The time of the baseline's cold start, divided by that of the restore."""
    equal_answers: bool | None
    before: Service | None
    after: Service | None
    latency_over_baseline: Ratio | None
    """The latency after the restore, divided by the baseline's."""
    overhead: Overhead | None
    warm_up: dict[str, float]


class BenchServe(Measurement):
    kind: Literal["bench-serve"] = "bench-serve"
    inputs: ServeInputs
    baseline: ColdStarts
    results: tuple[ServeResult, ...]
