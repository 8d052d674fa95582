"""Keep what training changes on the callbacks and on a subclass of the Trainer.

The Trainer's checkpoint has none of it: a count of patience, an average of the weights, a second
optimizer, or the completions that TRL has generated for the next steps.
"""

import dis
import inspect
import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from functools import cache
from itertools import chain, islice, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import Trainer
from transformers.trainer_callback import ExportableState
from xxhash import xxh3_64_intdigest

from checkpace._store.state import rng
from checkpace._store.state.holders import is_stateful

_SAMPLED_VALUES = 2**16
_MOST_VALUES = 100_000
"""A container with more values than this is data, and not state."""
_NEAR_NOW_S = 60 * 86400
_NAMED_AS_A_TIME = re.compile(r"time|clock|start|beg[ai]n|deadline|^_?(t\d?|tic|last)$")
_IMPORTED_AT = time.monotonic()
_LIBRARIES = ("transformers.", "checkpace.")
"""Their callbacks only show and report. Those that decide anything export their state."""
_NOT_KEPT: Any = object()

Saved = dict[str, Any]
"""Plain values and tensors, by names such as "MyCallback.best"."""


class TrainedAttributes:
    """Tells what has changed since it was made, which must be just before the first step."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._list_lengths = {
            name: len(value) for name, _, value in self._attributes() if isinstance(value, list)
        }
        self._at_start = {name: fingerprint(value) for name, value in self._read().items()}

    def changed(self, *, pausing: bool = False) -> Saved:
        """Return the values that training has changed. Tensors are not copied.

        When a callback is `pausing` the run, its flags and counters are about this launch alone.
        """
        changed = {
            name: value
            for name, value in self._read().items()
            if name not in self._at_start or fingerprint(value) != self._at_start[name]
        }
        if pausing:
            training = {_owner_of(name) for name, value in changed.items() if _has_tensor(value)}
            for owner_name, owner in self._owners():
                if owner is self._trainer or "on_evaluate" in vars(type(owner)):
                    training.add(owner_name)
            return {name: value for name, value in changed.items() if _owner_of(name) in training}
        return changed

    def restore(self, saved: Saved) -> list[str]:
        """Put saved values back, and name those for which the script has no place any more."""
        owners, homeless = dict(self._owners()), []
        for name, value in saved.items():
            owner, attribute = owners.get(_owner_of(name)), name.rpartition(".")[2]
            live: Any = getattr(owner, attribute, None)
            kind = value.get("$") if isinstance(value, dict) else None
            if owner is None or (kind in ("module", "state_dict") and not is_stateful(live)):
                homeless.append(name)
            elif kind == "module":
                _written_into(_weights_of(live), value["state"])
            elif kind == "state_dict":
                live.load_state_dict(value["state"])
            elif kind == "generator":
                generator = live if rng.fits(live, value) else rng.new(value)
                setattr(owner, attribute, rng.restore(generator, value, None))
            else:
                setattr(owner, attribute, _written_into(live, value))
            # It must be saved again, even if this launch happens to begin with the same value.
            self._at_start.pop(name, None)
        return homeless

    def _owners(self) -> Iterator[tuple[str, Any]]:
        yield "trainer", self._trainer
        for name, callback in named_callbacks(self._trainer):
            is_libraries = type(callback).__module__.startswith(_LIBRARIES)
            if not is_libraries and not isinstance(callback, ExportableState):
                yield name, callback

    def _attributes(self) -> Iterator[tuple[str, Any, Any]]:
        for owner_name, owner in self._owners():
            for attribute, value in list(vars(owner).items()):
                if owner is not self._trainer or attribute not in _trainers_own_attributes():
                    yield f"{owner_name}.{attribute}", owner, value

    def _read(self) -> Saved:
        """Return every attribute that can be kept, as plain values and tensors."""
        trainer = self._trainer
        saved_by_trainer = {id(trainer.model_wrapped)}
        for part in (trainer.optimizer, trainer.lr_scheduler):
            # Accelerate wraps both.
            inner = (getattr(part, name, None) for name in ("optimizer", "scheduler"))
            saved_by_trainer.update(id(held) for held in (part, *inner) if held is not None)
        model = trainer.model
        saved_by_trainer.update(
            map(id, chain(model.modules(), model.parameters(), model.buffers()))
        )

        values = {}
        for name, _, value in self._attributes():
            if isinstance(value, list) and len(value) != self._list_lengths.get(name, len(value)):
                # A list that grows is a log, and each launch keeps its own.
                continue
            if _is_clock_reading(name.rpartition(".")[2], value):
                continue
            kept = _to_keep(value, saved_by_trainer)
            if kept is not _NOT_KEPT:
                values[name] = kept
        return values


def named_callbacks(trainer: Any) -> Iterator[tuple[str, Any]]:
    """Name each callback by its class, and by its number if there are several of that class."""
    seen: Counter[str] = Counter()
    for callback in trainer.callback_handler.callbacks:
        name = type(callback).__name__
        seen[name] += 1
        yield (name if seen[name] == 1 else f"{name} {seen[name]}"), callback


def exported_states(trainer: Any) -> dict[str, dict[str, Any]]:
    """Return the attributes that callbacks such as EarlyStoppingCallback ask to have kept."""
    return {
        name: callback.state().get("attributes", {})
        for name, callback in named_callbacks(trainer)
        if isinstance(callback, ExportableState)
    }


def states_in_trainer_state(trainer: Any) -> dict[str, dict[str, Any]]:
    """Return the same from the Trainer's own record, which by default it does not restore."""
    counts = Counter(type(callback).__name__ for callback in trainer.callback_handler.callbacks)
    states = {}
    for name, saved in trainer.state.stateful_callbacks.items():
        # For several callbacks of one class, the Trainer adds to a list at every save.
        latest = saved[-counts[name] :] if isinstance(saved, list) else [saved]
        for number, state in enumerate(latest, 1):
            states[name if number == 1 else f"{name} {number}"] = state.get("attributes", {})
    return states


def restore_exported(trainer: Any, states: Mapping[str, Mapping[str, Any]]) -> None:
    """Set the callbacks' attributes. Their arguments, such as the patience, stay the script's."""
    for name, callback in named_callbacks(trainer):
        for attribute, value in states.get(name, {}).items():
            setattr(callback, attribute, value)


def watches_the_clock(trainer: Any) -> bool:
    """Tell whether one of the script's callbacks holds a time of this launch."""
    return any(
        isinstance(value, datetime) or _is_clock_reading(attribute, value)
        for _, callback in named_callbacks(trainer)
        if not type(callback).__module__.startswith(_LIBRARIES)
        for attribute, value in vars(callback).items()
    )


def fingerprint(value: Any, sampled: int = _SAMPLED_VALUES) -> Any:
    """Return something small that differs when a plain value does. Large tensors are sampled."""
    if isinstance(value, DTensor):
        value = value.to_local()
    if isinstance(value, Tensor):
        if type(value) not in (Tensor, nn.Parameter) or value.is_sparse or value.is_meta:
            # Quantized weights do not train, and need not be readable by index.
            return tuple(value.shape)
        flat = value.detach().reshape(-1)
        sample = (
            flat[:: len(flat) // sampled + 1].cpu().clone(memory_format=torch.contiguous_format)
        )
        return tuple(value.shape), xxh3_64_intdigest(sample.view(torch.uint8).numpy().tobytes())
    if isinstance(value, dict):
        return [(key, fingerprint(item, sampled)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [fingerprint(item, sampled) for item in value]
    return repr(value)


def is_plain(value: Any) -> bool:
    """Tell whether `torch.load` reads a value back without being allowed to run code."""
    if isinstance(value, dict):
        is_known = type(value).__name__ in ("dict", "OrderedDict", "Counter")
        return is_known and all(map(is_plain, chain(value.keys(), value.values())))
    if type(value) in (list, tuple):
        return all(map(is_plain, value))
    return type(value) in (type(None), bool, int, float, str, Tensor, nn.Parameter, DTensor)


def _to_keep(value: Any, saved_by_trainer: set[int]) -> Any:
    """Return what is stored for an attribute, or _NOT_KEPT."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or _is_number(value):
        return value
    if id(value) in saved_by_trainer:
        return _NOT_KEPT
    if rng.is_generator(value):
        return rng.encode(value)
    if isinstance(value, nn.Module):
        # A sharded module's state_dict would gather all of it.
        own = {name: w for name, w in _weights_of(value).items() if id(w) not in saved_by_trainer}
        value = {"$": "module", "state": own}
    elif is_stateful(value) and not isinstance(value, Iterable):
        value = {"$": "state_dict", "state": value.state_dict()}
    else:
        leaves = list(islice(_leaves(value), _MOST_VALUES + 1))
        is_the_models = any(id(leaf) in saved_by_trainer for leaf in leaves)
        if len(leaves) > _MOST_VALUES or is_the_models or not _has_tensor(leaves):
            return _NOT_KEPT
    return value if is_plain(value) else _NOT_KEPT


def _weights_of(module: nn.Module) -> dict[str, Tensor]:
    return dict(chain(module.named_parameters(), module.named_buffers()))


def _written_into(live: Any, saved: Any) -> Any:
    """Return the value for an attribute. Where it can be, that is the live object, refilled."""
    if isinstance(live, Tensor) and isinstance(saved, Tensor) and live.shape == saved.shape:
        with torch.no_grad():
            return live.copy_(saved)
    if isinstance(live, dict) and isinstance(saved, dict):
        live.update({key: _written_into(live.get(key), item) for key, item in saved.items()})
        return live
    if isinstance(live, list) and isinstance(saved, list) and len(live) == len(saved):
        live[:] = map(_written_into, live, saved)
        return live
    return saved


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield value


def _has_tensor(value: Any) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in _leaves(value))


def _is_number(value: Any) -> bool:
    return type(value) in (bool, int, float)


def _is_clock_reading(attribute: str, value: Any) -> bool:
    """Tell whether a number looks like a time of this launch, which means nothing in the next."""
    if not isinstance(value, float):
        return False
    if abs(value - time.time()) < _NEAR_NOW_S:
        return True
    # On a machine that has just booted, a monotonic time is as small as a metric may be.
    return value > _IMPORTED_AT / 2 and bool(_NAMED_AS_A_TIME.search(attribute))


@cache
def _trainers_own_attributes() -> set[str]:
    """Name the attributes that the stock Trainer's own methods use."""
    names = set()
    for method in vars(Trainer).values():
        if inspect.isfunction(method):
            for before, this in pairwise(dis.get_instructions(inspect.unwrap(method))):
                # From Python 3.13, one instruction may load two variables.
                loaded = (
                    before.argval[-1:] if isinstance(before.argval, tuple) else (before.argval,)
                )
                if loaded == ("self",) and this.opname in ("LOAD_ATTR", "STORE_ATTR"):
                    names.add(this.argval)
    return names


def _owner_of(name: str) -> str:
    return name.rpartition(".")[0]
