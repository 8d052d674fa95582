"""Pass a loader's batches on, and note what it would take to come to the same place again."""

import copy
import time
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from checkpace._core.digests import field_digests
from checkpace._core.errors import InputError, RestoreError
from checkpace._core.findings import FindingLog
from checkpace._distributed.ranks import Ranks
from checkpace._run.data import loaders, position
from checkpace._run.data.own_state import OwnState
from checkpace._run.data.passes import END, Passes
from checkpace._run.data.position import Bookmark, EarlierEpoch, Position
from checkpace._run.data.random_states import Encoded, RandomStates, leaving_rng_alone
from checkpace._run.data.search import TOO_MANY_EPOCHS, PlaceSearch
from checkpace._store.state.capture import Capture

_SAMPLE_BATCHES = 4
_BATCHES_BETWEEN_SAMPLES = 32
_CHEAP_S = 0.001
_TRAINING_PER_COST = 500
"""A sample that is not cheap waits until training has run for this many times its cost."""
_MOST_SHARED_DRAWS = 256
_RECENT_BATCHES = 4
_MOST_EARLIER_STATES = 512


@dataclass
class _Sample:
    """A few batches in a row, by whose digests a resume tells whether it has found its place."""

    first: int
    anchor: Bookmark | None = None
    state: Any = None
    """The loader's state_dict before the first of them."""
    digests: dict[int, list[str]] = field(default_factory=dict)
    before: dict[int, RandomStates] = field(default_factory=dict)
    cost_s: float = 0
    ended_at: float = 0


class DataPlace:
    """The place in one loader on one rank. Make it before the loader's first epoch.

    `seed` is PyTorch's seed at launch, if the script set it before it built its data.
    `accept_changes` lets a resume go on with data that is no longer the checkpoint's.
    """

    def __init__(
        self,
        loader: Any,
        ranks: Ranks,
        log: FindingLog | None = None,
        *,
        seed: int | None = None,
        accept_changes: bool = False,
    ) -> None:
        self.taken = 0
        """The number of batches that this epoch has given, those before a resume included."""
        self._loader, self._ranks, self._log = loader, ranks, log or FindingLog()
        self._seed, self._accept_changes = seed, accept_changes
        self._passes = Passes(loader, ranks.size)
        self._has_known_order = loaders.has_known_order(loader)
        self._may_draw = not (self._has_known_order and loaders.worker_count(loader))
        self._keeps_state = loaders.has_state(loader)
        self._has_only_its_state = loaders.has_only_its_state(loader)
        self._state_was_checked = False
        self._to_resume: Mapping[str, Any] | None = None
        self._first_epoch = self._passes.early_start
        self._start: Bookmark | None = None
        self._is_first_epoch = True
        self._earlier: list[EarlierEpoch] | None = []
        self._iterators_at_start: list[Iterator[Any]] = []
        self._has_lasting_iterator = False
        self._numbers_when_opened: dict[str, int | float] | None = None
        self._begin_notes()

    @property
    def is_in_epoch(self) -> bool:
        """Whether a resume from here would go on with this pass."""
        return self._start is not None

    @property
    def batches_behind(self) -> int:
        """How many of this epoch's batches are past, counted at the present batch size."""
        if not self._skipped_samples:
            return self.taken
        with loaders.skipping(self._loader, self._skipped_samples, self._ranks.size):
            left = len(self._loader)
        return len(self._loader) - left + self.taken

    def resume(self, saved: Mapping[str, Any]) -> None:
        """Make the next `open_epoch` go on from what `position` gave.

        On another world size, give every rank the position of rank 0. If that was taken between
        two epochs, the next `open_epoch` begins a new one.
        """
        self._to_resume = saved
        place, _, _ = position.decode(saved)
        if place.in_epoch or place.world_size not in (None, self._ranks.size):
            return
        self._load_earlier_epochs(place)
        # A sampler's set_epoch may build on its state, so that is put back now. If the caller has
        # already set the epoch, that stands.
        changed = self._passes.attributes.read(between_epochs=True)
        already_set = OwnState(numbers=changed.numbers, contents=changed.contents)
        if place.earlier:
            already_set = OwnState()
        self._first_epoch = place.first_epoch
        with leaving_rng_alone():
            self._passes.prepare(place.now, place.first_epoch or Bookmark(), all_numbers=True)
        self._passes.attributes.write(already_set)

    def open_epoch(self) -> Iterator[Any]:
        """Begin a pass over the loader, in place of `iter(loader)`. Call `set_epoch` before it.

        After `resume`, every rank must call this together. It may then take as long as loading the
        epoch's earlier batches does, and raises `RestoreError` if the place cannot be found. It
        leaves the process's generators as they were.
        """
        self._note_finished_epoch(self.taken)
        self._begin_notes()
        saved, self._to_resume = self._to_resume, None
        if saved is not None and (batches := self._go_back_to(saved)):
            return batches
        self._is_first_epoch = self._first_epoch is None and saved is None
        own = self._passes.attributes.read(between_epochs=True)
        self._start = Bookmark(0, RandomStates().encode(), own)
        self._start.inner_workers = self._passes.running_inner_workers()
        self._iterators_at_start = self._passes.attributes.iterators()
        self._start.shuffler = loaders.shuffler(self._loader)
        self._first_epoch = self._first_epoch or self._start
        if self._has_only_its_state:
            self._samples[0] = _Sample(0, Bookmark(), copy.deepcopy(self._loader_state()))
        batches = self._passes.open()
        self._numbers_when_opened = self._passes.attributes.read().numbers
        return self._pass_on(batches, [])

    def end_epoch(self) -> None:
        """Note that the rest of this pass will not be read, so that a resume begins the next."""
        self._note_finished_epoch(self.taken)

    def position(self, unused: int = 0) -> dict[str, Any]:
        """Describe this rank's place. The last `unused` batches have not been trained on yet.

        All is plain text and numbers, except the loader's own state_dicts under "states".
        """
        if self._to_resume is not None:
            return dict(self._to_resume)
        passes, start = self._passes, self._start
        place = Position(
            taken=self.taken if start else 0,
            global_batch_size=passes.global_batch_size,
            world_size=self._ranks.size,
            in_epoch=start is not None,
            seed=self._seed,
            first_epoch=self._first_epoch if passes.has_persistent_workers else None,
            is_first_epoch=self._is_first_epoch,
            now=Bookmark(self.taken, own=passes.attributes.read(between_epochs=start is None)),
            earlier=self._earlier if self._has_lasting_iterator else [],
        )
        if start is None:
            place.now.inner_workers = passes.running_inner_workers()
            passes.read_inner_workers(place.now, in_epoch=False)
            place.now.workers = passes.workers_at_end()
            return position.encode(place, None, None)

        if self.taken and not start.workers and not self._is_first_epoch:
            start.workers = passes.workers_at_start()
        passes.read_inner_workers(start, in_epoch=self.taken > 0)
        place.start, place.unused = start, unused + len(self._held)
        place.skipped_samples, place.shared_draws = self._skipped_samples, self._shared_draws
        sample = self._best_sample(place.unused)
        place.anchor, place.digests = sample.anchor, sample.digests
        before = sample.before | dict(self._recent)
        place.before_batch = self._before_batch | {
            number: states.encode() for number, states in before.items()
        }
        state = self._loader_state() if self.taken else None
        place.now.workers = passes.workers_after(self.taken)
        return position.encode(place, sample.state, state)

    def _note_finished_epoch(self, fetches: int) -> None:
        """Leave the open epoch, and remember it if an iterator may live on into the next."""
        start, self._start = self._start, None
        if start is None or self._earlier is None or self._keeps_state:
            return
        if not self._passes.attributes.iterators():
            return
        self._earlier.append(EarlierEpoch(start, fetches, self._before_batch))
        if sum(1 + len(epoch.before_batch) for epoch in self._earlier) > _MOST_EARLIER_STATES:
            self._earlier = None

    def _load_earlier_epochs(self, place: Position) -> None:
        """Bring an iterator that outlives the epochs to where it was as the saved one began."""
        self._earlier, self._has_lasting_iterator = place.earlier, place.earlier != []
        is_resized = place.world_size not in (None, self._ranks.size)
        is_rebatched = place.global_batch_size != self._passes.global_batch_size
        if self._accept_changes or is_resized or is_rebatched:
            return
        # Within an epoch, the search can tell by the batches whether the earlier ones matter.
        if place.earlier is None and not place.in_epoch:
            raise RestoreError(TOO_MANY_EPOCHS)
        with leaving_rng_alone():
            self._passes.load_again(place.earlier or [])

    def _begin_notes(self) -> None:
        self._numbers_when_opened = None
        self.taken = self._skipped_samples = 0
        self._samples: deque[_Sample] = deque([_Sample(0)], maxlen=3)
        self._before_batch: dict[int, Encoded] = {}
        self._recent: deque[tuple[int, RandomStates]] = deque(maxlen=_RECENT_BATCHES)
        self._shared_draws: list[int] = []
        self._after_last_draw: RandomStates | None = None
        self._held: deque[Any] = deque()

    def _go_back_to(self, saved: Mapping[str, Any]) -> Iterator[Any] | None:
        """Return the rest of the saved epoch, or None if a new one is to begin."""
        place, anchor_state, state = position.decode(saved)
        if not place.in_epoch:
            return None
        self._load_earlier_epochs(place)
        self._iterators_at_start = self._passes.attributes.iterators()
        search = PlaceSearch(self._passes, self._ranks, self._log, place, anchor_state, state)
        self._first_epoch, self._is_first_epoch = place.first_epoch, place.is_first_epoch
        with leaving_rng_alone():
            found = search.find(seed=self._seed, accept_changes=self._accept_changes)
            self._after_last_draw = found.after_last_draw
        self._start = search.start
        self._first_epoch = self._first_epoch or self._start
        self.taken, self._skipped_samples = found.taken, found.skipped_samples
        self._samples = deque([_Sample(self.taken)], maxlen=3)
        if found.has_jumped and not found.digests:
            # What comes now may differ from what loading the epoch again would give.
            self._samples[0].anchor, self._samples[0].state = place.now, state
        if found.is_same_batching:
            # A save may come before a new sample is complete, and must then pass this one on.
            self._before_batch, self._shared_draws = place.before_batch, place.shared_draws
            if found.digests:
                first = min(found.digests)
                self._samples.appendleft(_Sample(first, place.anchor, anchor_state, found.digests))
        return self._pass_on(found.batches, found.unused)

    def _pass_on(self, batches: Iterator[Any], held: list[Any]) -> Iterator[Any]:
        self._held.extend(held)

        def generate() -> Iterator[Any]:
            while self._held:
                yield self._held.popleft()
            while (batch := self._fetch(batches)) is not END:
                yield batch
            # Such a loader's state is checked by loading the last batches again, so it stays here.
            if not self._has_only_its_state:
                self._note_finished_epoch(self.taken + 1)

        return generate()

    def _fetch(self, batches: Iterator[Any]) -> Any:
        """Take the next batch, or END, and make the notes about it."""
        if self._start and self._numbers_when_opened is not None:
            # Lightning opens a new loader before it calls `set_epoch` and the epoch's first hooks.
            numbers = self._passes.attributes.read().numbers
            self._start.set_late = dict(numbers.items() - self._numbers_when_opened.items())
            self._numbers_when_opened = None
        number, sample = self.taken, self._current_sample()
        if not self._may_draw:
            batch = next(batches, END)
        else:
            before = RandomStates()
            if self._has_known_order:
                batch = next(batches, END)
            else:
                batch, before = self._fetch_from_stream(batches, before)
            self._recent.append((number, before))
            if number == 0:
                # Many samplers draw their order for the first batch, and not when they are opened.
                self._before_batch[0] = before.encode()
            elif sample:
                sample.before[number] = before
        if self._iterators_at_start:
            before_epoch = set(map(id, self._iterators_at_start))
            held = self._passes.attributes.iterators()
            self._has_lasting_iterator |= any(id(iterator) in before_epoch for iterator in held)
            self._iterators_at_start = []
        if batch is END:
            return END
        self.taken += 1
        if sample:
            began = time.perf_counter()
            sample.digests[number] = field_digests(batch)
            sample.ended_at = time.perf_counter()
            sample.cost_s = max(sample.cost_s, sample.ended_at - began)
        return batch

    def _fetch_from_stream(
        self, batches: Iterator[Any], before: RandomStates
    ) -> tuple[Any, RandomStates]:
        """Take a batch from a loader whose order may depend on every number that it draws.

        If training draws from the same generator between batches, loading the epoch again would
        shuffle it differently. So those states are kept. Once there are too many of them, the
        loader goes on from its own last draw instead, as if training had drawn nothing.
        """
        last, trainings = self._after_last_draw, before
        moved = before.differences(last) if last else []
        stands_apart = len(self._shared_draws) >= _MOST_SHARED_DRAWS
        if last and moved and stands_apart:
            last.put_back(moved)
            before = last
        batch = next(batches, END)
        after = RandomStates()
        drawn = after.differences(before)
        if stands_apart:
            trainings.put_back(moved)
        elif shared := [name for name in drawn if name in moved]:
            self._before_batch[self.taken] = before.encode(shared)
            self._shared_draws.append(self.taken)
        self._after_last_draw = last.updated(after, drawn) if last else after
        return batch, before

    def _current_sample(self) -> _Sample | None:
        """Return the sample that the next batch belongs to, and begin one if it is time."""
        sample = self._samples[-1]
        if len(sample.digests) < _SAMPLE_BATCHES:
            return sample
        needs_anchor = self._keeps_state and sample.anchor is None
        if not needs_anchor and self.taken < sample.first + _BATCHES_BETWEEN_SAMPLES:
            return None
        began = time.perf_counter()
        is_too_soon = began - sample.ended_at < _TRAINING_PER_COST * sample.cost_s
        if not needs_anchor and sample.cost_s > _CHEAP_S and is_too_soon:
            return None
        sample = _Sample(self.taken, state=copy.deepcopy(self._loader_state()))
        if sample.state is not None:
            own, workers = self._passes.attributes.generators(), self._passes.workers_after
            sample.anchor = Bookmark(self.taken, own=own, workers=workers(self.taken))
        sample.cost_s = time.perf_counter() - began
        self._samples.append(sample)
        return sample

    def _best_sample(self, unused: int) -> _Sample:
        """Choose the last complete sample. Its anchor must come before any unused batch."""
        complete = [sample for sample in self._samples if len(sample.digests) == _SAMPLE_BATCHES]
        for sample in reversed(complete):
            if sample.first <= self.taken - unused:
                return sample
        oldest = self._samples[0]
        if oldest.first <= self.taken - unused:
            return oldest
        return _Sample(oldest.first, digests=oldest.digests, before=oldest.before)

    def _loader_state(self) -> Any:
        """Take the loader's state_dict, or None if it has none that can be saved."""
        if not self._keeps_state or self._skipped_samples:
            return None
        state = self._loader.state_dict()
        if not self._state_was_checked:
            self._state_was_checked = True
            try:
                Capture({"loader": state})
            except InputError:
                # Loading the epoch again finds the place without it.
                self._keeps_state, state = False, None
        return state
