"""The document of `checkpace checkpoints`."""

from datetime import datetime
from typing import Annotated, Literal

from checkpace._core import values
from checkpace._core.documents.base import Document, Record
from checkpace._core.options import Group, Option
from checkpace._core.vocabulary import CheckpointStatus


class CheckpointInputs(Record):
    """Names the location, and says what was to be done there."""

    location: str
    verify: Annotated[
        bool,
        Option("--verify", values.SWITCH, Group.ACTIONS, "Read every byte against its checksum."),
    ] = False
    step: Annotated[
        int | None,
        Option("--step", values.INTEGER, Group.ACTIONS, "Only the checkpoint of this step."),
    ] = None
    export: Annotated[
        str | None,
        Option(
            "--export",
            values.PATH,
            Group.ACTIONS,
            "Write the newest model as a safetensors file, or as a folder for from_pretrained.",
        ),
    ] = None
    part: Annotated[
        str | None,
        Option(
            "--part",
            values.text("NAME"),
            Group.ACTIONS,
            "The model to export. Default: the only one, or 'model'.",
        ),
    ] = None
    rollback: Annotated[
        int | None,
        Option(
            "--rollback",
            values.INTEGER.named("STEP"),
            Group.ACTIONS,
            "Make the next launch go on from this step. Deletes nothing.",
        ),
    ] = None
    pin: Annotated[
        int | None,
        Option(
            "--pin",
            values.INTEGER.named("STEP"),
            Group.ACTIONS,
            "Keep the checkpoint of this step for good.",
        ),
    ] = None
    mirror: str | None = None
    """The mirror that was rolled back or pinned along with the location."""


class Checkpoint(Record):
    """Describes one checkpoint in the location."""

    step: int
    bytes: int
    status: CheckpointStatus
    folder: str
    saved_at: datetime | None = None
    world_size: int | None = None
    parts: tuple[str, ...] = ()
    problem: str | None = None
    pinned: bool = False
    """Whether `--pin` keeps it for good."""
    milestone: bool = False
    """Whether `keep_every` keeps it."""


class Exported(Record):
    """Describes the safetensors file, or the folder, that was written."""

    file: str
    step: int
    part: str
    tensors: int
    bytes: int
    left_out: tuple[str, ...] = ()
    """The entries of the state_dict that are not dense tensors, or not of the exported model."""


class Checkpoints(Document):
    """Lists the checkpoints in a location."""

    kind: Literal["checkpoints"] = "checkpoints"
    inputs: CheckpointInputs
    checkpoints: tuple[Checkpoint, ...]
    """They are in the order in which they were written."""
    exported: Exported | None = None
