"""The records that the documents of `checkpace bench` and `checkpace bench-serve` share."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from checkpace._core.documents.base import Document, Record


class Samples(Record):
    """Holds one measurement from each run, and their summary."""

    samples: tuple[float, ...] = Field(min_length=1)
    """The measurements, in the order of the runs."""
    mean: float
    stdev: float | None
    median: float
    min: float
    max: float


class Ratio(Record):
    """Divides one median by another. The interval needs two runs a side, and four to reach 95%."""

    ratio: float
    low: float | None
    high: float | None
    confidence: float | None

    @property
    def beyond_noise(self) -> bool:
        """Tell whether an interval of at least 90% confidence leaves out 1."""
        if self.low is None or self.high is None or self.confidence is None:
            return False
        return self.confidence >= 0.9 and not self.low <= 1 <= self.high


class Comparison(Ratio):
    """Divides the time of `name` by that of `against`, so under 1 means that `name` is faster."""

    name: str
    against: str
    storage: str
    clock: str


class Overhead(Record):
    """Gives the share by which work slowed, and where that was seen. It may not hold elsewhere."""

    share: float
    low: float | None
    high: float | None
    confidence: float | None
    workload: str
    hardware: str
    window_s: float
    window: str


class DisclosureItem(Record):
    """States one item of a disclosure, and whether it is complete."""

    status: Literal["disclosed", "partial", "missing"]
    text: str


class Disclosure(Record):
    """States the nine things without which a checkpoint benchmark cannot be rebuilt."""

    model: DisclosureItem
    checkpoint_size: DisclosureItem
    hardware: DisclosureItem
    engine: DisclosureItem
    clocks: DisclosureItem
    baseline: DisclosureItem
    storage: DisclosureItem
    runs: DisclosureItem
    after_restore: DisclosureItem


class Machine(Record):
    """Describes the first node. `accelerators` counts those in use on all nodes, by their type."""

    nodes: int
    accelerators: dict[str, int]
    cpu: str
    cores: int
    memory_bytes: int
    os: str
    kernel: str
    driver: str | None
    cuda: str | None


class Storage(Record):
    """Describes a location that was measured, and the file system that holds it."""

    location: str
    file_system: str
    mount: str | None = None
    device: str | None = None
    options: str | None = None


class Measurement(Document):
    """Holds what the documents of both benchmarks have in common."""

    capture: Literal["application-level", "system-level"]
    command: str
    """The command that repeats the benchmark."""
    started_at: datetime
    interrupted: bool
    machine: Machine
    storages: tuple[Storage, ...]
    versions: dict[str, str]
    disclosure: Disclosure
    worse: tuple[Comparison, ...]
    comparisons: tuple[Comparison, ...]


class NoticeShare(Record):
    """Counts the notices that were sent, and those that led to a save."""

    sent: int
    saved: int
    share: float
    low: float
    high: float
    """The upper end of Wilson's 95% interval for the share. `low` is the lower end."""
