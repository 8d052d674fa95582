"""For a drill: digests of the training state that is alive in this process.

It is searched for, since what a script forgot to save is what it never showed to checkpace.
Nothing is imported: a framework that the script has not loaded holds none of its state.
"""

import ctypes
import gc
import random
import sys
import weakref
from collections.abc import Collection, Iterable, Mapping
from numbers import Real
from typing import Any

from xxhash import xxh3_64

from checkpace._core.ledger import FOUND


class Live:
    def __init__(self) -> None:
        self._found: dict[str, list[weakref.ref[Any]]] | None = None

    def digests(self, known: Collection[Any] = (), *, rng: bool = True) -> dict[str, str]:
        """Of all that is not among `known`."""
        parts: dict[str, Any] = {}
        for name, references in self._search().items():
            alive = [each for each in (reference() for reference in references) if each is not None]
            if name == "optimizer" and not any(hasattr(each, "parameters") for each in known):
                parts["model"] = [[group["params"] for group in e.param_groups] for e in alive]
            parts[name] = [_state(each) for each in alive if all(each is not k for k in known)]
        # A wrapper and what it wraps have one digest, and the search has no order.
        found = {
            name: digest(sorted(set(map(digest, all_)))) for name, all_ in parts.items() if all_
        }
        found |= {f"rng.{name}": digest(each) for name, each in _generators(rng)}
        return {FOUND + name: text for name, text in found.items()}

    def _search(self) -> dict[str, list[weakref.ref[Any]]]:
        if self._found is None:
            self._found = {}
            if torch := sys.modules.get("torch"):
                kinds = {
                    "optimizer": torch.optim.Optimizer,
                    "scheduler": torch.optim.lr_scheduler.LRScheduler,
                }
                objects = gc.get_objects()
                # By type, since isinstance would wake every lazy module and proxy.
                types = set(map(type, objects))
                for name, kind in kinds.items():
                    wanted = {each for each in types if kind in getattr(each, "__mro__", ())}
                    self._found[name] = [weakref.ref(e) for e in objects if type(e) in wanted]
                del objects
                if any(len(each) > 1 for each in self._found.values()):
                    # One may have been discarded, as after a search for the learning rate.
                    gc.collect()
        return self._found


def _state(holder: Any) -> Any:
    """Not through state_dict, which on a sharded optimizer is a collective or an error."""
    if groups := getattr(holder, "param_groups", None):
        return [
            [group.get("lr"), [holder.state.get(each) or None for each in group["params"]]]
            for group in groups
        ]
    return getattr(holder, "last_epoch", None)


def _generators(wanted: bool) -> Iterable[tuple[str, Any]]:
    if not wanted:
        return
    yield "python", random.getstate()
    if numpy := sys.modules.get("numpy.random"):
        yield "numpy", numpy.get_state()
    if torch := sys.modules.get("torch"):
        on_gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
        yield "torch", [torch.get_rng_state(), on_gpu]


def batch_part(batch: Any) -> dict[str, str]:
    return {f"{FOUND}batch": digest(batch)}


def digest(value: Any) -> str:
    """Of tensors, arrays, numbers and text, in any containers. Other objects do not count."""
    hashed = xxh3_64()
    _add(hashed, value)
    return hashed.hexdigest()


def _add(hashed: xxh3_64, value: Any) -> None:
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        data = (value.to_local() if hasattr(value, "to_local") else value).detach()
        # A quantized subclass or a sparse tensor has no plain memory to read.
        if type(data) is torch.Tensor and data.layout == torch.strided and not data.is_meta:
            data = data.cpu().contiguous()
            if data.nbytes:
                hashed.update(
                    memoryview((ctypes.c_char * data.nbytes).from_address(data.data_ptr()))
                )
    elif isinstance(value, Mapping):
        _add(hashed, [[str(key), value[key]] for key in sorted(value, key=str)])
    elif isinstance(value, list | tuple):
        for each in value:
            _add(hashed, each)
    elif isinstance(value, Real | str | bytes):
        hashed.update(f"{value!a};".encode())
    elif hasattr(value, "tobytes") and str(getattr(value, "dtype", "")) != "object":
        hashed.update(value.tobytes())
