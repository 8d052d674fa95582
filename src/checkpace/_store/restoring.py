"""Find the newest checkpoint that verifies on every rank."""

from collections.abc import Callable, Collection, MutableMapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from checkpace._checkpoints.layout import Absent, Damaged, Provenance
from checkpace._checkpoints.lineage import OtherRun
from checkpace._checkpoints.marks import Marks
from checkpace._checkpoints.order import Name
from checkpace._checkpoints.search import Search
from checkpace._core.errors import RestoreError
from checkpace._core.findings import Finding
from checkpace._core.wording import listing
from checkpace._distributed.ranks import Ranks, explained
from checkpace._store.catalog import Catalog
from checkpace._store.filling import Filling
from checkpace._store.opening import Tier
from checkpace._store.reader import CheckpointReader
from checkpace._store.state.unlisted import Modes, Unlisted

_MOST_LISTINGS = 20
T = TypeVar("T")


class _Pruned(Exception):
    """A writer removed the checkpoint while it was read, and so has committed a newer one."""


class _Held(NamedTuple):
    """Where a checkpoint was committed."""

    durably: bool
    locally: bool


class Restored(NamedTuple):
    name: Name
    provenance: Provenance


@dataclass
class Restoring:
    ranks: Ranks
    durable: Tier
    local: Tier | None
    find: Callable[[Finding], None]
    state: MutableMapping[str, Any]
    skip: Collection[str]
    check: Callable[[Provenance], object]
    """Rank 0 calls it before the state is changed. It raises `OtherRun`."""
    modes: Modes
    unlisted: Unlisted | None = None
    """What was restored of the state that no state_dict lists."""
    _modified: bool = False
    _doing: str = "list the checkpoints"
    _search: Search = field(init=False)

    def restore(self, step: int | None) -> Restored | None:
        self._search = Search(self.durable.location.url, Marks())
        for _ in range(_MOST_LISTINGS):
            try:
                return self._newest(step)
            except _Pruned:
                continue
            except (RestoreError, OtherRun):
                raise
            except Exception as error:
                passed = "".join(f" Newer, and damaged: {why}." for why in self._search.damaged)
                raise self._error(
                    f"Could not {self._doing}: {explained(error)}.{passed}"
                ) from error
        raise self._error("Checkpoints are pruned faster than they can be read. Raise keep.")

    def _error(self, message: str) -> RestoreError:
        touched = "was partly overwritten: do not use it" if self._modified else "is unchanged"
        return RestoreError(f"{message} The state {touched}.", self._modified)

    def _newest(self, step: int | None) -> Restored | None:
        location = self.durable.location
        found, unfinished = self._names(), []
        known = self.ranks.run_on_rank_0(lambda: Marks.read(location))
        self._search = search = Search(location.url, known, step)
        lost = False
        for name in search.candidates(found):
            self._doing = f"restore step {name.step} from {location.url}"
            if not any(held := self._held(name)):
                unfinished.append(name)
                continue
            try:
                if restored := self._restore(name, held):
                    return restored
                lost = True
            except Damaged as error:
                if held != self._held(name):
                    raise _Pruned from None
                lost |= self._pass_over(name, held, error)
        if any(any(self._held(name)) for name in unfinished) or self._names() != found:
            raise _Pruned
        if (failure := search.failure()) and (lost or self._modified or not search.damaged):
            raise self._error(failure)
        if self._modified:
            raise self._error(f"The checkpoints in {location.url} were removed during the restore.")
        if step is not None:
            steps = {name.step for name in found if name.step != step and any(self._held(name))}
            others = listing(map(str, sorted(steps, reverse=True))) or "none"
            raise self._error(f"{location.url} has no checkpoint of step {step}. It has: {others}.")
        for finding in search.findings("the start"):
            self.find(finding)
        return None

    def _names(self) -> list[Name]:
        return self.ranks.reduce(
            lambda: [name for names in self._ask(Catalog.names) for name in names or ()],
            lambda lists: sorted(set().union(*lists), reverse=True),
        )

    def _held(self, name: Name) -> _Held:
        return self.ranks.gather_and_broadcast(
            lambda: self._ask(lambda catalog: catalog.was_committed(name)),
            lambda answers: _Held(*map(any, zip(*answers, strict=True))),
        )

    def _ask(self, question: Callable[[Catalog], T]) -> tuple[T | None, T | None]:
        """Ask each tier that this rank leads. A broken local one holds nothing."""
        locally = None
        if self.local and self.local.leads:
            with suppress(OSError):
                locally = question(self.local.catalog)
        return question(self.durable.catalog) if self.durable.leads else None, locally

    def _restore(self, name: Name, held: _Held) -> Restored | None:
        """Fill the state from one checkpoint, or return None if it is passed over as diverged."""
        tiers = (self.local if held.locally else None, self.durable if held.durably else None)
        source = CheckpointReader([tier.location for tier in tiers if tier], name)
        data = self.ranks.run_on_rank_0(source.fetch_manifest)
        self.ranks.run_on_all(lambda: source.take_manifest(data))
        provenance = source.manifest.provenance
        if self._search.passes_over(name, provenance.diverged):
            return None
        self.ranks.run_on_rank_0(lambda: self.check(provenance))
        filling = Filling(self.ranks, source, self.state, self.skip, self.modes)
        try:
            findings = filling.fill()
        finally:
            self._modified |= filling.modified
        self.unlisted = filling.unlisted
        if not (held.locally or self.skip):
            self._note_damage(name, damaged=False)
        step = source.manifest.step
        for finding in (*self._search.findings(f"step {step}"), *findings):
            self.find(finding)
        return Restored(name._replace(step=step), provenance)

    def _pass_over(self, name: Name, held: _Held, error: Damaged) -> bool:
        """Returns whether it is damaged, rather than never finished."""
        if held.durably:
            self._search.damaged.append(f"step {name.step}: {explained(error)}")
            self._note_damage(name, damaged=True)
            return True
        why = f"step {name.step}, which was never mirrored: {explained(error)}"
        self._search.damaged.append(why)
        # It was never acknowledged, and its files may be spread over several nodes.
        return not (isinstance(error, Absent) and self.ranks.size > 1)

    def _note_damage(self, name: Name, *, damaged: bool) -> None:
        if self.durable.writer:
            self.durable.catalog.note_damage(name, damaged=damaged)
