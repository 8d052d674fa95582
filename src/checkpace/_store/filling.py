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
from checkpace._store.resizing import Resizing, gather_holdings, is_under
from checkpace._store.source import Source
from checkpace._store.state.binder import Resized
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
    _unused: list[str] = field(init=False)
    _from_one_rank: list[str] = field(init=False)

    def fill(self) -> list[Finding]:
        # Apart, because a state_dict may hold a collective that every rank has to reach.
        self.ranks.each(self._read_record)
        if self._resized:
            self._match_resized()
        else:
            self.ranks.each(self._match)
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
            lambda found: list({f.code: f for mine in reversed(found) for f in mine}.values()),
        )

    @property
    def _resized(self) -> bool:
        return self.source.manifest.world_size != self.ranks.size

    def _read_record(self) -> None:
        self._record = self.source.record(0 if self._resized else self.ranks.rank)

    def _match(self) -> None:
        self._bind(self._record, None)
        self._unused = self._binding.unused
        self._prepare(self._binding.skipped)

    def _match_resized(self) -> None:
        """Match rank 0's record, completed from the others'. Every rank calls this together."""
        ranks = self.ranks
        holdings = gather_holdings(ranks, self.source, self._record)
        record = holdings.record_for(self._record, self.state)
        ranks.each(lambda: self._bind(record, Resized(ranks.rank, holdings)))
        resizing = Resizing(ranks, self.source, holdings, self._binding, self.state, self.skip)
        # Before the shapes are compared, since "build the state as it was" would be no remedy.
        resizing.refuse_weights_that_differed()
        # A name to skip may be one that only another rank has.
        saved = [*holdings.parts, *(tensor.name for tensor in holdings.tensors.values())]
        known = {path for path in self.skip if any(is_under(name, path) for name in saved)}
        ranks.each(lambda: self._prepare(self._binding.skipped | known))
        resizing.refuse_weights_left_over()
        wanted = {*record.state, *resizing.parts_held, *self.skip}
        self._unused = self._binding.unused + [p for p in holdings.parts if p not in wanted]
        self._from_one_rank = resizing.parts_from_one_rank()

    def _bind(self, record: Record, resized: Resized | None) -> None:
        self._binding = Binding(self.state, self.source.manifest, record, self.skip, resized)

    def _prepare(self, known: Collection[str]) -> None:
        """Raise what does not match, or else find the memory to read into."""
        if problems := self._binding.problems:
            named = problems[:_MOST_PROBLEMS]
            if len(problems) > _MOST_PROBLEMS:
                named.append(f"and {len(problems) - _MOST_PROBLEMS:,} more")
            raise InputError(
                f"it does not match the state: {'; '.join(named)}. Build the state as it was, or "
                "leave those keys alone with skip=[...]"
            )
        if unknown := sorted(str(name) for name in self.skip if name not in known):
            raise InputError(f"skip names {listing(unknown)}, which neither it nor the state has")
        self._loader = Loader(self.source, self._binding.slots.allocate())

    def _findings(self) -> Iterator[Finding]:
        step = self.source.manifest.step
        if self.source.bypassed:
            yield Finding(
                code="local_tier_damaged",
                message=f"The local copy of step {step} is damaged ({self.source.bypassed}), so "
                "the durable one was read. Nothing is lost. Check the local disk.",
            )
        if unused := self._unused:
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
        if differed := self._from_one_rank:
            yield f"Not alike on the ranks that saved, and now rank 0's: {listing(differed)}."
