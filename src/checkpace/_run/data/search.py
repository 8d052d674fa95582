"""Go back to a saved place in the data, by the quickest way that gives the same batches again."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from typing import Any

from checkpace._core.digests import digest, field_digests
from checkpace._core.errors import RestoreError
from checkpace._core.findings import Finding, FindingLog
from checkpace._distributed.ranks import Ranks
from checkpace._run.data import loaders, skipping
from checkpace._run.data.passes import END, Passes
from checkpace._run.data.position import Bookmark, Position
from checkpace._run.data.random_states import RandomStates, set_rng_states

_FEWEST_SKIPPED_BATCHES = 64
_TO_GO_ON = 'To go on all the same, at the same count of samples, pass settings_from="script".'
TOO_MANY_EPOCHS = (
    "The loader keeps an iterator from one epoch to the next, and too many epochs have passed to "
    f"load them again. Make that iterator in its __iter__. {_TO_GO_ON}"
)


class Match(IntEnum):
    """How the batches that were loaded again compare with the checkpoint's."""

    NONE = 0
    SAME_SAMPLES = 1
    """A field that tells batches apart, such as the labels, is the same. Another is not."""
    EXACT = 2


@dataclass
class Found:
    """A pass over the loader that has come to the saved place."""

    batches: Iterator[Any]
    taken: int
    unused: list[Any] = field(default_factory=list)
    digests: dict[int, list[str]] = field(default_factory=dict)
    first_digests: list[str] | None = None
    skipped_samples: int = 0
    is_same_batching: bool = True
    has_jumped: bool = False
    """Whether it began right at the place, by the loader's state_dict."""
    after_last_draw: RandomStates | None = None


class PlaceSearch:
    """One rank's search. A loader may talk to the other ranks, so all try the same ways."""

    def __init__(
        self,
        passes: Passes,
        ranks: Ranks,
        log: FindingLog,
        place: Position,
        anchor_state: Any,
        state: Any,
    ) -> None:
        self._passes, self._loader, self._ranks, self._log = passes, passes.loader, ranks, log
        self._place, self._anchor_state, self._state = place, anchor_state, state
        self._is_resized = place.world_size not in (None, ranks.size)
        self.start = place.start or Bookmark()
        """The start of the saved epoch on this rank."""
        if self._is_resized and ranks.rank != 0 and not loaders.looks_ahead(self._loader):
            # The saved one is rank 0's, and only Accelerate gives every rank the same order.
            own = passes.attributes.read(between_epochs=True)
            self.start = Bookmark(0, RandomStates().encode(), own)
        elif not place.world_size:
            # Version 1 kept only generators, so what `set_epoch` has just set must stand.
            own = passes.attributes.read(between_epochs=True)
            own.generators |= self.start.own.generators
            self.start.own = own

    def find(self, *, seed: int | None, accept_changes: bool) -> Found:
        """Return the rest of the saved epoch, or raise `RestoreError`."""
        place = self._place
        try:
            if self._is_resized or place.global_batch_size != self._passes.global_batch_size:
                return self._by_count_of_samples(accept_changes)
            found = self._by_state() or self._by_skipping() or self._by_replay(seed, accept_changes)
        finally:
            self._passes.forget_given_states()
        found.skipped_samples = place.skipped_samples
        return found

    def _by_state(self) -> Found | None:
        """Jump by the loader's state_dict, unless that proves to lose the place."""
        place, passes = self._place, self._passes
        has_state = self._state is not None and loaders.has_state(self._loader)
        if not self._on_all_ranks(has_state):
            return None
        follows_workers = len(place.now.workers) == loaders.worker_count(self._loader)
        is_reliable = loaders.has_reliable_state(self._loader) and follows_workers
        if not place.digests:
            return self._by_state_without_digests()
        if self._on_all_ranks(is_reliable and not place.unused):
            return self._trusting_state()
        anchor = place.anchor
        if not self._on_all_ranks(anchor is not None and self._anchor_state is not None):
            return None
        assert anchor
        from_anchor = partial(passes.open_at, anchor, self._anchor_state, place.start)
        try:
            found = self._load_up_to_place(from_anchor(), anchor.taken)
        except Exception:
            # A state may not fit a loader that has changed, as in its number of workers.
            if self._ranks.size > 1:
                raise
            return None
        if self._worst(self._match(found)) > Match.NONE:
            passes.attributes.write(place.now.own, all_numbers=loaders.is_indexed(self._loader))
            return found
        if not self._is_repeatable(found, from_anchor, anchor.taken) and not place.unused:
            # No run can be repeated with this loader, so nothing speaks against its state.
            return self._trusting_state()
        return None

    def _by_state_without_digests(self) -> Found | None:
        """Use a state of version 1, which nothing can check, unless its kind loses the place."""
        loader = self._loader
        if loaders.has_lossy_state(loader):
            return None
        if loaders.has_reliable_state(loader) and loaders.worker_count(loader):
            # Only loading again repeats the workers' augmentation. But an attempt that had itself
            # resumed in this epoch did not save the epoch's start, and then the states differ.
            found = self._load_up_to_place(self._open_at_start(0), 0)
            if self._on_all_ranks(digest(loader.state_dict()) == digest(self._state)):
                return found
        return self._trusting_state()

    def _trusting_state(self) -> Found:
        place = self._place
        batches = self._passes.open_at(place.now, self._state, place.start)
        self._passes.attributes.write(place.now.own, all_numbers=loaders.is_indexed(self._loader))
        return Found(batches, place.taken, digests=place.digests, has_jumped=True)

    def _by_skipping(self) -> Found | None:
        """Load only the last few batches of an indexed dataset, if they prove to be the same."""
        place, loader = self._place, self._loader
        # Accelerate loads two batches at first, and the workers must take their turns as before.
        first = min([*place.digests, place.taken - place.unused]) - 2
        first -= first % max(loaders.worker_count(loader), 1)
        is_worth_it = bool(place.digests) and first >= _FEWEST_SKIPPED_BATCHES
        if not self._on_all_ranks(is_worth_it and not place.skipped_samples):
            return None
        if not self._on_all_ranks(skipping.can_skip(loader)):
            return None
        # A loader that talks to the other ranks needs all of them to skip alike.
        first = self._ranks.gather_and_broadcast(lambda: first, lambda firsts: min(firsts))
        with skipping.without_first_batches(loader, first):
            batches = self._open_at_start(0)
            set_rng_states(place.before_batch.get(0, {}))
            found = self._load_up_to_place(batches, first)
        if self._worst(self._match(found)) < Match.EXACT:
            return None
        self._passes.attributes.write(place.now.own, all_numbers=True)
        return found

    def _by_replay(self, seed: int | None, accept_changes: bool) -> Found:
        """Load the epoch's earlier batches again, and check them."""
        place, attributes = self._place, self._passes.attributes
        start = self.start
        from_start = partial(self._open_at_start, place.skipped_samples)
        # A generator or an iterator can be read only once.
        can_reopen = not isinstance(self._loader, Iterator) and place.earlier == []
        found = self._load_up_to_place(from_start(all_numbers=not can_reopen), 0)
        match = self._worst(self._match(found))
        if match < Match.EXACT and not (
            accept_changes or self._on_all_ranks(place.earlier is not None)
        ):
            raise RestoreError(TOO_MANY_EPOCHS)
        may_matter = can_reopen and match < Match.EXACT and start.own.has_other_numbers
        if not self._on_all_ranks(not may_matter):
            found = self._load_up_to_place(from_start(all_numbers=True), 0)
            match = self._worst(self._match(found))

        # The replay has set every number that the loader sets. Training set those that differ.
        was_steered = attributes.read().numbers != place.now.own.numbers
        is_excused = accept_changes or (was_steered and loaders.is_indexed(self._loader))
        if match == Match.NONE and not self._on_all_ranks(is_excused):
            is_repeatable = not can_reopen or self._is_repeatable(found, from_start, 0)
            same_seed = seed is not None and seed == place.seed
            self._ranks.run_on_all(partial(self._judge_mismatch, is_repeatable, same_seed))
            if can_reopen:
                found = self._load_up_to_place(from_start(), 0)
        attributes.write(place.now.own, all_numbers=True)
        return found

    def _judge_mismatch(self, is_repeatable: bool, same_seed: bool) -> None:
        """Refuse data that is not the checkpoint's, unless the script never meant it to be."""
        if not is_repeatable:
            if loaders.has_known_order(self._loader):
                # The order is right. Only the augmentation draws from a source that has no seed.
                return
            raise RestoreError(
                "The loader gives other batches each time that it is read, so a resume would "
                f"repeat some samples and skip others. Seed its shuffle. {_TO_GO_ON}"
            )
        is_stream = hasattr(self._loader, "dataset") and not loaders.is_indexed(self._loader)
        problem = (
            f"The first {self._place.taken:,} batches of this epoch are not those that the "
            "checkpoint was trained on"
        )
        if same_seed or is_stream:
            raise RestoreError(
                f"{problem}. Give the same data, in the same order and with as many workers, or "
                f"give a new folder for a new experiment. {_TO_GO_ON}"
            )
        self._log.once(
            Finding(
                code="data_changed",
                message=f"{problem}. A script that makes or splits its data with no seed does "
                "that. Training goes on at the same count of samples. Seed what makes the data.",
            )
        )

    def _by_count_of_samples(self, accept_changes: bool) -> Found:
        """Go on after as many samples as were used, with another batch size or world size."""
        place, loader = self._place, self._loader
        samples = place.skipped_samples + (place.taken - place.unused) * place.global_batch_size
        if loaders.batcher(loader):
            batches = self._open_at_start(samples)
            return Found(batches, 0, skipped_samples=samples, is_same_batching=False)
        count, rest = divmod(samples, self._passes.global_batch_size)
        if samples and not accept_changes and not loaders.is_indexed(loader):
            self._refuse_another_share_of_a_stream(rest)
        batches = self._open_at_start(0)
        taken = sum(next(batches, END) is not END for _ in range(count))
        return Found(batches, taken, is_same_batching=False)

    def _refuse_another_share_of_a_stream(self, rest: int) -> None:
        loader = self._loader
        if self._is_resized and not loaders.is_one_stream_for_all_ranks(loader):
            reason, remedy = "the ranks now share it out differently", "number of ranks"
        elif loaders.worker_count(loader) > 1:
            reason, remedy = "its workers now take turns at other samples", "batch size"
        elif rest:
            reason, remedy = "the saved place lies inside a batch of the new size", "batch size"
        else:
            return
        raise RestoreError(
            f"The data is a stream, and {reason}, so a resume would repeat some samples or skip "
            f"others. Finish this epoch with the same {remedy}. {_TO_GO_ON}"
        )

    def _open_at_start(self, skipped_samples: int, *, all_numbers: bool = False) -> Iterator[Any]:
        place = self._place
        return self._passes.open_at_start(
            self.start,
            None if place.is_first_epoch else place.first_epoch or Bookmark(),
            skipped_samples=skipped_samples,
            all_numbers=all_numbers,
        )

    def _load_up_to_place(self, batches: Iterator[Any], first: int) -> Found:
        """Load and drop batches, with the generators as they were for each."""
        place = self._place
        found = Found(batches, first)
        unused: deque[Any] = deque(maxlen=place.unused)
        for number in range(first, place.taken):
            if number in place.before_batch:
                set_rng_states(place.before_batch[number])
            if (batch := next(batches, END)) is END:
                break
            found.taken += 1
            unused.append(batch)
            if number == first:
                found.first_digests = field_digests(batch)
            if number in place.digests:
                found.digests[number] = field_digests(batch)
        found.unused, found.after_last_draw = list(unused), RandomStates()
        return found

    def _is_repeatable(self, found: Found, reopen: Callable[[], Iterator[Any]], first: int) -> bool:
        """Tell whether a second pass from the same point begins as the first did."""
        batches = reopen()
        set_rng_states(self._place.before_batch.get(first, {}))
        return self._on_all_ranks(field_digests(next(batches, END)) == found.first_digests)

    def _match(self, found: Found) -> Match:
        saved = self._place.digests
        if found.taken < self._place.taken:
            return Match.NONE if saved else Match.EXACT
        numbers = sorted(saved)
        if loaders.looks_ahead(self._loader) and numbers and numbers[0] > 0:
            # These two were loaded before the first generators that were kept.
            numbers = numbers[2:]
        then = list(zip(*(saved[number] for number in numbers), strict=False))
        now = list(zip(*(found.digests[number] for number in numbers), strict=False))
        if then == now:
            return Match.EXACT
        pairs = zip(then, now, strict=False)
        if any(before == after and len(set(before)) > 1 for before, after in pairs):
            return Match.SAME_SAMPLES
        return Match.NONE

    def _worst(self, match: Match) -> Match:
        return self._ranks.gather_and_broadcast(lambda: match, lambda matches: min(matches))

    def _on_all_ranks(self, holds: bool) -> bool:
        return self._ranks.gather_and_broadcast(lambda: holds, all)
