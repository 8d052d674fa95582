"""The document of `checkpace bench-serve`."""

from typing import Literal

from checkpace._core.documents.base import Record
from checkpace._core.documents.measured import Measurement, Overhead, Ratio, Samples

COLD_START = "a cold start"
"""Stands in a comparison for the baseline."""


class ServeInputs(Record):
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
    """A sample is one run's requests."""

    latency_s: Samples
    """Their median."""
    slowest_s: Samples
    requests_per_s: Samples


class Baseline(Record):
    error: str | None
    cold_start_s: Samples | None
    phases_s: dict[str, Samples]
    service: Service | None
    warm_up: dict[str, float]


class ServeResult(Record):
    system: str
    storage: str
    configuration: str
    launches_as_given: bool
    """Then nothing runs beside the server, and its overhead can only be noise."""
    error: str | None
    bytes: int | None
    """None for a system that left nothing in the storage."""
    cold_start_s: Samples | None
    """Under the system."""
    snapshot_s: Samples | None
    restore_s: Samples | None
    speedup: Ratio | None
    """The baseline's cold start over the restore."""
    equal_answers: bool | None
    before: Service | None
    after: Service | None
    latency_over_baseline: Ratio | None
    """After the restore."""
    overhead: Overhead | None
    warm_up: dict[str, float]


class BenchServe(Measurement):
    kind: Literal["bench-serve"] = "bench-serve"
    inputs: ServeInputs
    baseline: Baseline
    results: tuple[ServeResult, ...]
