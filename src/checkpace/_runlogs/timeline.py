"""Define the attempts and saves that every record of a run becomes.

A mark is a moment at which the step is known, and a window is the time from one mark to the next.
"""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from checkpace._core.endings import CAUSE_OF_END, END_OF_ENDING, Ending
from checkpace._core.findings import Finding
from checkpace._core.ledger import Pacing, Resumed
from checkpace._core.vocabulary import Cause, RunSource

Floats = NDArray[np.float64]


@dataclass(slots=True)
class RunSave:
    """One save, with as much of its timing as the record shows."""

    step: float
    mark: int
    """The index of the attempt's last mark before the save began."""
    asynchronous: bool = False
    durable_s: float | None = None
    """The time from that mark until it was durable, or None if it is not known to have been."""
    blocked_s: float | None = None
    added_s: float | None = None
    """Its whole cost: the time blocked, and the slowdown while it was written."""
    bytes: int | None = None
    superseded: bool = False
    """Whether its end is not logged, but the next save must have waited for it."""

    @property
    def is_durable(self) -> bool:
        return self.durable_s is not None or self.superseded

    @property
    def lag_s(self) -> float | None:
        """The time from when training went on until the save was durable."""
        if self.durable_s is None:
            return None
        return max(self.durable_s - (self.blocked_s or 0), 0) if self.asynchronous else 0.0


@dataclass(slots=True)
class RunAttempt:
    """One attempt of a run. Times are since the epoch, and `times` and `steps` are its marks."""

    start_s: float
    end_s: float
    ended: Ending
    times: Floats = field(default_factory=lambda: np.empty(0))
    steps: Floats = field(default_factory=lambda: np.empty(0))
    saves: list[RunSave] = field(default_factory=list)
    ready_s: float | None = None
    """When its restore was over, short of the first step."""
    restored: float | None = None
    """The step from which it resumed."""
    stride: float = 1
    """The number of steps between a log's lines. It bounds a restored step that is not stated."""
    quiet_s: float = 0
    """How long training can go on with no new mark."""
    launch_seen: bool = True
    """Whether `start_s` is its launch, and not merely its first record."""
    said_end: bool = False
    """Whether its record tells of its end, or only stops."""
    noticed: bool = False
    """Whether it was given a notice."""
    ranks: int | None = None
    gpus: int | None = None
    layout: str | None = None
    format: str | None = None
    job_id: str | None = None
    restart_count: int | None = None
    pacing: Pacing | None = None
    resumed: Resumed | None = None
    """What its resume found when it checked itself."""
    holes: list[int] = field(default_factory=list)
    """The marks that follow a part of the record that is missing."""
    after_missing: bool = False
    """Whether an attempt that left no record ran before it."""
    clock_lost_s: float = 0
    """What was added to its later times, after its clock stepped back."""
    step_s: float = 0
    """The usual time of a step, or 0 if that is unknown."""
    held_s: float = 0
    """How long its allocation outlasted its last record, by the scheduler's log."""
    queued: bool = True
    """False if it shares the allocation of the attempt before it."""
    recorded: bool = True
    """False if only the scheduler's log shows it."""

    @property
    def cause(self) -> Cause | None:
        return CAUSE_OF_END.get(END_OF_ENDING[self.ended])

    @property
    def raw_end_s(self) -> float:
        """Its end by the clock as it then stood, without the correction for stepping back."""
        return self.end_s - self.clock_lost_s

    @property
    def last_step(self) -> float | None:
        return float(self.steps[-1]) if len(self.steps) else self.restored

    @property
    def durable(self) -> RunSave | None:
        """Its last durable save."""
        return next((save for save in reversed(self.saves) if save.is_durable), None)

    @property
    def size(self) -> int | None:
        return self.gpus or self.ranks


@dataclass
class Timeline:
    """A run's attempts in order, and what is known about the record that they came from."""

    name: str
    source: RunSource
    attempts: list[RunAttempt]
    now_s: float
    """The present, on the clock of its times."""
    findings: list[Finding] = field(default_factory=list)
    resolution_s: float = 0
    """It is 1 if the record's times are whole seconds."""
    has_steps: bool = True
    """Whether the record gives steps. If not, a step stands for a second of training."""
    hints_at_background: bool = False
    """Whether a line speaks of saving in the background."""
