"""Define the document of `checkpace drill`, which is called a receipt."""

from datetime import datetime
from typing import Literal

from checkpace._core.documents.base import Document, Record
from checkpace._core.documents.measured import Machine, NoticeShare, Samples, Storage

Verdict = Literal["passed", "failed", "inconclusive"]
Kind = Literal["kill", "damage", "notice"]
Curve = tuple[tuple[int, float], ...]
"""A curve pairs steps with their losses, and is thinned to a few thousand points."""


class DrillInputs(Record):
    """The command and the options that the drill was given."""

    command: tuple[str, ...]
    kills: int
    seed: int
    steps: int | None
    progress: str | None
    saved: str | None
    log: str | None
    scratch: str
    keep_scratch: bool
    interrupt_command: str | None
    damage: bool
    notice: str | None
    grace_s: float | None
    manifest: str | None
    cloud: str | None
    timeout_s: float


class Check(Record):
    """The answer to one question about the recovery, over all interruptions."""

    name: str
    passed: bool | None
    """It is null if the check was inconclusive."""
    verdict: Verdict
    detail: str
    output: tuple[str, ...]
    """The last lines of a launch that went wrong."""


class Baseline(Record):
    """What the uninterrupted runs showed."""

    runs: int
    progress: str
    """Where the steps were read: `ledger`, `pattern` or a preset."""
    saves_seen: bool
    last_step: int
    ranks: int | None
    hosts: str | None
    """The nodes that Slurm gave the job."""
    step_s: float
    start_s: float
    """The shortest time from a launch until its first step was shown."""
    deterministic: bool | None
    noise: float | None
    """The root mean square difference between two runs' losses."""
    losses: Curve


class Recovery(Record):
    """One interruption, and the relaunch after it."""

    kind: Kind
    in_save: bool
    """Whether a kill came while a save was being written."""
    at_step: int
    saved_step: int | None
    first_step: int | None
    """The first step that the relaunch showed."""
    lost_steps: int | None
    lost_s: float | None
    restore_s: float | None
    notice_s: float | None
    """The time from the notice until its save was durable."""
    job_ids: tuple[str, ...]
    losses: Curve


class SaveCosts(Record):
    """What the script's saves cost. Only a ledger tells the lag."""

    added_s: Samples
    lag_s: Samples | None
    bytes: int | None


class Grace(Record):
    """The time that one layer, such as Slurm or torchrun, allows after a notice."""

    source: str
    grace_s: float
    remedy: str | None = None
    """What to change, if the grace period is too short."""


class Budget(Record):
    """The time that a notice's save needs, against the time that it is allowed."""

    chain: tuple[Grace, ...]
    """Every grace period that applies, shortest first."""
    grace_s: float
    step_s: float
    agreement_s: float
    save_s: float | None
    needed_s: float | None
    """The sum of a step, agreement and a save, or the slowest notice if that took longer."""


class Receipt(Document):
    """Whether a training command recovered from its interruptions, and what that cost."""

    kind: Literal["drill"] = "drill"
    passed: bool
    verdict: Verdict
    checks: tuple[Check, ...]
    restore_s: float | None
    """The median time from a relaunch through its first finished step."""
    restores_s: Samples | None
    load_s: float | None
    """The median time to read a checkpoint, if the script has a ledger."""
    saves: SaveCosts | None
    notices: NoticeShare | None
    budget: Budget | None
    reference: Baseline
    recoveries: tuple[Recovery, ...]
    command: str
    started_at: datetime
    machine: Machine
    storage: Storage
    kept_scratch: str | None
    inputs: DrillInputs
