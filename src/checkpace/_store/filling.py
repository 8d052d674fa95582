"""Put one checkpoint into the state, on every rank together."""

from collections.abc import Collection, Iterator, MutableMapping
from dataclasses import dataclass, field
from typing import Any

from checkpace._core.errors import InputError
from checkpace._core.findings import Finding
from checkpace._core.wording import counted, listing
from checkpace._store.loading import Loader
from checkpace._store.manifest import Record
from checkpace._store.ranks import Lost, Ranks
from checkpace._store.source import Source
from checkpace._store.state.binding import Binding

_MOST_PROBLEMS = 20


@dataclass
class Filling:
    ranks: Ranks
    source: Source
    state: MutableMapping[str, Any]
    skip: Collection[str]
    modified: bool = False
    """On any rank."""
    _record: Record = field(init=False)
    _binding: Binding = field(init=False)
    _loader: Loader = field(init=False)

    def fill(self) -> list[Finding]:
        # Apart, because a state_dict may hold a collective that every rank has to reach.
        self.ranks.each(self._read_record)
        self.ranks.each(self._bind)
        self.modified = True
        try:
            self.ranks.each(lambda: self._loader.load(others_read=self.ranks.size > 1))
        except Lost:
            raise
        except Exception:
            self.modified = self.ranks.decide(lambda: self._loader.touched, any)
            raise
        self.ranks.each(self._binding.apply)
        return self.ranks.decide(
            lambda: list(self._findings()),
            lambda found: list({f.code: f for each in reversed(found) for f in each}.values()),
        )

    @property
    def _resized(self) -> bool:
        return self.source.manifest.world_size != self.ranks.size

    def _read_record(self) -> None:
        self._record = self.source.record(0 if self._resized else self.ranks.rank)

    def _bind(self) -> None:
        rank = self.ranks.rank if self._resized else None
        binding = Binding(self.state, self.source.manifest, self._record, self.skip, rank)
        if problems := binding.problems:
            more = len(problems) - _MOST_PROBLEMS
            raise InputError(
                f"it does not match the state: {'; '.join(problems[:_MOST_PROBLEMS])}"
                f"{f'; and {more:,} more' * (more > 0)}. Build the state as it was, or leave those "
                "keys alone with skip=[...]"
            )
        if unknown := sorted(map(str, set(self.skip) - binding.skipped)):
            raise InputError(f"skip names {listing(unknown)}, which neither it nor the state has")
        self._binding, self._loader = binding, Loader(self.source, binding.slots.allocate())

    def _findings(self) -> Iterator[Finding]:
        step = self.source.manifest.step
        if self.source.bypassed:
            yield Finding(
                code="local_tier_damaged",
                message=f"The local copy of step {step} is damaged ({self.source.bypassed}), so "
                "the durable one was read. Nothing is lost. Check the local disk.",
            )
        if unused := self._binding.unused:
            yield Finding(
                code="parts_not_restored",
                message=f"Step {step} also holds {listing(unused)}, which the state lacks, so "
                f"training would not go on as it was. Add that, or pass skip={unused!r}.",
            )
        if self._resized:
            yield Finding(code="world_size_changed", message=" ".join(self._what_changed()))

    def _what_changed(self) -> Iterator[str]:
        manifest = self.source.manifest
        yield (
            f"Step {manifest.step} was saved by {counted(manifest.world_size, 'rank')} and "
            f"restored on {self.ranks.size:,}, so training will not repeat bit for bit. The random "
            "generators that it holds were reseeded."
        )
        if left := self._binding.left_alone:
            yield (
                f"Kept for each rank, and so left as they are: {listing(left)}. A loader has to "
                "be moved to its place."
            )
        if differed := [p for p in manifest.differed if p in self.state and p not in self.skip]:
            yield f"Not alike on the ranks that saved, and now rank 0's: {listing(differed)}."
