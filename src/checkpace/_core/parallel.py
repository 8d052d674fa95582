"""Threads for work that releases the GIL."""

import os
from collections.abc import Callable, Collection
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def cores() -> int:
    """Count the cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def leads_a_machine() -> bool:
    """Tell whether this rank is the one that acts for all those on its machine."""
    return os.environ.get("LOCAL_RANK", "0") == "0"


def in_parallel(work: Callable[[T], R], items: Collection[T], threads: int) -> list[R]:
    """Map `work` over `items` on some threads. This helps work that releases the GIL.

    An error drops the work that has not begun. Nothing still runs when this returns or raises.
    """
    if min(len(items), threads) <= 1:
        return list(map(work, items))
    pool = ThreadPoolExecutor(threads, thread_name_prefix="checkpace")
    try:
        futures = [pool.submit(work, item) for item in items]
        wait(futures, return_when=FIRST_EXCEPTION)
    finally:
        pool.shutdown(cancel_futures=True)
    return [future.result() for future in futures]
