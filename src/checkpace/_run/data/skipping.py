"""Pass over an epoch's first batches without loading them, where loading them changes nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, Dataset

from checkpace._pacing.workers import unwrap
from checkpace._run.data import loaders
from checkpace._run.data.own_state import Attributes
from checkpace._run.data.random_states import RandomStates


def can_skip(loader: Any) -> bool:
    """Tell whether the later batches of an epoch do not depend on the earlier being loaded."""
    if not loaders.has_known_order(loader) or loaders.batcher(loader) is None:
        return False
    inner = unwrap(loader)
    if inner.batch_sampler is None or loaders.has_state(loader):
        return False
    # This process's generators are restored afterwards. A worker's get there only by loading.
    return not inner.num_workers or not _draws_in_a_worker(inner)


@contextmanager
def without_first_batches(loader: Any, count: int) -> Iterator[None]:
    """Make the passes that begin in this block leave out this rank's first batches."""
    sampler = unwrap(loader).batch_sampler
    own_class = type(sampler)

    def rest(self: Any) -> Iterator[Any]:
        return islice(own_class.__iter__(self), count, None)

    # The object itself must change, since persistent workers' iterator holds on to it.
    members = {"__iter__": rest, "__module__": own_class.__module__}
    sampler.__class__ = type(own_class.__name__, (own_class,), members)
    try:
        yield
    finally:
        sampler.__class__ = own_class


class _DrawProbe(Dataset[bool]):
    """Loads one sample, and tells whether that has moved any random generator."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset, self.collate_fn = loader.dataset, loader.collate_fn

    def __getitem__(self, index: int) -> bool:
        process, own = RandomStates(), Attributes([self.dataset, self.collate_fn]).generators()
        self.collate_fn([self.dataset[index]])
        own_after = Attributes([self.dataset, self.collate_fn]).generators()
        return bool(RandomStates().differences(process)) or own_after != own


def _draws_in_a_worker(loader: DataLoader[Any]) -> bool:
    # A dataset that is read in this process might open files that its workers would then share.
    probing = DataLoader(
        _DrawProbe(loader),
        batch_size=None,
        sampler=[0],
        num_workers=1,
        multiprocessing_context=loader.multiprocessing_context,
    )
    try:
        return any(probing)
    except Exception:
        # The dataset may need its own worker_init_fn, or other indices. Loading is always right.
        return True
