"""Write and read the entry that checkpace adds to a Lightning checkpoint.

docs/format.md specifies it.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch.utils._pytree import tree_map_only

from checkpace._distributed.ranks import Ranks
from checkpace.integrations._lightning import tensors
from checkpace.integrations._lightning.snapshots import LoopSnapshot
from checkpace.integrations._lightning.tensors import Tensors

KEY = "checkpace"


@dataclass
class ResumeEntry:
    """One rank's part of the entry."""

    now: LoopSnapshot
    before_end: LoopSnapshot | None = None
    """In a run that has taken its last step, the place to go on from if its limit is raised."""
    finished: bool = False
    """Whether `on_train_end` has run too."""

    @property
    def large(self) -> dict[str, Tensors]:
        """The tensors for this rank's own file."""
        snapshots = {"now": self.now, "before_end": self.before_end}
        return {
            f"{name}.{kind}": found
            for name, snapshot in snapshots.items()
            if snapshot
            for kind, found in snapshot.large.items()
            if found
        }

    def without_unchanged_weights(self, module: LightningModule) -> "ResumeEntry":
        """Leave out those of the weights from before the end that Lightning is about to save."""
        if not self.before_end:
            return self
        large = self.before_end.large
        weights = tensors.replaced_weights(module, large.get("weights", {}))
        return replace(
            self, before_end=replace(self.before_end, large=large | {"weights": weights})
        )


def gather(entry: ResumeEntry, ranks: Ranks) -> dict[str, Any]:
    """Put every rank's parts together. Only rank 0, which writes them, gets them all."""
    stored = _gather_snapshot(entry.now, ranks)
    if entry.before_end:
        stored["before_end"] = _gather_snapshot(entry.before_end, ranks)
        stored["before_end"]["listed"] = entry.before_end.listed
    writers = tensors.choose_writers(ranks, entry.large)
    return stored | {"finished": entry.finished, "tensor_files": writers}


def read(stored: dict[str, Any], folder: Path, ranks: Ranks) -> ResumeEntry | None:
    """Pick this rank's part. Return None for a checkpoint that has no snapshots."""
    if "ranks" not in stored:
        return None
    large = tensors.read(folder, stored["tensor_files"], ranks.rank)
    now = _pick_snapshot(stored, large, "now", ranks)
    if "before_end" not in stored:
        return ResumeEntry(now)
    before_end = _pick_snapshot(stored["before_end"], large, "before_end", ranks)
    return ResumeEntry(now, before_end, stored["finished"])


def _gather_snapshot(snapshot: LoopSnapshot, ranks: Ranks) -> dict[str, Any]:
    def mine() -> tuple[str | None, dict[str, Any]]:
        on_host = tree_map_only(
            torch.Tensor, lambda t: t.detach().to("cpu", copy=True), snapshot.mine
        )
        return snapshot.generators, on_host

    parts: list[tuple[str | None, dict[str, Any]]] = []
    ranks.gather_and_broadcast(mine, parts.extend)
    return {
        "loop": snapshot.loop,
        "generators": [generators for generators, _ in parts],
        "ranks": [part for _, part in parts],
    }


def _pick_snapshot(
    stored: dict[str, Any], files: dict[str, Tensors], name: str, ranks: Ranks
) -> LoopSnapshot:
    parts = stored["ranks"]
    mine = parts[ranks.rank % len(parts)]
    if len(parts) != ranks.size:
        # The place in the data is then found from rank 0's count of samples.
        mine = mine | {"data": parts[0]["data"]}
    # With another number of ranks no stream of numbers continues, and the script's seeds stand.
    same_ranks = len(stored["generators"]) == ranks.size
    generators = stored["generators"][ranks.rank] if same_ranks else None
    prefix = f"{name}."
    large = {key.removeprefix(prefix): files[key] for key in files if key.startswith(prefix)}
    return LoopSnapshot(stored["loop"], generators, mine, large, stored.get("listed", {}))
