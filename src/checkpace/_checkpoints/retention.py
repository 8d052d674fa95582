"""Which checkpoints are kept, and which are given up first when space is short."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple, Self

from checkpace._checkpoints.layout import Entry
from checkpace._core import units
from checkpace._core.errors import InputError, quote
from checkpace._core.vocabulary import DAY, HOUR

DEFAULT_KEEP = 2
"""The newest, and one to fall back on."""
_HISTORY_PERIODS_S = (HOUR, DAY)
MOST_HISTORY = 2 * len(_HISTORY_PERIODS_S)


class Held(NamedTuple):
    """A run's checkpoints by why they are there. Each list is in the order of giving them up."""

    expired: list[Entry]
    history: list[Entry]
    unusable: list[Entry]
    """These are damaged, diverged or rolled back, and are kept for a while to be looked at."""
    fallbacks: list[Entry]
    """These are the last `keep`, apart from the newest."""
    newest: Entry | None


@dataclass(frozen=True)
class Retention:
    keep: int | None
    """With None, every checkpoint is kept."""
    history: int = 0
    """The most older checkpoints to hold as well."""
    period_s: float | None = None
    period_steps: int | None = None

    @classmethod
    def read(cls, keep: int | None, every: str | timedelta | None, history: int = 0) -> Self:
        """Check a user's `keep` and `keep_every`."""
        if keep is None:
            if every is not None:
                raise InputError("keep_every adds to the last few checkpoints. Give keep too.")
            return cls(None)
        keep = units.count(keep, "keep")
        if every is None:
            return cls(keep, history)
        if not isinstance(every, str | timedelta):
            raise InputError(
                f"keep_every {quote(every)} has no unit. Write it like '1d' or '1000 steps'."
            )
        if steps := units.read_steps(every):
            return cls(keep, history, period_steps=steps)
        return cls(keep, history, period_s=units.duration(every, "keep_every"))

    def period(self, step: int, saved_at: datetime | None) -> float | None:
        """Give the period of `keep_every` that a checkpoint falls in."""
        if self.period_steps:
            return step // self.period_steps
        if self.period_s and saved_at:
            return saved_at.timestamp() // self.period_s
        return None

    def milestones(self, entries: Sequence[Entry], run: str) -> list[Entry]:
        """Pick the run's first good checkpoint of each period of `keep_every`."""
        good = [entry for entry in of_run(entries, run) if entry.is_good]
        firsts = _first_of_each(good, lambda entry: self.period(entry.name.step, entry.saved_at))
        return list(firsts.values())

    def sort(self, entries: Sequence[Entry], run: str, spare: Collection[str] = ()) -> Held:
        """Sort a run's checkpoints, given newest first. What is in no list must never go.

        That is another run's, a pinned one, a milestone, and a folder that `spare` names.
        """
        entries = of_run(entries, run)
        good = [entry for entry in entries if entry.is_good]
        if self.keep is None or not good:
            return Held([], [], [], [], good[0] if good else None)
        newest = good[0]
        # A good checkpoint at a later step stays until the run has passed it.
        good = [entry for entry in good if entry.name.step <= newest.name.step]
        by_step: dict[int, Entry] = {}
        for entry in good:
            by_step.setdefault(entry.name.step, entry)
        last = list(by_step.values())[: self.keep]
        history = self._history(list(by_step.values()), last)
        kept = {entry.name for entry in (*last, *history)}
        expired = [entry for entry in good if entry.name not in kept]
        unusable = []
        for entry in entries:
            if entry.is_good:
                continue
            if self._is_outlived(entry, entries, last):
                expired.append(entry)
            else:
                unusable.append(entry)

        def removable(found: list[Entry]) -> list[Entry]:
            return [e for e in found if not (e.pinned or e.milestone or e.name.folder in spare)]

        oldest_first = removable(unusable[::-1]), removable(last[:0:-1])
        return Held(removable(expired), removable(history), *oldest_first, newest)

    def _history(self, good: list[Entry], last: list[Entry]) -> list[Entry]:
        """Pick the first checkpoint of this hour of training and of the last, and so of the day.

        The older of each pair reaches back at least that far, and the newer takes over from it.
        """
        chosen = set()
        for period_s in _HISTORY_PERIODS_S:
            firsts = _first_of_each(good, _period_of_training(period_s))
            chosen |= {firsts[period].name for period in sorted(firsts)[-2:]}
        chosen -= {entry.name for entry in last}
        history = [entry for entry in good if entry.name in chosen]
        return history[max(len(history) - self.history, 0) :]

    def _is_outlived(self, entry: Entry, entries: Sequence[Entry], last: list[Entry]) -> bool:
        """Tell whether a checkpoint that is not good has been kept for long enough."""
        if entry.status == "diverged" and any(
            other.status == "diverged" and other.name > entry.name for other in entries
        ):
            # A job that is relaunched into the same divergence must not fill the disk.
            return True
        passed = entry.name.step <= last[0].name.step and entry.name < last[-1].name
        return passed and len(last) == self.keep


def of_run(entries: Sequence[Entry], run: str) -> list[Entry]:
    """Pick a run's committed checkpoints.

    One that is too damaged to name its run counts as this run's only where there is no other.
    """
    shared = any(entry.provenance and entry.provenance.run != run for entry in entries)
    return [
        entry
        for entry in entries
        if (entry.provenance and entry.provenance.run == run)
        or (entry.status == "damaged" and not entry.provenance and not shared)
    ]


def _period_of_training(period_s: float) -> Callable[[Entry], float | None]:
    return lambda entry: entry.provenance.trained_s // period_s if entry.provenance else None


def _first_of_each(
    entries: Sequence[Entry], period_of: Callable[[Entry], float | None]
) -> dict[float, Entry]:
    """Find the oldest entry of each period, among entries that are given newest first."""
    return {period: entry for entry in entries if (period := period_of(entry)) is not None}
