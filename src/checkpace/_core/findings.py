"""Warnings as data."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from checkpace._core.severity import Severity, severity_of

LOG = logging.getLogger("checkpace")
_MOST = 1000


# Not a Pydantic model, whose import would add a tenth of a second to every restore.
@dataclass(frozen=True, kw_only=True)
class Finding:
    """What was seen, why it matters and what to do."""

    code: str
    message: str
    severity: Severity = field(default="warning", repr=False)
    """The code decides it: info, warning or error."""

    def __post_init__(self) -> None:
        # A stored document may be older than the table, so the table always has the last word.
        object.__setattr__(self, "severity", severity_of(self.code))


class FindingLog:
    """For a running job, which has no document to put them in."""

    def __init__(self, *, loud: bool = True) -> None:
        self.all: list[Finding] = []
        self.also: Callable[[Finding], None] | None = None
        self._loud = loud

    def add(self, finding: Finding) -> None:
        self.all.append(finding)
        del self.all[:-_MOST]
        if self._loud:
            LOG.warning("checkpace: %s: %s", finding.code, finding.message)
            if self.also:
                self.also(finding)

    def once(self, finding: Finding) -> None:
        if all(earlier.code != finding.code for earlier in self.all):
            self.add(finding)
