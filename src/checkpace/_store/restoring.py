"""Find the newest checkpoint that verifies on every rank."""

from collections.abc import Callable, Collection, MutableMapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from checkpace._core.errors import RestoreError
from checkpace._core.findings import Finding
from checkpace._core.wording import listing
from checkpace._store.catalog import Catalog
from checkpace._store.filling import Filling
from checkpace._store.manifest import Absent, Damaged
from checkpace._store.names import Name
from checkpace._store.ranks import Ranks, explained
from checkpace._store.source import Source
from checkpace._store.tier import Tier

_MOST_LISTINGS = 20
T = TypeVar("T")


class _Pruned(Exception):
    """A writer removed the checkpoint while it was read, and so has committed a newer one."""


class _Held(NamedTuple):
    """Where a checkpoint was committed."""

    durably: bool
    locally: bool


@dataclass
class Restoring:
    ranks: Ranks
    durable: Tier
    local: Tier | None
    read_only: bool
    find: Callable[[Finding], None]
    state: MutableMapping[str, Any]
    skip: Collection[str]
    _modified: bool = False
    _doing: str = "list the checkpoints"
    _passed: list[str] = field(default_factory=list)

    def restore(self, step: int | None) -> int | None:
        for _ in range(_MOST_LISTINGS):
            try:
                return self._newest(step)
            except _Pruned:
                self._passed.clear()
            except RestoreError:
                raise
            except Exception as error:
                passed = "".join(f" Newer, and damaged: {each}." for each in self._passed)
                raise self._error(
                    f"Could not {self._doing}: {explained(error)}.{passed}"
                ) from error
        raise self._error("Checkpoints are pruned faster than they can be read. Raise keep.")

    def _error(self, message: str) -> RestoreError:
        touched = "was partly overwritten: do not use it" if self._modified else "is unchanged"
        return RestoreError(f"{message} The state {touched}.", self._modified)

    def _newest(self, step: int | None) -> int | None:
        url = self.durable.location.url
        found = self._names()
        any_damaged, steps = False, set()
        waiting, unfinished = list(found), []
        while waiting:
            name = waiting.pop(0)
            self._doing = f"restore step {name.step} from {url}"
            if not any(held := self._held(name)):
                unfinished.append(name)
                continue
            steps.add(name.step)
            if step not in (None, name.step):
                continue
            try:
                return self._restore(name, held)
            except Damaged as error:
                if held != self._held(name):
                    raise _Pruned from None
                any_damaged |= self._pass_over(name, held, error)
            # An older one at a later step is from a line that was rolled back: the last resort.
            later = [each for each in waiting if each.step > name.step]
            waiting = [each for each in waiting if each.step <= name.step] + later
        if any(any(self._held(each)) for each in unfinished) or self._names() != found:
            raise _Pruned
        if any_damaged or self._modified:
            raise self._error(
                f"No checkpoint{'' if step is None else f' of step {step}'} in {url} verifies "
                f"({'; '.join(self._passed)}). Repair one, or move them away to start afresh."
            )
        if step is not None:
            others = listing(map(str, sorted(steps - {step}, reverse=True))) or "none"
            raise self._error(f"{url} has no checkpoint of step {step}. It has: {others}.")
        self._report_fall_back("the start")
        return None

    def _names(self) -> list[Name]:
        return self.ranks.decide(
            lambda: [name for names in self._ask(Catalog.names) for name in names or ()],
            lambda lists: sorted(set().union(*lists), reverse=True),
        )

    def _held(self, name: Name) -> _Held:
        return self.ranks.decide(
            lambda: self._ask(lambda catalog: catalog.was_committed(name)),
            lambda answers: _Held(*map(any, zip(*answers, strict=True))),
        )

    def _ask(self, question: Callable[[Catalog], T]) -> tuple[T | None, T | None]:
        """Of each tier that this rank leads. A broken local one holds nothing."""
        locally = None
        if self.local and self.local.leads:
            with suppress(OSError):
                locally = question(self.local.catalog)
        return question(self.durable.catalog) if self.durable.leads else None, locally

    def _restore(self, name: Name, held: _Held) -> int:
        tiers = (self.local if held.locally else None, self.durable if held.durably else None)
        source = Source([tier.location for tier in tiers if tier], name)
        filling = Filling(self.ranks, source, self.state, self.skip)
        try:
            findings = filling.fill()
        finally:
            self._modified |= filling.modified
        if not (held.locally or self.skip):
            self._note_damage(name, damaged=False)
        self._report_fall_back(f"step {source.manifest.step}")
        for finding in findings:
            self.find(finding)
        return source.manifest.step

    def _pass_over(self, name: Name, held: _Held, error: Damaged) -> bool:
        """Returns whether it is damaged, rather than never finished."""
        if held.durably:
            self._passed.append(f"step {name.step}: {explained(error)}")
            self._note_damage(name, damaged=True)
            return True
        self._passed.append(f"step {name.step}, which was never mirrored: {explained(error)}")
        # It was never acknowledged, and its files may be spread over several nodes.
        return not (isinstance(error, Absent) and self.ranks.size > 1)

    def _note_damage(self, name: Name, *, damaged: bool) -> None:
        if self.durable.leads and not self.read_only:
            self.durable.note_damage(name, damaged=damaged)

    def _report_fall_back(self, to: str) -> None:
        if self._passed:
            self.find(
                Finding(
                    code="fell_back",
                    message=f"Fell back to {to}, as what is newer does not verify "
                    f"({'; '.join(self._passed)}). The work since then is lost. Check the storage "
                    f"with: checkpace checkpoints {self.durable.location.url} --verify",
                )
            )
