"""Whether a Store's saves go on with the run in its location, and from where."""

import weakref
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from checkpace._checkpoints import divergence
from checkpace._checkpoints.layout import Provenance
from checkpace._checkpoints.lineage import Lineage, Settings, SettingsFrom, changed_settings
from checkpace._checkpoints.order import Name, Order
from checkpace._checkpoints.writer import Writer
from checkpace._core.findings import Finding, FindingLog
from checkpace._distributed.ranks import Ranks
from checkpace._store.restoring import Restored
from checkpace._store.settings import ScriptSettings, shape_settings
from checkpace._store.state import tensors
from checkpace._store.watching import first_weight, scan_live


class _Trained(NamedTuple):
    """A model that is alive in this process, and the run that its weights belong to."""

    memory: "weakref.ref[Any]"
    lineage: Lineage
    step: int


_TRAINED: dict[str, _Trained] = {}
"""By location. With it, a script that opens a new Store for each save still has one run."""


def remember_restore(url: str, state: Mapping[str, Any], restored: Restored) -> None:
    """Note a read-only Store's restore, after which another Store may go on saving this state."""
    if (memory := _memory_of(state)) is not None and not (
        url in _TRAINED and _TRAINED[url].memory()
    ):
        lineage = Lineage(url, None)
        lineage.resume(restored.name.step, restored.provenance)
        _TRAINED[url] = _Trained(weakref.ref(memory), lineage, restored.name.step)


def _memory_of(state: Mapping[str, Any]) -> Any:
    """Give the memory of a state's first weight, which tells one live model from another."""
    weight = first_weight(state)
    return None if weight is None else tensors.local(weight).untyped_storage()


class Continuity:
    """Every rank makes these calls together, apart from those that say otherwise."""

    def __init__(
        self, ranks: Ranks, url: str, settings_from: SettingsFrom | None, log: FindingLog
    ) -> None:
        self.lineage = Lineage(url, settings_from)
        self._ranks, self._url, self._log = ranks, url, log
        self._script: ScriptSettings | None = None
        self._asked: Settings = {}
        """What the restore under way compares. It is empty once training has begun."""
        self._looked = False
        self._memory: weakref.ref[Any] | None = None
        """That of the state which is being trained."""
        self._restored: Restored | None = None
        self._by_name = False
        self._saved_step: int | None = None
        self._must_look = False
        self._went_back: tuple[Order, int] | None = None
        """A rollback that is still to be recorded: its target, and the save that follows it."""

    def before_restore(self, state: Mapping[str, Any], skip: Collection[str]) -> None:
        """Note the script's settings, which the restore is about to replace."""
        self._asked = {}
        if self._saved_step is None and not (self._script and self._script.asked):
            self._script = ScriptSettings(state, may_reapply=self.lineage.settings_from == "script")
            self._asked = {
                name: value
                for name, value in self._script.asked.items()
                if not any(name.startswith((f"{part}.", f"{part}[")) for part in skip)
            }

    def check(self, recorded: Provenance) -> None:
        """Refuse a checkpoint of another run, on rank 0 alone."""
        self.lineage.compare(self._asked, recorded)

    def after_restore(
        self, state: Mapping[str, Any], restored: Restored | None, *, by_name: bool
    ) -> None:
        memory, trained = _memory_of(state), self._memory and self._memory()
        is_another = trained is not None and memory is not None and memory is not trained
        if self._ranks.run_on_rank_0(lambda: is_another and not self._asked):
            # It fills a teacher, or a model to evaluate, and training goes on as it was.
            return
        self._memory = None if memory is None else weakref.ref(memory)
        self._looked, self._restored, self._by_name = True, restored, by_name
        if self._saved_step is not None:
            return
        lineage, script = self.lineage, self._script
        assert script
        if restored:
            lineage.resume(restored.name.step, restored.provenance)
        if overruled := self._ranks.run_on_rank_0(lambda: lineage.ask(self._asked)):
            self._ranks.run_on_all(lambda: script.reapply(overruled))
        skipped = script.asked.keys() - self._asked.keys() if self._asked else ()
        lineage.record({name: script.asked[name] for name in skipped})
        lineage.record(shape_settings(state, self._ranks.size))
        if not lineage.knows_masks:
            found = self._ranks.reduce(lambda: scan_live(state, at_launch=True), divergence.worst)
            # To look at a diverged checkpoint is what a restore by name is for.
            lineage.begin_with(found, restored.name.step if restored and not by_name else None)

    def settings_now(self, state: Mapping[str, Any]) -> Settings:
        """Give the settings' values as a save begins. This is on the loop's thread, and alone."""
        if self._script is None:
            self._script = ScriptSettings(state)
            self._asked = self._script.asked | shape_settings(state, self._ranks.size)
        return self._script.now()

    def before_save(self, name: Name, state: Mapping[str, Any]) -> None:
        """Settle which line of checkpoints a save belongs to. It touches no storage."""
        first, restored = self._saved_step is None, self._restored
        if first and (memory := _memory_of(state)) is not None:
            self._memory = weakref.ref(memory)
        trained = _TRAINED.get(self._url)
        is_same = bool(trained and self._memory and trained.memory() is self._memory())
        if first and not self._looked and trained and is_same and name.step > trained.step:
            self.lineage = trained.lineage
        elif first and not restored:
            if not self._looked:
                self.lineage.record(self._asked)
            self._must_look = True
        elif restored and first and name.step < restored.name.step:
            # It counts its own steps, as a fine-tune of those weights does.
            self.lineage.start_anew()
        elif restored and self._by_name:
            self._went_back = (restored.name.order, name.order.sequence)
            self.lineage.last_good_step = restored.name.step
        self._restored, self._saved_step = None, name.step
        if self._memory and self._memory() is not None:
            _TRAINED[self._url] = _Trained(self._memory, self.lineage, name.step)

    def prepare(self, name: Name, writer: Writer) -> None:
        """Tell the location what `before_save` has settled. Rank 0 does so alone."""
        if self._must_look:
            self._start_beside(name, writer)
            self._must_look = False
        if self._went_back:
            writer.resume_by_name(*self._went_back)
            self._went_back = None

    def _start_beside(self, name: Name, writer: Writer) -> None:
        """Begin a new run with no restore, in a location that may hold another.

        To refuse would lose the work that is being saved, so both runs are kept.
        """
        newest = next((entry for entry in writer.layout.entries() if entry.is_good), None)
        if not (newest and newest.provenance):
            return
        if changed_settings(self.lineage.asked, newest.provenance):
            writer.stand_beside()
        self._log.add(
            Finding(
                code="not_resumed",
                message=f"Step {name.step} is saved with no restore, though {self._url} holds step "
                f"{newest.name.step}. It begins a new run, which a restore now takes, and which "
                "prunes none of the other's checkpoints. To go back: checkpace checkpoints "
                f"{self._url} --rollback {newest.name.step}",
            )
        )
