"""The attempts that every record of a run becomes."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from checkpace._core.endings import Ending
from checkpace._core.findings import Finding
from checkpace._core.ledger import Pacing
from checkpace._core.vocabulary import Cause, RunSource

Floats = NDArray[np.float64]

_CAUSES: dict[Ending, Cause] = {
    "hardware": "hardware",
    "silent": "hardware",
    "preemption": "preemption",
    "signal": "preemption",
    "crash": "crash",
}


@dataclass(slots=True)
class RunSave:
    step: float
    mark: int
    """The attempt's last mark before it began."""
    asynchronous: bool = False
    durable_s: float | None = None
    """From that mark until it was durable; None if it is not known to have been."""
    blocked_s: float | None = None
    added_s: float | None = None
    bytes: int | None = None
    superseded: bool = False
    """Its end is not logged, but the next save had to wait for it."""

    @property
    def is_durable(self) -> bool:
        return self.durable_s is not None or self.superseded

    @property
    def lag_s(self) -> float | None:
        if self.durable_s is None:
            return None
        return max(self.durable_s - (self.blocked_s or 0), 0) if self.asynchronous else 0.0


@dataclass(slots=True)
class RunAttempt:
    """Times are since the epoch. A mark is a moment at which the step is known."""

    start_s: float
    end_s: float
    ended: Ending
    times: Floats = field(default_factory=lambda: np.empty(0))
    steps: Floats = field(default_factory=lambda: np.empty(0))
    saves: list[RunSave] = field(default_factory=list)
    ready_s: float | None = None
    """When its restore was over, short of the first step."""
    restored: float | None = None
    stride: float = 1
    """Steps between a log's lines, which bounds a restored step that is not stated."""
    quiet_s: float = 0
    """How long training can go on with no new mark."""
    launch_seen: bool = True
    said_end: bool = False
    """Whether its record tells of its end, or only stops."""
    noticed: bool = False
    ranks: int | None = None
    gpus: int | None = None
    layout: str | None = None
    format: str | None = None
    job_id: str | None = None
    restart_count: int | None = None
    pacing: Pacing | None = None
    holes: list[int] = field(default_factory=list)
    """The marks that follow a part of the record that is missing."""
    after_missing: bool = False
    """Whether an attempt that left no record ran before it."""
    clock_lost_s: float = 0
    """What was added to its later times, after its clock stepped back."""
    step_s: float = 0
    held_s: float = 0
    """How long its allocation outlasted its last record, by the scheduler's log."""
    queued: bool = True
    """False if it shares the allocation of the attempt before it."""
    recorded: bool = True
    """False if only the scheduler's log shows it."""

    @property
    def cause(self) -> Cause | None:
        return _CAUSES.get(self.ended)

    @property
    def raw_end_s(self) -> float:
        """By the clock as it then stood."""
        return self.end_s - self.clock_lost_s

    @property
    def last_step(self) -> float | None:
        return float(self.steps[-1]) if len(self.steps) else self.restored

    @property
    def durable(self) -> RunSave | None:
        return next((each for each in reversed(self.saves) if each.is_durable), None)

    @property
    def size(self) -> int | None:
        return self.gpus or self.ranks


@dataclass
class Timeline:
    name: str
    source: RunSource
    attempts: list[RunAttempt]
    now_s: float
    """The present, on the clock of its times."""
    findings: list[Finding] = field(default_factory=list)
    resolution_s: float = 0
    has_steps: bool = True
    """Without them, a step stands for a second of training."""
    hints_at_background: bool = False
    """Whether a line speaks of saving in the background."""
