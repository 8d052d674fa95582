"""Keep the training state that no state_dict lists.

That is `requires_grad`, counters and other plain attributes, non-persistent buffers, parameters
that only an optimizer holds, and parameters, buffers and groups that appeared in mid-run. One rule
decides: what training changed is restored, and what it did not change stays the script's.

Each function takes a state such as `{"model": model, "optimizer": optimizer}`, and acts on this
rank alone. A trainer's adapter calls them in this order:

    note_launch(state)           # on every launch, once the trainer has wrapped and moved the model
    make_room(state, saved)      # on a resume, before the trainer calls load_state_dict
    restore(state, saved)        # on a resume, after that
    saved = for_file(state)      # at each save: plain values and tensors, for torch.save

`note_launch` may be called again when there is more in the state. Leave out an optimizer whose
engine saves master weights itself, as DeepSpeed does.
"""

import re
import weakref
from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from checkpace._core.errors import InputError
from checkpace._store.state import (
    attributes,
    constants,
    gradients,
    growth,
    optimizers,
    plain,
    tensors,
)
from checkpace._store.state.attributes import Mark, Owner, owners_in, storage_of
from checkpace._store.state.growth import Undo
from checkpace._store.state.leaves import UnsupportedValue

Modes = Literal["all", "while_training"]
"""Which `training` flags to keep.

"all" is exact between two steps. Anywhere else a model may be in eval mode for an evaluation, so
"while_training" looks only at the submodules of a model that is in training mode.
"""
_COUNTER = re.compile(r"(^|_)(count(er)?|steps?|updates?|iter\w*|seen|epoch|calls|t|n)$", re.I)


class Unlisted(TypedDict):
    """What one rank keeps."""

    owners: dict[str, dict[str, Any]]
    """A record for each object that has something to keep, by its path. It is plain JSON."""
    tensors: dict[str, Tensor]
    """The tensors that the records name by key."""


@dataclass
class _Launch:
    """An object as the script made it, before training or a restore changed it."""

    marks: dict[str, Mark]
    layout: growth.Structure
    origin: str | None
    """It is equal on two launches that drew the same initial weights."""
    changed: set[str] = field(default_factory=set)
    """The attributes that are known to be training's, even if they have their first value again."""


_LAUNCHES: Any = WeakIdKeyDictionary()
"""By object, so that it holds across the Stores of one process."""


@torch.no_grad()
def note_launch(state: Mapping[str, Any], *, again: bool = False) -> None:
    """Remember the script's values, for the objects that were not seen before.

    With `again`, whatever was set since then counts as the script's too, unless it was restored.
    """
    owners = owners_in(state)
    _note(owners, _listed_storages(owners), again=again)


def await_first_update(state: Mapping[str, Any]) -> None:
    """Take what is frozen or unfrozen until the first update for the script's own set-up.

    A Store has no other sign that training has begun. Without this, a script that freezes a layer
    after its restore would find it frozen even once that line is removed.
    """
    owners = owners_in(state).values()
    waiting = [weakref.ref(thing) for thing, _ in owners if isinstance(thing, nn.Module)]

    def note(*_: Any) -> None:
        while not torch.compiler.is_compiling() and waiting:
            if (module := waiting.pop()()) is not None:
                for name, value in attributes.attributes_of(module).items():
                    if name.endswith("requires_grad"):
                        _LAUNCHES[module].marks[name] = attributes.mark(value, ())

    for thing, _ in owners:
        if gradients.has_hooks(thing):
            thing.register_step_pre_hook(note)


def watch_gradients(state: Mapping[str, Any]) -> None:
    """From now on, also capture the gradients that the state's optimizers have not used yet."""
    for thing, _ in owners_in(state).values():
        if gradients.has_hooks(thing):
            gradients.watch(thing)


def _note(owners: Mapping[str, Owner], listed: set[Hashable], *, again: bool) -> None:
    for thing, root in owners.values():
        launch = _LAUNCHES.get(thing)
        if launch and not again:
            continue
        named = attributes.attributes_of(thing)
        marks = {name: attributes.mark(value, listed) for name, value in named.items()}
        if launch:
            launch.marks = marks
            now = growth.layout_of(thing)
            launch.layout = launch.layout._replace(hooks=now.hooks, groups_set_up=len(now.groups))
        else:
            origin = constants.origin_of(thing) if thing is root else None
            _LAUNCHES[thing] = _Launch(marks, growth.layout_of(thing), origin)


@torch.no_grad()
def capture(
    state: Mapping[str, Any],
    *,
    modes: Modes = "while_training",
    saved_tensors: Collection[Tensor] = (),
    saved_keys: Mapping[int, Collection[str]] = {},
) -> Unlisted:
    """Collect what the state_dicts leave out. The tensors are still the state's own.

    A caller that has the state_dicts passes their tensors, and their keys by the id of their owner.
    """
    owners = owners_in(state)
    listed = _listed_storages(owners) | set(map(storage_of, saved_tensors))
    unseen = {path: owner for path, owner in owners.items() if owner.thing not in _LAUNCHES}
    _note(unseen, listed, again=False)
    for thing, _ in unseen.values():
        # Nothing says what these were at launch. A counter is known by its name.
        named = attributes.attributes_of(thing)
        counts = {name for name, value in named.items() if type(value) is int and value}
        if counters := {name for name in counts if _COUNTER.search(name) and "." not in name}:
            _LAUNCHES[thing].changed |= counters - growth.argument_names(type(thing))
    collector = _Collector(owners, listed, modes)
    for path, owner in owners.items():
        collector.add_optimizers_own(path, owner.thing)
    # With master weights, the model's gradients are the loop's to copy and to reset.
    if not any("masters" in record for record in collector.saved["owners"].values()):
        for path, piled_up in gradients.of_no_optimizer(owners):
            collector.add_gradients(path, piled_up)
    for path, owner in owners.items():
        collector.add_attributes(path, owner, saved_keys.get(id(owner.thing), ()))
    constants.keep(collector.constants, collector.saved["owners"], collector.saved["tensors"])
    return collector.saved


def for_file(state: Mapping[str, Any], *, modes: Modes = "while_training") -> Unlisted:
    """Capture for `torch.save`, with a copy in host memory of this rank's part of each tensor."""
    saved = capture(state, modes=modes)
    saved["tensors"] = {
        key: tensors.local(tensor).detach().to("cpu", copy=True)
        for key, tensor in saved["tensors"].items()
    }
    return saved


def _listed_storages(owners: Mapping[str, Owner]) -> set[Hashable]:
    """Find the memory that the modules' and optimizers' state_dicts cover."""
    listed: list[Tensor | None] = []
    for thing, _ in owners.values():
        if isinstance(thing, nn.Module):
            left_out = thing._non_persistent_buffers_set
            listed += thing._parameters.values()
            listed += [item for name, item in thing._buffers.items() if name not in left_out]
        elif isinstance(thing, Tensor):
            listed.append(thing)
    return {storage_of(tensor) for tensor in listed if tensor is not None}


def masters_in(state: Mapping[str, Any]) -> dict[str, Tensor]:
    """Give the parameters that only the state's optimizers hold."""
    owners = owners_in(state)
    listed = _listed_storages(owners)
    found: dict[str, Tensor] = {}
    for path, (thing, _) in owners.items():
        found |= (masters := _masters(path, thing, listed))
        listed.update(map(storage_of, masters.values()))
    return found


def _masters(path: str, thing: Any, listed: Collection[Hashable]) -> dict[str, Tensor]:
    """Give the parameters that only this optimizer holds, by the keys that they are kept under."""
    if not isinstance(thing, Optimizer) or attributes.is_wrapper(type(thing)):
        return {}
    return {
        f"{path}.parameter{number}": parameter
        for number, parameter in enumerate(optimizers.parameters(thing))
        if storage_of(parameter) not in listed and tensors.is_plain(parameter)
    }


class _Collector:
    """Builds one capture, an owner at a time."""

    def __init__(self, owners: Mapping[str, Owner], listed: set[Hashable], modes: Modes) -> None:
        self.saved = Unlisted(owners={}, tensors={})
        self.constants: list[constants.Constant] = []
        self._owners, self._listed, self._modes = owners, listed, modes
        self._hooked = [
            path
            for path, (thing, _) in owners.items()
            if growth.hook_count(thing) > _LAUNCHES[thing].layout.hooks
        ]

    def _record(self, path: str) -> dict[str, Any]:
        return self.saved["owners"].setdefault(path, {})

    def add_optimizers_own(self, path: str, thing: Any) -> None:
        if masters := _masters(path, thing, self._listed):
            self._record(path)["masters"] = list(masters)
            self.saved["tensors"] |= masters
            self._listed.update(map(storage_of, masters.values()))
        if isinstance(thing, Optimizer):
            self.add_gradients(path, gradients.unused(path, thing))

    def add_gradients(self, path: str, unused: Mapping[str, Tensor]) -> None:
        if unused:
            self._record(path)["gradients"] = list(unused)
            self.saved["tensors"] |= unused

    def add_attributes(self, path: str, owner: Owner, listed_keys: Collection[str]) -> None:
        thing, launch = owner.thing, _LAUNCHES[owner.thing]
        if grown := growth.since(launch.layout, thing, self._owners):
            self._record(path).update(grown)
        named = attributes.attributes_of(thing, listed_keys)
        if self._modes != "all" and not getattr(owner.root, "training", False):
            named.pop("training", None)
        # A flag may stand for something that was set up in mid-run and cannot be kept, such as a
        # hook or a compiled function. A relaunch has to set that up again.
        has_lost_something = any(f"{hooked}.".startswith(f"{path}.") for hooked in self._hooked)
        changed: dict[str, bool] = {}
        for name, value in named.items():
            then = launch.marks.get(name)
            in_place = then is not None and then.identity == id(value)
            if name in launch.changed:
                changed[name] = in_place
                continue
            now = attributes.mark(value, self._listed)
            if now.is_listed:
                continue
            if now.summary is None:
                # A method that a library has wrapped, such as an optimizer's step, is no state.
                is_new = then is None or then.summary is not None
                has_lost_something |= is_new and not hasattr(type(thing), name)
            elif then is None and type(value) is bool and name.startswith("_"):
                # A library has marked what it has set up, as with `_is_accelerate_prepared`.
                continue
            elif then is None or now.summary != then.summary:
                changed[name] = in_place
            elif tensors.is_dense(value) and isinstance(thing, nn.Module):
                origin = _LAUNCHES[owner.root].origin if owner.root in _LAUNCHES else None
                self.constants.append(constants.Constant(path, name, value, thing, origin))
        for name, in_place in changed.items():
            if not has_lost_something or _stands_alone(name, named[name], in_place):
                self._add(path, thing, name, named[name], in_place)

    def _add(self, path: str, thing: Any, name: str, value: Any, in_place: bool) -> None:
        table: dict[str, Tensor] = {}
        try:
            entry = {"value": plain.encode(value, f"{path}.{name}", plain.adding_to(table))}
        except UnsupportedValue:
            return
        if in_place and isinstance(entry["value"], dict):
            entry["in_place"] = True
        if isinstance(thing, nn.Module) and name in thing._buffers:
            entry["buffer"] = True
        self._record(path).setdefault("changed", {})[name] = entry
        self.saved["tensors"] |= table


def _stands_alone(name: str, value: Any, in_place: bool) -> bool:
    """Tell whether an attribute makes sense even if something else of its owner's is lost."""
    if name == "training" or name.endswith("requires_grad") or isinstance(value, float):
        return True
    return (isinstance(value, Tensor) and in_place) or bool(_COUNTER.search(name.split(".")[-1]))


def _recorded(
    state: Mapping[str, Any], saved: Unlisted
) -> Iterator[tuple[str, Owner, dict[str, Any]]]:
    """Pair each record with its owner. One whose owner the script no longer has is passed over."""
    owners = owners_in(state) if saved["owners"] else {}
    for path, record in saved["owners"].items():
        if path in owners:
            yield path, owners[path], record


@torch.no_grad()
def make_room(state: Mapping[str, Any], saved: Unlisted) -> list[Undo]:
    """Add the parameters, buffers and groups that appeared in mid-run, for a load to fill.

    Calling the returned functions in reverse order takes them out again.
    """
    undo: list[Undo] = []
    recorded = [(owner.thing, record) for _, owner, record in _recorded(state, saved)]
    for thing, record in recorded:
        if "entries" in record and isinstance(thing, nn.Module):
            undo += growth.add_entries(thing, record["entries"])
    for thing, record in recorded:
        if "groups" in record and isinstance(thing, Optimizer):
            undo += growth.add_groups(thing, record["groups"], owners_in(state))
    return undo


def await_set_up(state: Mapping[str, Any], saved: Unlisted) -> list[Undo]:
    """Make way for the parameter groups that a script adds between its restore and its loop.

    Call the returned functions as the loop begins.
    """
    waiting = []
    for _, (thing, _), record in _recorded(state, saved):
        first = next((n for n, group in enumerate(record.get("groups", ())) if group["set_up"]), 0)
        if first and len(_LAUNCHES[thing].layout.groups) <= first:
            waiting.append(growth.set_aside(thing, first))
    return waiting


def running_tensors(
    state: Mapping[str, Any], saved: Unlisted
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Give the tensors that stand in the saved ones' places now, by key: masters, and others."""
    has_masters = any(record.get("masters") for record in saved["owners"].values())
    others: dict[str, Tensor] = {}
    for path, (thing, _), record in _recorded(state, saved):
        if "gradients" in record:
            others |= gradients.by_key(path, thing)
        for name in record.get("changed", ()):
            value = getattr(*attributes.holder_of(thing, name), None)
            with suppress(UnsupportedValue):
                plain.encode(value, f"{path}.{name}", plain.adding_to(others))
    return masters_in(state) if has_masters else {}, others


@torch.no_grad()
def restore(
    state: Mapping[str, Any], saved: Unlisted, *, modes: Modes = "while_training"
) -> list[str]:
    """Put back what was captured. Raise `InputError` if the state cannot be made right.

    Return the names of the constant tensors that this launch had made differently.
    """
    note_launch(state)
    recorded = list(_recorded(state, saved))
    masters, _ = running_tensors(state, saved)
    replaced = []
    # The constants come first, as they are judged by their module's settings at launch.
    for path, (thing, root), record in recorded:
        origin = _LAUNCHES[root].origin if root in _LAUNCHES else None
        for name, value in constants.to_restore(path, thing, origin, record, saved["tensors"]):
            holder, last = attributes.holder_of(thing, name)
            _set(holder, last, _fitted(value, getattr(holder, last), in_place=True))
            _LAUNCHES[thing].changed.add(name)
            replaced.append(f"{path}.{name}")
    is_training = {id(root): getattr(root, "training", False) for _, (_, root), _ in recorded}
    for path, (thing, root), record in recorded:
        for key in masters.keys() & record.get("masters", ()):
            if _fitted(saved["tensors"][key], masters[key], in_place=True) is not masters[key]:
                raise InputError(f"{key} has another shape or dtype than it was saved with.")
        if "gradients" in record:
            gradients.restore(path, thing, record["gradients"], saved["tensors"])
        for name, entry in record.get("changed", {}).items():
            if name != "training" or modes == "all" or is_training[id(root)]:
                try:
                    _restore_attribute(thing, name, entry, saved["tensors"])
                except UnsupportedValue as error:
                    raise InputError(f"The saved {path}.{name} {error}.") from None
    return replaced


def _restore_attribute(
    thing: Any, name: str, entry: Mapping[str, Any], table: Mapping[str, Tensor]
) -> None:
    holder, last = attributes.holder_of(thing, name)
    if holder is None or isinstance(getattr(holder, last, None), nn.Module | nn.Parameter):
        # The script has been edited, and keeps something else under this name.
        return
    in_place = entry.get("in_place", False)

    def tensor_for(node: Mapping[str, Any], current: Any) -> Tensor:
        tensor = table[node["key"]]
        if node["device"] != tensor.device.type and torch.accelerator.is_available():
            tensor = tensor.to(node["device"])
        return _fitted(tensor, current, in_place=in_place and node is entry["value"])

    value = plain.decode(entry["value"], getattr(holder, last, None), tensor_for, in_place=in_place)
    if entry.get("buffer") and isinstance(holder, nn.Module) and last not in holder._buffers:
        vars(holder).pop(last, None)
        holder.register_buffer(last, value, persistent=False)
    else:
        _set(holder, last, value)
    _LAUNCHES[thing].changed.add(name)


def _set(holder: Any, name: str, value: Any) -> None:
    if isinstance(holder, nn.Module) and name in holder._buffers:
        holder._buffers[name] = value
    elif isinstance(holder, Tensor):
        holder.requires_grad = value
    else:
        # A frozen dataclass, or a __setattr__ of the owner's own, has no say in a restore.
        vars(holder)[name] = value


def _fitted(saved: Tensor, current: Any, *, in_place: bool) -> Tensor:
    """Give a saved tensor the device and the sharding of the one that it replaces."""
    if saved is current or not tensors.is_dense(current) or tensors.local(current).is_meta:
        return saved
    mine, values = tensors.local(current), tensors.local(saved)
    fits = (mine.shape, mine.dtype) == (values.shape, values.dtype)
    if fits and in_place and tensors.is_writable(current) and not mine.is_inference():
        mine.copy_(values)
        return current  # type: ignore[no-any-return]
    if fits and isinstance(current, DTensor):
        sharded = torch.empty_like(current)
        tensors.local(sharded).copy_(values)
        return sharded
    return saved if saved.device.type != "cpu" and mine.is_cpu else saved.to(mine.device)
