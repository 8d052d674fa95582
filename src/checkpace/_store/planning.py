"""Decide which rank writes which tensor, using PyTorch's distributed checkpoint (DCP) planner."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem

from checkpace._distributed.ranks import Ranks
from checkpace._store import replicas, shards
from checkpace._store.manifest import Chunk, StoredTensor
from checkpace._store.shards import Shard, ShardEntry
from checkpace._store.state.capture import Capture
from checkpace._store.state.leaves import dtype_name
from checkpace._store.state.tensors import bits_dtype

_TINY_BYTES = 64


@dataclass(frozen=True)
class Share:
    """What one rank writes in a save."""

    shards: list[Shard]
    tensors: dict[str, Tensor]
    """This rank's tensors, by the key that each is stored under."""
    renamed: dict[str, str]
    """The stored key of each tensor of which this rank has a version of its own."""
    differed: set[str]
    """The parts of the state in which this rank has tensors of its own."""


class Planner:
    """Plans saves, and reuses a plan for as long as no rank's tensors change name or shape."""

    def __init__(self, ranks: Ranks) -> None:
        self.table: dict[str, StoredTensor] = {}
        """The manifest's tensors. Only rank 0 has them, and it numbers the files in rank order."""
        self._ranks = ranks
        self._shards: list[Shard] = []
        self._planned_for: object = None

    def share(self, capture: Capture, steady: frozenset[str] = frozenset()) -> Share:
        """Return this rank's share of a save. Every rank calls this together.

        `steady` has the capture's keys of the tensors that go into files of their own.
        """
        ranks = self._ranks
        differing = self._differing(capture) if ranks.size > 1 else {}
        per_rank = {key: replicas.version_key(key, ranks.rank) for key in capture.per_rank_keys}
        renamed = differing | per_rank
        tensors = {renamed.get(key, key): tensor for key, tensor in capture.tensors.items()}
        steady = frozenset(renamed.get(key, key) for key in steady)
        outline = [
            (key, tensor.dtype, tensor.shape, getattr(tensor, "_spec", None), key in steady)
            for key, tensor in tensors.items()
        ]
        if ranks.gather_and_broadcast(lambda: outline != self._planned_for, any):
            self._planned_for = None
            self._shards = ranks.gather_and_scatter(
                lambda: _local_plan(tensors, steady), self._global_plan
            )
            self._planned_for = outline
        return Share(self._shards, tensors, renamed, {capture.parts[key] for key in differing})

    def _differing(self, capture: Capture) -> dict[str, str]:
        """Return a new key for each tensor here that differs from its namesake on a lower rank."""
        ranks = self._ranks
        fingerprints: dict[str, replicas.Fingerprint] = {}

        def summarize() -> replicas.FingerprintDigest:
            shared = {
                key: tensor
                for key, tensor in capture.tensors.items()
                if key not in capture.per_rank_keys
            }
            fingerprints.update(replicas.fingerprint_all(shared, ranks.rank, ranks.size))
            return replicas.summarize(fingerprints)

        if ranks.gather_and_broadcast(summarize, replicas.all_alike):
            return {}
        return ranks.gather_and_scatter(lambda: fingerprints, replicas.renames)

    def _global_plan(self, plans: list[SavePlan]) -> list[list[Shard]]:
        """Give each replica to one rank, and return every rank's files. Rank 0 runs this."""
        plans, _ = _dcp_planner().create_global_plan(_keep_tiny_replicas_together(plans))
        self.table = {}
        shards_by_rank = []
        file_count = 0
        for plan in plans:
            written = {item.index.fqn: _data(item) for item in plan.items}
            dtypes, steady = plan.storage_data
            entries = [
                ShardEntry(
                    key,
                    dtypes[key],
                    data.properties.dtype.itemsize,
                    (*data.chunk.sizes,),
                    key in steady,
                )
                for key, data in sorted(written.items())
            ]
            shards_by_rank.append(shards.divide(entries))
            for shard in shards_by_rank[-1]:
                self._add_to_table(file_count, shard, written)
                file_count += 1
        return shards_by_rank

    def _add_to_table(
        self, file: int, shard: Shard, written: Mapping[str, TensorWriteData]
    ) -> None:
        for entry, start in shard.places:
            data = written[entry.key]
            stored = self.table.setdefault(
                entry.key, StoredTensor(entry.dtype, entry.item_bytes, tuple(data.size), [])
            )
            stored.chunks.append(Chunk(file, start, tuple(data.chunk.offsets), entry.sizes))


def _dcp_planner() -> DefaultSavePlanner:
    return DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)


def _local_plan(tensors: Mapping[str, Tensor], steady: frozenset[str]) -> SavePlan:
    """List all that this rank could write, replicas included."""
    planner = _dcp_planner()
    planner.set_up_planner(dict(tensors))
    with torch.device("cpu"):
        planned = planner.create_local_plan().items
    # DCP tells shards apart by offset alone, so an empty one could displace one with data.
    items = [
        item for item in planned if prod(_data(item).chunk.sizes) or not prod(_data(item).size)
    ]
    # DCP cannot size some dtypes, so it is shown integers, and the real names travel beside them.
    for item in items:
        properties = _data(item).properties
        properties.dtype = bits_dtype(properties.dtype.itemsize)
    dtypes = {key: dtype_name(tensor.dtype) for key, tensor in tensors.items()}
    # DCP gives each replica to the rank with the least so far. Largest first is the most even.
    return SavePlan(sorted(items, key=lambda item: -_bytes(item)), storage_data=(dtypes, steady))


def _keep_tiny_replicas_together(plans: list[SavePlan]) -> list[SavePlan]:
    """Leave each tiny replica to the first rank that has it.

    If an optimizer's step counts were spread evenly, each rank would have to read every other
    rank's files in a restore.
    """
    taken: set[Any] = set()
    kept = []
    for plan in plans:
        kept.append(replace(plan, items=[item for item in plan.items if item.index not in taken]))
        taken.update(item.index for item in plan.items if _bytes(item) <= _TINY_BYTES)
    return kept


def _data(item: WriteItem) -> TensorWriteData:
    assert item.tensor_data
    return item.tensor_data


def _bytes(item: WriteItem) -> int:
    return prod(_data(item).chunk.sizes) * _data(item).properties.dtype.itemsize
