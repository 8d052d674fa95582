"""The ranks of one timed process, on a channel apart from training's and the engine's."""

import os

import torch

from checkpace._core import gloo


def leads_node() -> bool:
    return os.environ.get("LOCAL_RANK", "0") == "0"


class Team:
    def __init__(self) -> None:
        # The benchmark's own time limit ends a process that hangs.
        self._group = gloo.new_group(7 * 86400) if gloo.world_size() > 1 else None

    def all(self, flag: bool = True) -> bool:
        """Waits for every rank."""
        if self._group is None:
            return flag
        self._group.allreduce([against := torch.tensor([not flag], dtype=torch.int32)]).wait()
        return not against.item()
