"""Findings of a running job, which has no document to put them in."""

import logging
from collections.abc import Callable

from checkpace._core.documents.base import Finding

LOG = logging.getLogger("checkpace")
_MOST = 1000


class FindingLog:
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
