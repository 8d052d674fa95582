"""The options that the inputs of several documents have in common."""

from checkpace._core import values
from checkpace._core.options import Group, Option

PROGRESS = Option(
    "--progress",
    values.text("REGEX"),
    Group.RUN,
    "A step's line in a run's log, with a group named step; or megatron, torchtitan or plain. "
    "Default: the preset that fits.",
)
SAVED = Option(
    "--saved",
    values.REGEX,
    Group.RUN,
    "The line after a finished save. A group named step is optional.",
)
GRACE = Option(
    "--grace", values.DURATION_OR_ZERO, Group.RISKS, "From a notice until the job is killed."
)
RUNS = Option("--runs", values.count(most=1000), Group.RUNS, "Timed runs of each.")
TIMEOUT = Option(
    "--timeout", values.DURATION, Group.RUNS, "How long one process or command may take."
)
