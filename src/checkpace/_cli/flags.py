"""The flags that commands share, declared once in groups."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import typer

from checkpace._core.errors import quote

Command = Callable[..., None]
_NUMBERS = {int: "a whole number, like 8", float: "a number, like 1.5"}


class Flag(NamedTuple):
    """All but numbers pass on as typed, so that the Python functions read and check them."""

    name: str
    kind: Any
    metavar: str | None
    help: str
    required: bool = False
    choices: tuple[str, ...] = ()
    """For the shell's completion."""

    def parameter(self, group: str) -> inspect.Parameter:
        option = typer.Option(
            *["-o"] * (self.name == "output"),
            f"--{self.name.replace('_', '-')}",
            metavar=self.metavar,
            help=self.help
            + " Repeatable." * (self.kind == list[str])
            + " Required." * self.required,
            rich_help_panel=group,
            autocompletion=(lambda: list(self.choices)) if self.choices else None,
            parser=self._number if self.kind in _NUMBERS else None,
        )
        optional = not (self.required or self.kind is bool)
        return inspect.Parameter(
            self.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=inspect.Parameter.empty if self.required else None if optional else False,
            annotation=Annotated[self.kind | None if optional else self.kind, option],
        )

    def _number(self, text: str) -> Any:
        """Typer's own words for this differ from one release to the next."""
        try:
            return self.kind(text)
        except ValueError:
            raise typer.BadParameter(f"{quote(text)}. Give {_NUMBERS[self.kind]}.") from None


def with_flags(groups: dict[str, list[Flag]]) -> Callable[[Command], Command]:
    """Give a command these flags, under these headings. It receives them as keyword arguments."""

    def add(command: Command) -> Command:
        signature = inspect.signature(command)
        own = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
        parameters = own + [each.parameter(title) for title in groups for each in groups[title]]
        command.__dict__["__signature__"] = signature.replace(parameters=parameters)
        command.__annotations__ = {each.name: each.annotation for each in parameters}
        return command

    return add


Logs = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="LOG...",
        help="sacct's export, a table of jobs, a Kubernetes pod list, a log of node faults, or "
        "runs' ledgers; - is stdin.",
    ),
]

DATE_FORMAT = Flag("date_format", str, "PATTERN", "How dates are written, like '%d/%m/%Y %H:%M'.")
GRACE = Flag("grace", str, "TIME", "From a notice until the job is killed.")
SAVED = Flag(
    "saved", str, "REGEX", "The line after a finished save. A group named step is optional."
)
TREAT = Flag(
    "treat",
    list[str],
    "STATE=CAUSE",
    "What a state means: hardware, preemption, crash or censored.",
)
BY = Flag("by", list[str], "COLUMN", "Also answer for each value of this column.")

JOB = [
    Flag("gpus", int, "N", "The job's size in GPUs."),
    Flag("nodes", int, "N", "The job's size in nodes."),
    Flag("gpus_per_node", int, "N", "GPUs in a node. Default: the most in the log."),
]
LOG = [
    Flag("causes", list[str], "LIST", "What interrupts. Default: hardware,preemption,crash."),
    TREAT,
    Flag("burn_in", str, "TIME", "Crashes this soon after a launch do not count. Default: 10m."),
    Flag("where", list[str], "COLUMN=VALUE", "Use only these rows; != leaves them out."),
    Flag("since", str, "DATE", "Count time from here, like 2026-03-30 or now-30d."),
    Flag("until", str, "DATE", "Count time up to here."),
    Flag(
        "column",
        list[str],
        "FIELD=COLUMN",
        "The column that holds a field: state, duration, start, end, gpus, nodes, tres or id; "
        "for node faults, node, time, repair or kind.",
    ),
    DATE_FORMAT,
    Flag("fleet", int, "N", "How many nodes a log of node faults covers, healthy or not."),
]
RUN_LOG = [
    Flag(
        "progress",
        str,
        "REGEX",
        "A step's line in a run's log, with a group named step; or megatron, torchtitan or plain. "
        "Default: the preset that fits.",
    ),
    SAVED,
]
COSTS = [
    Flag(
        "save",
        str,
        "TIME",
        "A save's whole cost, not only the time blocked: add the slowdown of the steps while "
        "it is written. An asynchronous save also needs --lag.",
    ),
    Flag("lag", str, "TIME", "From training's resumption until the save is durable."),
    Flag("restore", str, "TIME", "From launch until training advances again."),
    Flag("downtime", str, "TIME", "From an interruption to the next launch. Default: the log's."),
    Flag("step_time", str, "TIME", "One training step, to give intervals in steps."),
]
MEASURED = [
    Flag(
        "costs",
        str,
        "FILE",
        "Take the costs from what checkpace bench or drill saved, a run's ledger or log, or a "
        "claim. --size scales them by bytes.",
    ),
    Flag("engine", str, "NAME", "Which of its engines. Default: checkpace, or the only one."),
    Flag("storage", str, "LOCATION", "Which of its storages, if it has several."),
    *RUN_LOG,
]
RISKS = [
    Flag("notice_share", str, "SHARE", "Interruptions that end in a durable save, like 80%."),
    GRACE,
    Flag(
        "restore_tier",
        list[str],
        "WHEN=TIME",
        "Another restore time, for checkpoints up to an age (30m=20s) or for a share of "
        "restores (80%=20s).",
    ),
    Flag("load_risk", str, "SHARE", "The chance that a checkpoint does not load, like 1%."),
]
CANDIDATES = Flag("candidates", list[str], "LIST", "The intervals to compare, like 2h,4h.")
LIMITS = [
    Flag("size", str, "BYTES", "One checkpoint, like 800GB."),
    Flag("keep", int, "N", "How many checkpoints are kept."),
    Flag("retain", str, "TIME", "How long checkpoints are kept, like 7d."),
    Flag("replication", float, "N", "Copies that the storage holds. Default: 1."),
    Flag("compression", float, "RATIO", "Bytes before it over bytes after. Default: 1."),
    Flag("deduplication", float, "RATIO", "Bytes before it over bytes after. Default: 1."),
    Flag("bandwidth", str, "RATE", "Limit on sustained writing, like 500MB/s."),
    Flag("capacity", str, "BYTES", "Limit on bytes held."),
    Flag("rpo", str, "TIME", "Limit on work at risk: interval + save + lag."),
]
RUNS = [
    Flag("runs", int, "N", "Timed runs of each. Default: 10."),
    Flag("timeout", str, "TIME", "How long one process or command may take. Default: 1h."),
]
OUTPUT = [
    Flag("json", bool, None, "Print the document instead of the answer."),
    Flag("output", str, "FILE", "Save the document, which checkpace report can show."),
]
