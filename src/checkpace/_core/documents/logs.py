"""How logs were read: the request, and the account of every row."""

from pydantic import Field

from checkpace._core.documents.base import Record
from checkpace._core.vocabulary import CAUSES, Cause, SizeUnit, Treatment


class Condition(Record):
    column: str
    value: str
    equal: bool = True


class LogInputs(Record):
    logs: tuple[str, ...] = ()
    gpus: int | None = None
    nodes: int | None = None
    gpus_per_node: int | None = None
    fleet: int | None = None
    causes: tuple[Cause, ...] = CAUSES
    treat: dict[str, Treatment] = Field(default_factory=dict)
    burn_in_s: float = 600.0
    by: tuple[str, ...] = ()
    where: tuple[Condition, ...] = ()
    column: dict[str, str] = Field(default_factory=dict)
    date_format: str | None = None
    since_s: float | None = None
    until_s: float | None = None

    @property
    def job(self) -> tuple[int, SizeUnit] | None:
        if self.gpus:
            return self.gpus, "gpus"
        return (self.nodes, "nodes") if self.nodes else None


class Source(Record):
    name: str
    format: str
    rows: int
    other_lines: int
    """Lines that are not rows: titles, headers, comments, blanks and the rest of long values."""
    columns: dict[str, str]


class Rows(Record):
    """`read` is `used` plus everything in `left_out`."""

    read: int
    used: int
    left_out: dict[str, int]
    sources: tuple[Source, ...]
