"""Note what `train_dataloader` and `val_dataloader` could see when they were called.

They may choose their data by the epoch, by a random draw, or by a count that training has since
moved on. A resume calls them again, and must show them the same.
"""

import copy
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from lightning.pytorch import Trainer

from checkpace._run.data.random_states import get_rng_states, leaving_rng_alone, set_rng_states
from checkpace._store.state import unlisted
from checkpace.integrations._lightning import histories, progress, tensors

Origin = dict[str, Any]


def note_origin(trainer: Trainer) -> Origin:
    origin = {"counters": progress.counters(trainer), "generators": json.dumps(get_rng_states())}
    if trainer.global_step:
        makers = _makers(trainer)
        with histories.hidden(makers.values()):
            if not tensors.is_large(unlisted.capture(makers)["tensors"]):
                origin["attributes"] = unlisted.for_file(makers)
    if datamodule := _datamodule(trainer):
        # Its state_dict may need the very loader that is about to be made.
        with suppress(Exception):
            origin["datamodule"] = copy.deepcopy(datamodule.state_dict())
    return origin


@contextmanager
def repeating(
    trainer: Trainer, origin: Origin, *, same_ranks: bool
) -> Iterator[Callable[[], None]]:
    """Show a block what was noted. It is given a function that brings the DataModule up to date."""
    datamodule = _datamodule(trainer)
    attributes = vars(datamodule) if datamodule else {}
    latest = dict(attributes)
    if origin.get("datamodule") and datamodule:
        datamodule.load_state_dict(copy.deepcopy(origin["datamodule"]))
    earlier = dict(attributes)
    if "attributes" in origin and same_ranks:
        unlisted.restore(_makers(trainer), origin["attributes"])
    rewound = [name for name in latest if earlier.get(name) is not latest[name]]

    # A second load_state_dict could leave a state waiting for the next loader that is made.
    def catch_up() -> None:
        attributes.update({name: latest[name] for name in rewound})

    with progress.counters_at(trainer, origin["counters"]), leaving_rng_alone():
        if same_ranks:
            set_rng_states(json.loads(origin["generators"]))
        yield catch_up
    rewound = [name for name in rewound if attributes.get(name) is earlier.get(name)]


def _datamodule(trainer: Trainer) -> Any:
    return getattr(trainer, "datamodule", None)


def _makers(trainer: Trainer) -> dict[str, Any]:
    return {"model": trainer.lightning_module, "datamodule": _datamodule(trainer)}
