"""Look after the loaders that a resumed loop under `run.steps` iterates by itself."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch.utils.data.dataloader import _BaseDataLoaderIter

from checkpace._core.findings import Finding, FindingLog
from checkpace._pacing.process_state import instances_of
from checkpace._run.data.random_states import leaving_rng_alone
from checkpace._store.parts import things_in


class OwnLoaders:
    """Make one after a restore, right before the loop's first step."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._parts = [thing for _, thing in things_in(state)]
        self._given_before = _batches_given()
        for part in self._parts:
            if getattr(part, "__dict__", {}).get("next_iter_state") is not None:
                # It cannot be built now, since the script may yet call a sampler's set_epoch.
                part._get_iterator = partial(_build_restored_iterator, part)

    def report_lost_place(self, log: FindingLog) -> None:
        """After the first step, tell whether it read a DataLoader that nothing has restored."""
        read = {key for key, n in _batches_given().items() if n != self._given_before.get(key, 0)}
        if read - {id(getattr(part, "_iterator", None)) for part in self._parts}:
            log.add(
                Finding(
                    code="data_place_lost",
                    message="The loop reads a DataLoader whose place the checkpoint does not hold, "
                    "so its epoch has begun anew unless the script moved it on. To keep the place, "
                    "take the batches from run.batches(loader, steps=N).",
                )
            )


def _build_restored_iterator(loader: Any) -> Any:
    """Build a StatefulDataLoader's iterator, without the seed that it draws moving training's."""
    del loader._get_iterator
    with leaving_rng_alone():
        return loader._get_iterator()


def _batches_given() -> dict[int, int]:
    """Count the batches that each DataLoader's iterator in this process has given, by its id."""
    iterators = instances_of(lambda kind: issubclass(kind, _BaseDataLoaderIter))
    return {id(iterator): getattr(iterator, "_num_yielded", 0) for iterator in iterators}
