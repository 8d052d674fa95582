"""Match the saved states of modules, optimizers and other objects with the running ones."""

from typing import Any

import msgspec
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from checkpace._store.per_rank import PerRank
from checkpace._store.state import (
    containers,
    holders,
    modules,
    optimizers,
    tensors,
)
from checkpace._store.state.binder import STATEFUL, Binder, Make, Place, changed_kind, tag_of
from checkpace._store.state.holders import is_loader
from checkpace._store.state.modules import Path, dotted
from checkpace._store.state.slots import fits


class Binding(Binder):
    def _inside(self, owner: Any, path: Path) -> Place:
        """Modules and optimizers are too large to hold twice. Other tensors are not ours to fill:
        they may be shared, or be used by load_state_dict."""
        held = [each for each in holders.held_by(owner) if id(each) not in self._direct]
        fillable = {
            tensors.identity(tensor): isinstance(tensor, nn.Parameter)
            for part in held
            for tensor in holders.tensors_of(part)
        }
        wrapped = [each for each in held if isinstance(each, Optimizer)]
        trained = (each for part in wrapped for each in optimizers.parameters(part))
        sharded = {(p.shape, p.placements): p for p in trained if isinstance(p, DTensor)}
        return Place(path, True, None, fillable, list(sharded.values()))

    def _stateful(self, node: Any, owner: Any, place: Place) -> Make:
        if not isinstance(node, dict) or node["$"] not in (*STATEFUL, "dict", "ordered_dict"):
            raise changed_kind(owner, node)
        # A state_dict that was saved in the object's place loads too.
        facts, node = (node, node["value"]) if node["$"] in STATEFUL else ({}, node)
        # Asking a loader for its state would start its workers.
        if is_loader(owner) and not self._needs_template(node, place.path):
            restored = self._bind(node, None, Place(place.path, owned=True))
            return lambda: owner.load_state_dict(restored())
        before = owner.state_dict()
        if isinstance(owner, nn.Module):
            return self._module(node, owner, before, place)
        inner = self._inside(owner, place.path)
        if facts.get("$") == "optimizer":
            return self._optimizer(facts, owner, before, inner._replace(sharded=()))
        if facts.get("class", type(owner).__name__) != type(owner).__name__:
            pieces = containers.split(before)
            if pieces and pieces.by_key().keys() != self._open(node, inner)[1].keys():
                raise changed_kind(owner, facts)
        restored = self._bind(node, before, inner)
        return lambda: owner.load_state_dict(restored())

    def _can_place(self, current: Any, place: Place) -> bool:
        owner = current.value if isinstance(current, PerRank) else current
        return self._share_of_optimizer(owner, place) is not None

    def _share_of_optimizer(self, owner: Any, place: Place) -> dict[str, Any] | None:
        """Gather this rank's parameters' state from the ranks that had divided it among them."""
        if not self._resized or not isinstance(owner, Optimizer):
            return None
        saved = self._resized.holdings.optimizers.get(dotted(place.path))
        return saved.node_for(optimizers.labels(owner, self._names)) if saved else None

    def _needs_template(self, node: Any, path: Path) -> bool:
        skips_inside = any(name.startswith(f"{dotted(path)}.") for name in self._skip)
        return skips_inside or b'{"$":"code"}' in msgspec.json.encode(node)

    def _module(self, node: Any, module: nn.Module, before: Any, place: Place) -> Make:
        plain = modules.plain_names(module)
        saved = self._open(node, place)[1]
        current = {plain(key): item for key, item in before.items()}
        whole = self._resized.holdings.modules.get(dotted(place.path)) if self._resized else None
        if whole and whole.split:
            # Each rank takes its own layers. That none is left over is checked across the ranks.
            saved = {key: item for key, item in whole.entries.items() if key in current}
        # Extra state is the module's own business, and must not be changed behind its back.
        extra = {
            plain(key)
            for key, item in before.items()
            if plain(key) in saved and self._is_extra(module, key, item, saved[plain(key)])
        }
        makes: dict[Any, Make] = {}
        for owned in (False, True):
            makes |= self._children(
                {key: item for key, item in saved.items() if (key in extra) == owned},
                {key: item for key, item in current.items() if (key in extra) == owned},
                Place(place.path, owned),
                strict=True,
            )
        return lambda: modules.load(module, before, {key: makes[plain(key)]() for key in before})

    def _is_extra(self, module: nn.Module, key: str, item: Any, node: Any) -> bool:
        if not tensors.is_dense(item) or key.endswith("_extra_state"):
            return True
        if tag_of(node) != "tensor" or nn.parameter.is_lazy(item):
            return False
        stored = self.slots.table[self._record.renamed.get(node["key"], node["key"])]
        return not fits(item, stored) and modules.reshapes_itself(module, key)

    def _optimizer(self, facts: Any, optimizer: Any, before: Any, place: Place) -> Make:
        if not optimizers.is_standard(optimizer, before):
            raise changed_kind(optimizer, facts)
        facts = self._share_of_optimizer(optimizer, place) or facts
        same_class = facts["class"] == type(optimizer).__name__
        if not same_class and facts["settings"] != sorted(optimizer.defaults):
            raise changed_kind(optimizer, facts)
        order = optimizers.saved_labels(optimizer, self._names, facts)
        for label, parameter in zip(order, optimizers.parameters(optimizer), strict=True):
            self._parameters[(*place.path, "state", label)] = parameter
        before = optimizers.relabelled(before, dict(enumerate(order)))
        restored = self._bind(facts["value"], before, place)
        return lambda: optimizers.load(optimizer, restored(), order)
