"""On another world size, make sure that each weight has one right value, and a place to go.

A weight that only some ranks held, as in a pipeline or ZeRO, is placed by its name. One that ranks
held in several versions under one name, as in a model that is split by hand, cannot be placed:
nothing says how the versions fit together, or which of them a new rank should have.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from checkpace._core.errors import InputError
from checkpace._core.wording import counted, listing
from checkpace._store.hashing import hash_on_host
from checkpace._store.loading import Loader
from checkpace._store.manifest import Record
from checkpace._store.ranks import Ranks
from checkpace._store.source import Source
from checkpace._store.state import weights
from checkpace._store.state.binding import Binding
from checkpace._store.state.holdings import Holdings, SavedTensor
from checkpace._store.state.tensors import bits_dtype

_MOST_NAMED = 4


def gather_holdings(ranks: Ranks, source: Source, first: Record) -> Holdings:
    """Read what every rank that saved held. Each rank here reads a share of their records."""
    manifest = source.manifest

    def read_share() -> Holdings:
        holdings = Holdings.of(0, first, manifest.tensors)
        if manifest.differed or holdings.has_personal_weights:
            start = manifest.world_size * ranks.rank // ranks.size
            end = manifest.world_size * (ranks.rank + 1) // ranks.size
            for rank in range(max(start, 1), end):
                holdings.absorb(Holdings.of(rank, source.record(rank), manifest.tensors))
        return holdings

    def join(shares: list[Holdings]) -> Holdings:
        for share in shares[1:]:
            shares[0].absorb(share)
        return shares[0]

    return ranks.decide(read_share, join)


def really_differ(source: Source, keys: Collection[str]) -> bool:
    """Compare stored versions by their bytes.

    Equal tensors are stored apart if they were kept for each rank, were on different kinds of
    device, or were DTensors on different sub-meshes that an earlier release saved.
    """
    table = source.manifest.tensors
    if len({(table[key].dtype, table[key].shape) for key in keys}) > 1:
        return True
    hashes = set()
    for key in keys:
        tensor = torch.empty(
            table[key].shape, dtype=bits_dtype(table[key].item_bytes), device="cpu"
        )
        Loader(source, [(key, tensor)]).load(others_read=False)
        hashes.add(hash_on_host(tensor))
        if len(hashes) > 1:
            return True
    return False


@dataclass
class Resizing:
    """Every rank takes these steps together, after matching and before the state is changed."""

    ranks: Ranks
    source: Source
    holdings: Holdings
    binding: Binding
    state: Mapping[str, Any]
    skip: Collection[str]

    def __post_init__(self) -> None:
        self.parts_held = self._on_any_rank(self.state)
        """The parts that some rank restores."""
        self._filled = self._on_any_rank(slot.key for slot in self.binding.slots.all)
        self._skipped: set[str] = self.ranks.decide(
            lambda: set(self.skip), lambda skips: skips[0].intersection(*skips)
        )
        self._wanted = [
            tensor
            for tensor in self.holdings.tensors.values()
            if tensor.spot.path[0] in self.parts_held
            and not any(is_under(tensor.name, name) for name in self._skipped)
        ]

    def refuse_weights_that_differed(self) -> None:
        suspects = self._weights([t for t in self._wanted if len(t.keys) > 1])
        mine = suspects[self.ranks.rank :: self.ranks.size]
        # One difference settles it, and reading every version of every weight would take long.
        differ = self.ranks.decide(
            lambda: any(really_differ(self.source, tensor.keys) for tensor in mine), any
        )
        if differ:
            raise self._refusal(
                [tensor.name for tensor in suspects],
                "held different values for {}, and nothing says which of them a rank here should "
                "have",
            )

    def refuse_weights_left_over(self) -> None:
        left = self._weights([t for t in self._wanted if self._filled.isdisjoint(t.keys)])
        names = [tensor.name for tensor in left]
        names += sorted(self._on_any_rank(self.binding.weights_left_alone))
        if names:
            raise self._refusal(
                names, "kept weights of their own in {}, which no rank here would get"
            )

    def parts_from_one_rank(self) -> list[str]:
        """Name the parts in which the ranks' own values were not all placed."""
        placed = {*self.holdings.parts} - (self.holdings.common or set())
        placed |= {name for name, module in self.holdings.modules.items() if module.split}
        placed |= {name for name, optimizer in self.holdings.optimizers.items() if optimizer.split}
        placed -= {t.spot.path[0] for t in self._wanted if len(t.keys) > 1}
        restored = self.parts_held - self._skipped
        return [part for part in self.source.manifest.differed if part in restored - placed]

    def _weights(self, candidates: Sequence[SavedTensor]) -> list[SavedTensor]:
        """Choose the weights among them, alike on every rank."""
        candidates = [tensor for tensor in candidates if not weights.is_batch_norm(tensor)]
        if not candidates:
            return []
        slots = self.binding.slots.all
        current = {slot.key: slot.current for slot in slots if slot.current is not None}
        roles = self.ranks.decide(
            lambda: weights.roles_of(current),
            lambda found: {key: role for mine in found for key, role in mine.items()},
        )
        beside_a_model = weights.has_a_model(self.holdings, roles)
        chosen = []
        for tensor in candidates:
            role = next((roles[key] for key in tensor.keys if key in roles), None)
            if weights.is_weight(tensor, role, beside_a_model=beside_a_model):
                chosen.append(tensor)
        return chosen

    def _on_any_rank(self, names: Iterable[str]) -> set[str]:
        return self.ranks.decide(lambda: set(names), lambda sets: set[str]().union(*sets))

    def _refusal(self, names: list[str], problem: str) -> InputError:
        then = counted(self.source.manifest.world_size, "rank")
        parts = [part for part in self.holdings.parts if any(is_under(n, part) for n in names)]
        skip = sorted({*parts, *self._skipped})
        named = listing(dict.fromkeys(names), _MOST_NAMED)
        return InputError(
            f"it was saved by {then} and this job has {self.ranks.size:,}. Those ranks "
            f"{problem.format(named)}. Launch on {then} again. To change the world size, first "
            "save from there with such weights as DTensors, or under names that no two ranks "
            f"share. To go on without them, pass skip={skip!r}"
        )


def is_under(name: str, path: str) -> bool:
    return name == path or name.startswith(f"{path}.")
