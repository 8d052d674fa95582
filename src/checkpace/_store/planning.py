"""Which rank writes what, by DCP's planner, and where it goes in that rank's files."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem

from checkpace._store import replicas, shards
from checkpace._store.manifest import Chunk, Stored
from checkpace._store.ranks import Ranks
from checkpace._store.shards import Item, Shard
from checkpace._store.state.capture import Capture
from checkpace._store.state.leaves import dtype_name
from checkpace._store.state.tensors import bits_dtype

_TINY_BYTES = 64


@dataclass(frozen=True)
class Share:
    """One rank's part in a save."""

    shards: list[Shard]
    tensors: dict[str, Tensor]
    """By the key that each is stored under."""
    renamed: dict[str, str]
    differed: set[str]
    """The parts of the state in which this rank has tensors of its own."""


class Planner:
    """A plan is kept for as long as every rank's tensors have the same names and shapes."""

    def __init__(self, ranks: Ranks) -> None:
        self.table: dict[str, Stored] = {}
        """On rank 0. Its files are every rank's shards, in order."""
        self._ranks = ranks
        self._shards: list[Shard] = []
        self._planned: object = None

    def share(self, capture: Capture) -> Share:
        ranks = self._ranks
        differing = self._differing(capture) if ranks.size > 1 else {}
        personal = {key: replicas.version_key(key, ranks.rank) for key in capture.personal}
        renamed = differing | personal
        tensors = {renamed.get(key, key): each for key, each in capture.tensors.items()}
        outline = [
            (key, each.dtype, each.shape, getattr(each, "_spec", None))
            for key, each in tensors.items()
        ]
        if ranks.decide(lambda: outline != self._planned, any):
            self._planned = None
            self._shards = ranks.deal(lambda: _local_plan(tensors), self._global_plan)
            self._planned = outline
        return Share(self._shards, tensors, renamed, {capture.parts[key] for key in differing})

    def _differing(self, capture: Capture) -> dict[str, str]:
        ranks = self._ranks
        marks: dict[str, replicas.Mark] = {}

        def summarize() -> replicas.Summary:
            shared = {k: t for k, t in capture.tensors.items() if k not in capture.personal}
            marks.update(replicas.mark_all(shared, ranks.rank, ranks.size))
            return replicas.summarize(marks)

        if ranks.decide(summarize, replicas.all_alike):
            return {}
        return ranks.deal(lambda: marks, replicas.renames)

    def _global_plan(self, plans: list[SavePlan]) -> list[list[Shard]]:
        plans, _ = _planner().create_global_plan(_tiny_ones_together(plans))
        self.table, files, answers = {}, 0, []
        for plan in plans:
            written = {each.index.fqn: _data(each) for each in plan.items}
            mine = shards.divide(
                [
                    Item(
                        key,
                        plan.storage_data[key],
                        data.properties.dtype.itemsize,
                        (*data.chunk.sizes,),
                    )
                    for key, data in sorted(written.items())
                ]
            )
            for file, shard in enumerate(mine, files):
                for item, start in shard.places:
                    data = written[item.key]
                    stored = self.table.setdefault(
                        item.key, Stored(item.dtype, item.item_bytes, tuple(data.size), [])
                    )
                    stored.chunks.append(Chunk(file, start, tuple(data.chunk.offsets), item.sizes))
            files += len(mine)
            answers.append(mine)
        return answers


def _planner() -> DefaultSavePlanner:
    return DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)


def _local_plan(tensors: Mapping[str, Tensor]) -> SavePlan:
    planner = _planner()
    planner.set_up_planner(dict(tensors))
    with torch.device("cpu"):
        planned = planner.create_local_plan().items
    # DCP tells shards apart by offset alone, so an empty one could displace one with data.
    items = [
        each for each in planned if prod(_data(each).chunk.sizes) or not prod(_data(each).size)
    ]
    # It cannot size some dtypes, so it is shown integers, and the names travel beside them.
    for each in items:
        properties = _data(each).properties
        properties.dtype = bits_dtype(properties.dtype.itemsize)
    dtypes = {key: dtype_name(tensor.dtype) for key, tensor in tensors.items()}
    # It gives each replica to the rank with the least so far, which is most even largest first.
    return SavePlan(sorted(items, key=lambda each: -_bytes(each)), storage_data=dtypes)


def _tiny_ones_together(plans: list[SavePlan]) -> list[SavePlan]:
    """Spread evenly, an optimizer's step counts would make each rank read every other's files."""
    taken: set[Any] = set()
    kept = []
    for plan in plans:
        kept.append(replace(plan, items=[each for each in plan.items if each.index not in taken]))
        taken.update(each.index for each in plan.items if _bytes(each) <= _TINY_BYTES)
    return kept


def _data(item: WriteItem) -> TensorWriteData:
    assert item.tensor_data
    return item.tensor_data


def _bytes(item: WriteItem) -> int:
    return prod(_data(item).chunk.sizes) * _data(item).properties.dtype.itemsize
