"""Open a private channel between the ranks of a PyTorch job, if the program has loaded PyTorch."""

import ctypes
import os
import sys
import time
from datetime import timedelta
from typing import Any


def _distributed() -> Any:
    """Return torch.distributed if it has been started, and otherwise None."""
    dist: Any = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


def world_size() -> int:
    """Return the number of ranks, or 0 until torch.distributed has started."""
    dist = _distributed()
    return dist.get_world_size() if dist else 0


def job_timeout_s() -> float | None:
    """Return how long the job's own collectives wait, or None if there is no telling."""
    if not (dist := _distributed()):
        return None
    group = dist.group.WORLD
    timeouts = []
    for device in group._device_types:
        # gloo and NCCL keep it in their options. Some other backends, such as MPI, have none.
        options = getattr(group._get_backend(device), "options", None)
        if timeout := getattr(options, "_timeout", None):
            timeouts.append(timeout.total_seconds())
    return max(timeouts, default=None)


def new_group(timeout_s: float) -> Any:
    """Make a gloo group of all the ranks. Every rank calls this, in the same order.

    It is apart from training's group, so their collectives never interleave, and needs no GPU. It
    is not registered, so a save in flight outlives destroy_process_group.
    """
    dist = _distributed()
    rank, size, timeout = dist.get_rank(), dist.get_world_size(), timedelta(seconds=timeout_s)
    store = dist.PrefixStore("checkpace", dist.distributed_c10d._get_default_store())
    # The store outlives an attempt under torchrun --max-restarts, so keys that were used before
    # hold the addresses of dead ranks. No counter gives new ones: each node counts its own
    # restarts. The job's own group is no help either, as it may work only on GPUs.
    prefix = _hand_out_prefix(store, size, timeout) if rank == 0 else _ask_prefix(store, timeout)
    return dist.ProcessGroupGloo(dist.PrefixStore(prefix, store), rank, size, timeout)


def abandon(group: Any) -> None:
    """Never free a group in which work is stuck. Freeing it, even at exit, would wait for that."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))


def _ask_prefix(store: Any, timeout: timedelta) -> str:
    """Draw a ticket that no attempt has had, so that its answer cannot be an old one."""
    answer = f"answers/{store.add('tickets', 1)}"
    store.wait([answer], timeout)
    prefix: str = store.get(answer).decode()
    store.add(f"{prefix}/joined", 1)
    # A ticket for the next group, drawn any sooner, would be answered with this prefix.
    store.wait([f"{prefix}/agreed"], timeout)
    return prefix


def _hand_out_prefix(store: Any, size: int, timeout: timedelta) -> str:
    """Answer tickets with a random prefix, until every other rank has taken it.

    Some tickets may be those of an attempt that died. Nobody reads their answers.
    """
    prefix = os.urandom(16).hex()
    deadline, pause_s = time.monotonic() + timeout.total_seconds(), 0.001
    answered = store.add("answered", 0)
    while (joined := store.add(f"{prefix}/joined", 0)) < size - 1:
        if time.monotonic() > deadline:
            raise _distributed().DistStoreError(
                f"Only {joined + 1} of {size} ranks reached checkpace within "
                f"{timeout.total_seconds():g} s. Make the same calls on every rank."
            )
        drawn = store.add("tickets", 0)
        for ticket in range(answered + 1, drawn + 1):
            store.set(f"answers/{ticket}", prefix)
        answered = store.add("answered", drawn - answered)
        time.sleep(pause_s)
        pause_s = min(2 * pause_s, 0.05)
    store.set(f"{prefix}/agreed", "")
    return prefix
