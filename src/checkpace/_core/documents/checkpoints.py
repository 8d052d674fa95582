"""The document of `checkpace checkpoints`."""

from datetime import datetime
from typing import Literal

from checkpace._core.documents.base import Document, Record
from checkpace._core.vocabulary import CheckpointStatus


class CheckpointInputs(Record):
    location: str
    verify: bool = False
    step: int | None = None
    export: str | None = None
    part: str | None = None
    rollback: int | None = None
    pin: int | None = None
    mirror: str | None = None
    """The mirror that was rolled back or pinned along with the location."""


class Checkpoint(Record):
    step: int
    bytes: int
    status: CheckpointStatus
    folder: str
    saved_at: datetime | None = None
    world_size: int | None = None
    parts: tuple[str, ...] = ()
    problem: str | None = None
    pinned: bool = False
    milestone: bool = False
    """Whether `keep_every` keeps it."""


class Exported(Record):
    file: str
    step: int
    part: str
    tensors: int
    bytes: int
    left_out: tuple[str, ...] = ()
    """Entries of the state_dict that are not dense tensors."""


class Checkpoints(Document):
    kind: Literal["checkpoints"] = "checkpoints"
    inputs: CheckpointInputs
    checkpoints: tuple[Checkpoint, ...]
    """In the order of writing."""
    exported: Exported | None = None
