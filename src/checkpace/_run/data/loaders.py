"""Tell what kind of loader this is, since that decides how its place can be found."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    SequentialSampler,
)

from checkpace._pacing.workers import unwrap
from checkpace._store.state import rng
from checkpace._store.state.holders import is_stateful

_SAMPLER_LIBRARIES = (
    "torch.utils.data.",
    "torchdata.",
    "accelerate.",
    "transformers.",
    "lightning.",
    "builtins",
)
"""The samplers of these libraries settle an epoch's order as it begins."""


def samplers(loader: Any) -> list[Any]:
    """List the loader's sampler and batch sampler, and those that they wrap."""
    found: list[Any] = []
    waiting = [unwrap(loader)]
    while waiting:
        owner = waiting.pop()
        for name in ("sampler", "batch_sampler"):
            sampler = getattr(owner, name, None)
            if sampler is not None and all(sampler is not known for known in found):
                found.append(sampler)
                waiting.append(sampler)
    return found


def set_epoch(loader: Any, epoch: int) -> None:
    """Tell the loader, its dataset and its samplers which epoch begins."""
    for owner in (loader, getattr(loader, "dataset", None), *samplers(loader)):
        if callable(method := getattr(owner, "set_epoch", None)):
            method(epoch)


def is_indexed(loader: Any) -> bool:
    """Tell whether the samples are looked up by index, and do not come from a stream."""
    inner = unwrap(loader)
    if isinstance(inner, DataLoader):
        return not isinstance(inner.dataset, IterableDataset)
    return isinstance(inner, Sequence | Tensor | np.ndarray)


def has_known_order(loader: Any) -> bool:
    """Tell whether the generators' states at an epoch's start are known to settle its order."""
    return is_indexed(loader) and all(
        type(sampler).__module__.startswith(_SAMPLER_LIBRARIES) for sampler in samplers(loader)
    )


def has_state(loader: Any) -> bool:
    """Tell whether it has a state_dict. Accelerate's wrapper always seems to, and then raises."""
    return is_stateful(unwrap(loader)) and is_stateful(loader)


def has_only_its_state(loader: Any) -> bool:
    """Tell whether it is no DataLoader, so that only its state_dict says what it will give."""
    return has_state(loader) and not isinstance(unwrap(loader), DataLoader)


def looks_ahead(loader: Any) -> bool:
    """Tell whether it holds the next batch while it gives this one, as Accelerate's does."""
    return hasattr(loader, "base_dataloader")


def has_reliable_state(loader: Any) -> bool:
    """Tell whether its state_dict is known to be right: torchdata's, for a usual sampler."""
    return (
        has_state(loader)
        and has_known_order(loader)
        and all(map(_resumes_in_order, samplers(loader)))
        and not looks_ahead(loader)
        and getattr(loader, "snapshot_every_n_steps", None) == 1
    )


def has_lossy_state(loader: Any) -> bool:
    """Tell whether its state_dict is known to lose the place, which loading again would find."""
    if looks_ahead(loader):
        return True
    if not isinstance(loader, DataLoader):
        return _has_shuffle_buffer(loader)
    if is_indexed(loader):
        keeps_its_own = any(map(_is_custom_stateful, samplers(loader)))
        return not (keeps_its_own or all(map(_resumes_in_order, samplers(loader))))
    return not is_stateful(loader.dataset) or _has_shuffle_buffer(loader.dataset)


def _has_shuffle_buffer(stream: Any) -> bool:
    """Look for one among the stages of a stream of `datasets`."""
    stages: list[Any] = [getattr(stream, "_ex_iterable", None)]
    for stage in stages:
        if type(stage).__name__ == "BufferShuffledExamplesIterable":
            return True
        stages += getattr(stage, "ex_iterables", [])
        if hasattr(stage, "ex_iterable"):
            stages.append(stage.ex_iterable)
    return False


def _is_custom_stateful(sampler: Any) -> bool:
    return is_stateful(sampler) and not type(sampler).__module__.startswith(_SAMPLER_LIBRARIES)


def _resumes_in_order(sampler: Any) -> bool:
    """Tell whether torchdata gets this sampler's order back. It lets any other draw anew."""
    is_torchdatas = type(sampler).__module__.startswith("torchdata.")
    return is_torchdatas or type(sampler) in (SequentialSampler, DistributedSampler, range, list)


def worker_count(loader: Any) -> int:
    inner = unwrap(loader)
    return inner.num_workers if isinstance(inner, DataLoader) else 0


def has_persistent_workers(loader: Any) -> bool:
    return bool(worker_count(loader) and unwrap(loader).persistent_workers)


def drop_iterator(loader: Any) -> None:
    """Let go of the iterator that a DataLoader keeps, so that its next pass starts new workers."""
    inner: Any = unwrap(loader)
    if isinstance(inner, DataLoader):
        inner._iterator = None
        if is_stateful(inner):
            # An empty state makes torchdata forget an iterator that it had made in advance.
            vars(inner).update(next_iter_state=None, _initial_iter_for_state_dict=False)


def global_batch_size(loader: Any, world_size: int) -> int:
    """Count the samples that all the ranks take together with one batch."""
    for owner in (unwrap(loader), *samplers(loader)):
        if size := getattr(owner, "batch_size", None):
            is_split = any(
                getattr(part, "split_batches", False) for part in (loader, *samplers(loader))
            )
            return int(size) if is_split else int(size) * world_size
    return world_size


def is_one_stream_for_all_ranks(loader: Any) -> bool:
    """Tell whether Accelerate deals one stream out, so that its order is the same on any ranks."""
    dealers = {type(loader).__name__, type(getattr(loader, "dataset", None)).__name__}
    return bool(dealers & {"DataLoaderDispatcher", "IterableDatasetShard"})


def batcher(loader: Any) -> BatchSampler | None:
    """Find the sampler that groups indices into batches, if it is PyTorch's or torchdata's."""
    for sampler in samplers(loader) if is_indexed(loader) else ():
        if isinstance(sampler, BatchSampler) and type(sampler).__module__.startswith("torch"):
            return sampler
    return None


class _Rest:
    """Stands in for a sampler, and leaves out its first indices."""

    def __init__(self, sampler: Any, skipped: int) -> None:
        self.sampler, self._skipped = sampler, skipped

    def __iter__(self) -> Iterator[Any]:
        return islice(self.sampler, self._skipped, None)

    def __len__(self) -> int:
        return max(len(self.sampler) - self._skipped, 0)


def shuffler(loader: Any) -> dict[str, Any] | None:
    """Describe the generator that the sampler of indices shuffles with, if it can have one."""
    sampler = getattr(batcher(loader), "sampler", None)
    if not hasattr(sampler, "generator"):
        return None
    generator = getattr(sampler, "generator", None)
    return {"generator": rng.encode(generator) if rng.is_generator(generator) else None}


@contextmanager
def shuffling_with(loader: Any, saved: dict[str, Any] | None) -> Iterator[None]:
    """Make a pass that begins in this block shuffle as `shuffler` described.

    Accelerate gives a sampler a generator of its own only when there are several ranks.
    """
    sampler: Any = getattr(batcher(loader), "sampler", None)
    if saved is None or not hasattr(sampler, "generator"):
        yield
        return
    own, node = sampler.generator, saved["generator"]
    if node is None:
        sampler.generator = None
    else:
        sampler.generator = rng.restore(own if rng.fits(own, node) else rng.new(node), node, None)
    try:
        yield
    finally:
        sampler.generator = own


@contextmanager
def skipping(loader: Any, samples: int, world_size: int) -> Iterator[None]:
    """Make a pass that begins in this block leave out the job's first `samples`, unloaded."""
    grouping = batcher(loader)
    if not samples or grouping is None:
        yield
        return
    sampler = grouping.sampler
    # Accelerate shares out whole batches of one sampler. Otherwise each rank has its own.
    sees_all = any(hasattr(outer, "num_processes") for outer in samplers(loader))
    grouping.sampler = _Rest(sampler, samples if sees_all else samples // world_size)
    try:
        yield
    finally:
        grouping.sampler = sampler
