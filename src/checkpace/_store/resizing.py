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
from checkpace._distributed.ranks import Ranks
from checkpace._store.hashing import hash_on_host
from checkpace._store.loading import TensorLoader
from checkpace._store.manifest import RankRecord
from checkpace._store.reader import CheckpointReader
from checkpace._store.state import weights
from checkpace._store.state.inventory import Inventory, SavedTensor
from checkpace._store.state.matching import StateMatch
from checkpace._store.state.modules import is_under
from checkpace._store.state.tensors import bits_dtype

_MAX_NAMED = 4


def gather_inventory(ranks: Ranks, reader: CheckpointReader, first: RankRecord) -> Inventory:
    """Read what every rank that saved held. Each rank here reads a share of their records."""
    manifest = reader.manifest

    def read_share() -> Inventory:
        inventory = Inventory.of(0, first, manifest.tensors)
        # If the ranks held the same, rank 0's record says it all.
        if manifest.differed or inventory.has_per_rank_weights:
            start = manifest.world_size * ranks.rank // ranks.size
            end = manifest.world_size * (ranks.rank + 1) // ranks.size
            for rank in range(max(start, 1), end):
                inventory.merge(Inventory.of(rank, reader.record(rank), manifest.tensors))
        return inventory

    def join(shares: list[Inventory]) -> Inventory:
        for share in shares[1:]:
            shares[0].merge(share)
        return shares[0]

    return ranks.reduce(read_share, join)


def really_differ(reader: CheckpointReader, keys: Collection[str]) -> bool:
    """Compare stored versions by their bytes.

    Equal tensors are stored apart if they were kept for each rank, were on different kinds of
    device, or were DTensors on different sub-meshes that an earlier release saved.
    """
    table = reader.manifest.tensors
    if len({(table[key].dtype, table[key].shape) for key in keys}) > 1:
        return True
    hashes = set()
    for key in keys:
        tensor = torch.empty(
            table[key].shape, dtype=bits_dtype(table[key].item_bytes), device="cpu"
        )
        TensorLoader(reader, [(key, tensor)]).load()
        hashes.add(hash_on_host(tensor))
        if len(hashes) > 1:
            return True
    return False


@dataclass
class ResizeCheck:
    """Checks a match that was made on another world size, before the state is changed.

    Every rank makes one, and calls its methods, together.
    """

    ranks: Ranks
    reader: CheckpointReader
    inventory: Inventory
    match: StateMatch
    state: Mapping[str, Any]
    skip: Collection[str]

    def __post_init__(self) -> None:
        self.parts_held = self._on_any_rank(self.state)
        """The parts that some rank restores."""
        self._keys_read = self._on_any_rank(target.key for target in self.match.destinations.all)
        # A weight may be dropped only if every rank skips it.
        self._skipped: set[str] = self.ranks.reduce(
            lambda: set(self.skip), lambda skips: skips[0].intersection(*skips)
        )
        self._wanted = [
            tensor
            for tensor in self.inventory.tensors.values()
            if tensor.position.path[0] in self.parts_held
            and not any(is_under(tensor.name, name) for name in self._skipped)
        ]

    def refuse_weights_that_differed(self) -> None:
        """Raise if the saving ranks held different values for a weight under one name."""
        suspects = self._weights([tensor for tensor in self._wanted if len(tensor.keys) > 1])
        mine = suspects[self.ranks.rank :: self.ranks.size]
        # One difference settles it, and reading every version of every weight would take long.
        differ = self.ranks.gather_and_broadcast(
            lambda: any(really_differ(self.reader, tensor.keys) for tensor in mine), any
        )
        if differ:
            raise self._refusal(
                [tensor.name for tensor in suspects],
                "held different values for {}, and nothing says which of them a rank here should "
                "have",
            )

    def refuse_weights_left_over(self) -> None:
        """Raise if a saved weight would be restored on no rank."""
        left = self._weights(
            [tensor for tensor in self._wanted if self._keys_read.isdisjoint(tensor.keys)]
        )
        names = [tensor.name for tensor in left]
        names += sorted(self._on_any_rank(self.match.weights_left_alone))
        if names:
            raise self._refusal(
                names, "kept weights of their own in {}, which no rank here would get"
            )

    def parts_from_one_rank(self) -> list[str]:
        """Name the parts that differed between ranks, and of which only rank 0's is restored."""
        placed = self.inventory.parts.keys() - self.inventory.common
        placed |= {name for name, module in self.inventory.modules.items() if module.split}
        placed |= {name for name, optimizer in self.inventory.optimizers.items() if optimizer.split}
        placed -= {tensor.position.path[0] for tensor in self._wanted if len(tensor.keys) > 1}
        restored = self.parts_held - self._skipped
        return [part for part in self.reader.manifest.differed if part in restored - placed]

    def _weights(self, candidates: Sequence[SavedTensor]) -> list[SavedTensor]:
        """Pick out the candidates that are weights. Every rank gets the same answer."""
        candidates = [tensor for tensor in candidates if not weights.is_batch_norm(tensor)]
        if not candidates:
            return []
        current = {
            target.key: target.current
            for target in self.match.destinations.all
            if target.current is not None
        }
        roles = self.ranks.reduce(
            lambda: weights.roles_of(current),
            lambda found: {key: role for mine in found for key, role in mine.items()},
        )
        beside_a_model = weights.has_a_model(self.inventory, roles)
        chosen = []
        for tensor in candidates:
            role = next((roles[key] for key in tensor.keys if key in roles), None)
            if weights.is_weight(tensor, role, beside_a_model=beside_a_model):
                chosen.append(tensor)
        return chosen

    def _on_any_rank(self, names: Iterable[str]) -> set[str]:
        """Return the union of every rank's names."""
        return self.ranks.reduce(lambda: set(names), lambda sets: set[str]().union(*sets))

    def _refusal(self, names: list[str], problem: str) -> InputError:
        then = counted(self.reader.manifest.world_size, "rank")
        parts = [
            part for part in self.inventory.parts if any(is_under(name, part) for name in names)
        ]
        skip = sorted({*parts, *self._skipped})
        named = listing(dict.fromkeys(names), _MAX_NAMED)
        return InputError(
            f"it was saved by {then} and this job has {self.ranks.size:,}. Those ranks "
            f"{problem.format(named)}. Launch on {then} again. To change the world size, first "
            "save from there with such weights as DTensors, or under names that no two ranks "
            f"share. To go on without them, pass skip={skip!r}"
        )
