"""A private channel between the ranks of a PyTorch job. The caller has imported PyTorch."""

import itertools
import os
import sys
from datetime import timedelta
from typing import Any

from checkpace._core.errors import InputError

_MADE = itertools.count()


def _distributed() -> Any:
    dist: Any = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


def world_size() -> int:
    """0 until torch.distributed has started."""
    return dist.get_world_size() if (dist := _distributed()) else 0


def refuse_lone_rank(remedy: str) -> None:
    """For a process that has found no others."""
    if os.environ.get("WORLD_SIZE", "1") not in ("", "1"):
        raise InputError(
            f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but this process has not joined the other "
            f"ranks. {remedy}, or pass distributed=False if it acts alone."
        )


def new_group(timeout_s: float) -> Any:
    """Every rank calls this, in the same order.

    It is apart from training's group, so their collectives never interleave, and needs no GPU. It
    is not registered, so a save in flight outlives destroy_process_group.
    """
    dist = _distributed()
    store = dist.PrefixStore(f"checkpace/{next(_MADE)}", dist.distributed_c10d._get_default_store())
    timeout = timedelta(seconds=timeout_s)
    return dist.ProcessGroupGloo(store, dist.get_rank(), dist.get_world_size(), timeout)
