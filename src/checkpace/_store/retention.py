"""Which checkpoints to remove after a commit."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Self

from checkpace._core import units
from checkpace._core.errors import InputError, quote
from checkpace._store.catalog import Entry, Summary
from checkpace._store.names import Name


def is_ahead(other: Name, now: Name) -> bool:
    return other.step > now.step or (other.step == now.step and other.generation < now.generation)


@dataclass(frozen=True)
class Retention:
    keep: int
    period_s: float | None = None
    period_steps: int | None = None

    @classmethod
    def read(cls, keep: int | None, every: str | timedelta | None) -> Self | None:
        if keep is None:
            if every is not None:
                raise InputError("keep_every adds to the last few checkpoints. Give keep too.")
            return None
        keep = units.count(keep, "keep")
        if every is None:
            return cls(keep)
        if not isinstance(every, str | timedelta):
            raise InputError(
                f"keep_every {quote(every)} has no unit. Write it like '1d' or '1000 steps'."
            )
        if steps := units.read_steps(every):
            return cls(keep, period_steps=steps)
        return cls(keep, period_s=units.duration(every, "keep_every"))

    def expired(self, entries: Sequence[Entry]) -> list[Name]:
        """`entries` are newest first, from the one just committed.

        A damaged checkpoint is not counted, and stays until `keep` good ones are newer. One that
        is ahead stays until the run passes it: the job may have forgotten to restore.
        """
        now = entries[0].name
        known = ("complete", "damaged")
        entries = [
            each for each in entries if each.status in known and not is_ahead(each.name, now)
        ]
        last: dict[int, Name] = {}
        first_of_period: dict[float | None, Name] = {}
        for each in entries:
            if each.status == "complete" and each.summary:
                if len(last) < self.keep:
                    last.setdefault(each.name.step, each.name)
                first_of_period[self._period(each.summary)] = each.name
        if not last:
            return []
        first_of_period.pop(None, None)
        kept, oldest = {*last.values(), *first_of_period.values()}, min(last.values())
        return [
            each.name
            for each in entries
            if each.name not in kept
            and (each.status == "complete" or (len(last) == self.keep and each.name < oldest))
        ]

    def _period(self, summary: Summary) -> float | None:
        if self.period_steps:
            return summary.step // self.period_steps
        return summary.saved_at.timestamp() // self.period_s if self.period_s else None
