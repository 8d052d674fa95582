"""Choose what a Store's restore takes of the unlisted state, and where its tensors go."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from checkpace._store.manifest import Manifest, RankRecord
from checkpace._store.state import plain, unlisted
from checkpace._store.state.destinations import Destination, Destinations, fits
from checkpace._store.state.leaves import UnsupportedValue
from checkpace._store.state.modules import is_under
from checkpace._store.state.unlisted import Unlisted

_BY_NAME = ("changed", "constants", "entries")
"""The sections of an owner's record that have an item for each attribute."""


class UnlistedMatch:
    """One rank's unlisted state, less what is skipped or cannot be used on this world size."""

    def __init__(
        self,
        state: Mapping[str, Any],
        manifest: Manifest,
        record: RankRecord,
        skip: Collection[str],
        *,
        resized: bool,
    ) -> None:
        self.saved = Unlisted(owners={}, tensors={})
        """Its tensors are there once `collect` has been called."""
        self.skipped: set[str] = set()
        """The names in `skip` that name something here."""
        self._state, self._manifest, self._record, self._skip = state, manifest, record, skip
        self._resized = resized
        self._nodes: Mapping[str, Any] = record.unlisted.get("tensors", {})
        self._destinations: dict[str, Destination] = {}
        self._differed: set[str] = set()
        """On another world size, the keys of the tensors that were not alike on the ranks."""
        if resized:
            self._differed = {key.partition("@")[0] for key in manifest.tensors if "@" in key}
        optimizers = [
            name
            for name, node in record.state.items()
            if isinstance(node, dict) and node["$"] == "optimizer"
        ]
        # Without its optimizer it is a fine-tune or an evaluation, which freezes what it likes.
        self._is_resume = all(name in state and name not in skip for name in optimizers)
        for path, owner in record.unlisted.get("owners", {}).items():
            if kept := self._select(path, owner):
                self.saved["owners"][path] = kept

    def _select(self, path: str, owner: Mapping[str, Any]) -> dict[str, Any]:
        holder, is_held, _ = path.partition("#")
        if self._is_skipped(holder) or (is_held and any(is_under(n, holder) for n in self._skip)):
            # Master weights are the model's, and a first step would write stale ones over it.
            is_only_skip = set(self._skip) - {"rng"} == {path}
            return {"masters": owner["masters"]} if is_only_skip and "masters" in owner else {}
        kept = dict(owner)
        for section in kept.keys() & _BY_NAME:
            kept[section] = {
                name: entry
                for name, entry in owner[section].items()
                if not self._is_skipped(f"{path}.{name}") and self._applies(name, entry)
            }
        if "gradients" in kept:
            wanted = kept["gradients"] if self._is_resume else ()
            kept["gradients"] = [name for name in wanted if not self._is_skipped(name)]
        return kept

    def _is_skipped(self, name: str) -> bool:
        covering = {prefix for prefix in self._skip if is_under(name, prefix)}
        self.skipped |= covering
        return bool(covering)

    def _applies(self, name: str, entry: Mapping[str, Any]) -> bool:
        if name == "training" or name.endswith("requires_grad"):
            return self._is_resume
        if "key" in entry:
            return not self._had_versions(entry["key"])
        # Rank 0's generator would give every rank the same numbers.
        return not (self._resized and any(plain.nodes_in(entry.get("value"), "generator")))

    def _had_versions(self, name: str) -> bool:
        return self._nodes[name]["key"].partition("@")[0] in self._differed

    def add_to(self, destinations: Destinations) -> list[str]:
        """Give each tensor a destination, and return the problems."""
        masters, others = unlisted.running_tensors(self._state, self.saved)
        problems = []
        for path, owner in self.saved["owners"].items():
            names = [name for name in owner.get("masters", ()) if name in masters]
            if self._is_skipped(path) and not self._all_fit(owner["masters"], masters):
                names = []
            if any(map(self._had_versions, names)):
                problems.append(f"{path} trained other parameters on each of the ranks that saved")
            owner["masters"] = list(names)
            names += owner.get("gradients", ())
            names += [entry["key"] for entry in owner.get("constants", {}).values()]
            for entry in owner.get("changed", {}).values():
                names += [node["key"] for node in plain.nodes_in(entry["value"], "tensor")]
            for name in names:
                try:
                    self._add(destinations, name, masters.get(name), others.get(name))
                except UnsupportedValue as error:
                    problems.append(f"{name} {error}")
        return problems

    def _key_of(self, name: str) -> str:
        return self._record.stored_key(self._nodes[name]["key"])

    def _all_fit(self, names: list[str], masters: Mapping[str, Tensor]) -> bool:
        stored = self._manifest.tensors
        return all(
            name in masters and fits(masters[name], stored[self._key_of(name)]) for name in names
        )

    def _add(
        self, destinations: Destinations, name: str, master: Tensor | None, like: Tensor | None
    ) -> None:
        """Read a master weight in place, and anything else into new memory."""
        if name not in self._destinations:
            is_master = master is not None
            current = master if is_master else like
            destination = Destination(
                name, self._key_of(name), self._nodes[name], current, is_master, is_master, None
            )
            destinations.add(destination)
            self._destinations[name] = destination

    def collect(self) -> Unlisted:
        """Return what is to be restored, once the tensors have been read."""
        self.saved["tensors"] = {name: read.tensor for name, read in self._destinations.items()}
        return self.saved
