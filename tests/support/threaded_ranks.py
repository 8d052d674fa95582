"""Many ranks as threads of one process, which talk over real gloo connections."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import torch.distributed as dist

from checkpace._distributed import gloo


def on_threads(size, work, interface="lo"):
    """Call `work(rank)` on each rank, and return the results. A Store or a Pacer finds the rest."""
    store, local = dist.HashStore(), threading.local()

    def meet(timeout_s):
        local.meetings += 1
        place = dist.PrefixStore(str(local.meetings), store)
        return gloo.Meeting(place, local.rank, size, timedelta(seconds=min(timeout_s, 60)))

    def run(rank):
        local.rank, local.meetings = rank, 0
        return work(rank)

    with (
        mock.patch.multiple(gloo, meet=meet, world_size=lambda: size),
        mock.patch.dict("os.environ", GLOO_SOCKET_IFNAME=interface),
        ThreadPoolExecutor(size) as pool,
    ):
        return list(pool.map(run, range(size)))
