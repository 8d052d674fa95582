"""Warnings as data."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

LOG = logging.getLogger("checkpace")
_MOST = 1000


# Not a Pydantic model, whose import would add a tenth of a second to every restore.
@dataclass(frozen=True, kw_only=True)
class Finding:
    """What was seen, why it matters and what to do."""

    code: str
    message: str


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
        if all(each.code != finding.code for each in self.all):
            self.add(finding)
