"""Find the training state that is alive in this process, and give a drill its digests.

It is searched for, since what a script forgot to save is what it never showed to checkpace.
Nothing is imported: a framework that the script has not loaded holds none of its state.
"""

import gc
import random
import sys
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any

from checkpace._core.digests import digest
from checkpace._core.ledger import FOUND


class ProcessState:
    """The optimizers, schedulers and random generators of this process."""

    def __init__(self) -> None:
        self._found: dict[str, list[weakref.ref[Any]]] | None = None

    def digests(self, known: Collection[Any] = (), *, rng: bool = True) -> dict[str, str]:
        """Hash each kind of thing that was found, leaving out the objects in `known`."""
        parts: dict[str, list[Any]] = {}
        knows_a_model = any(hasattr(part, "parameters") for part in known)
        for kind, references in self._search().items():
            alive = [found for reference in references if (found := reference()) is not None]
            if kind == "optimizer" and not knows_a_model:
                parts["model"] = [
                    [group["params"] for group in optimizer.param_groups] for optimizer in alive
                ]
            unknown = [found for found in alive if all(found is not part for part in known)]
            parts[kind] = [_state(found) for found in unknown]
        # A wrapper and what it wraps have one digest, and the search has no order.
        digests = {
            kind: digest(sorted(set(map(digest, states))))
            for kind, states in parts.items()
            if states
        }
        if rng:
            digests |= {f"rng.{name}": digest(state) for name, state in _generator_states()}
        return {FOUND + name: text for name, text in digests.items()}

    def _search(self) -> dict[str, list[weakref.ref[Any]]]:
        """Go through every object of the process, once."""
        if self._found is not None:
            return self._found
        self._found = {}
        if not (torch := sys.modules.get("torch")):
            return self._found
        bases = {
            "optimizer": torch.optim.Optimizer,
            "scheduler": torch.optim.lr_scheduler.LRScheduler,
        }
        objects = instances_of(lambda kind: any(base in kind.__mro__ for base in bases.values()))
        for kind, base in bases.items():
            self._found[kind] = [weakref.ref(found) for found in objects if isinstance(found, base)]
        del objects
        if any(len(references) > 1 for references in self._found.values()):
            # One may have been discarded, as after a search for the learning rate.
            gc.collect()
        return self._found


def instances_of(is_wanted: Callable[[type], bool]) -> list[Any]:
    """List the objects of this process whose class is wanted, in no order."""
    objects = gc.get_objects()
    # It goes by type, since isinstance would wake every lazy module and proxy.
    wanted = {kind for kind in set(map(type, objects)) if is_wanted(kind)}
    return [found for found in objects if type(found) in wanted]


def batch_digest(batch: Any) -> dict[str, str]:
    return {f"{FOUND}batch": digest(batch)}


def _state(holder: Any) -> Any:
    """Read an optimizer or a scheduler. A sharded one's state_dict is a collective or an error."""
    if groups := getattr(holder, "param_groups", None):
        return [
            [group.get("lr"), [holder.state.get(tensor) or None for tensor in group["params"]]]
            for group in groups
        ]
    return getattr(holder, "last_epoch", None)


def _generator_states() -> Iterator[tuple[str, Any]]:
    yield "python", random.getstate()
    if numpy := sys.modules.get("numpy.random"):
        yield "numpy", numpy.get_state()
    if torch := sys.modules.get("torch"):
        on_gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
        yield "torch", [torch.get_rng_state(), on_gpu]
