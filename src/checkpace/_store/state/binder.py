"""Match a saved state with the running one. Nothing changes until `apply`."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import (
    Callable,
    Collection,
    Hashable,
    Iterable,
    Mapping,
    MutableMapping,
    Sequence,
)
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from checkpace._store.manifest import Manifest, Record
from checkpace._store.per_rank import PerRank
from checkpace._store.state import (
    arrays,
    containers,
    holders,
    leaves,
    modules,
    rng,
    tensors,
)
from checkpace._store.state.holders import is_stateful
from checkpace._store.state.holdings import Holdings
from checkpace._store.state.leaves import Unsupported
from checkpace._store.state.modules import DEEPEST, Path, dotted
from checkpace._store.state.slots import Slot, Slots, sharded_among

Make = Callable[[], Any]
"""Gives the restored value, once the tensors have been read."""

RNG = "rng"
RUN = "checkpace.run"
"""The part that a Run adds. Either side may lack it."""
STATEFUL = ("module", "optimizer", "object")


class Place(NamedTuple):
    path: Path
    owned: bool = False
    """Inside a state_dict. Values are made anew, and their owner judges them."""
    parameter: Tensor | None = None
    fillable: Mapping[Hashable, bool] = {}
    """The owner's tensors that are read into all the same, and whether each has to fit."""
    sharded: Sequence[DTensor] = ()
    """The parameters of the optimizers that the owner holds."""

    def at(self, key: Any) -> "Place":
        return Place((*self.path, key), *self[1:])


class Resized(NamedTuple):
    rank: int
    """This rank, in the new world."""
    holdings: Holdings


class Binder(ABC):
    """`resized` is None where the world size is the one that saved."""

    def __init__(
        self,
        state: MutableMapping[str, Any],
        manifest: Manifest,
        record: Record,
        skip: Collection[str],
        resized: Resized | None,
    ) -> None:
        self.slots = Slots(manifest.tensors)
        self.problems: list[str] = []
        self.left_alone: list[str] = []
        self.weights_left_alone: list[str] = []
        self.skipped = {name for name in skip if name == RNG or name in record.state}
        self.unused = [name for name in record.state if name not in (*state, *skip, RUN)]
        self._state, self._record, self._skip, self._resized = state, record, skip, resized
        self._alike = manifest.alike
        self._names = modules.parameter_names(state)
        self._direct = {id(each) for each in modules.modules_in(state)}
        self._parameters: dict[Path, Tensor] = {}
        self._adopted: dict[int, Any] = {}
        saved = {name: node for name, node in record.state.items() if name in state}
        current = {name: part for name, part in state.items() if name != RUN or name in saved}
        self._parts = self._children(saved, current, Place(()), strict=True)
        self.problems += self.slots.claim()

    def apply(self) -> None:
        for name, make in self._parts.items():
            if (value := make()) is not self._state[name]:
                self._state[name] = value
        # Last, since a load_state_dict may draw random numbers.
        if RNG not in self._skip:
            if "cuda" in self._record.rng and torch.cuda.is_available():
                torch.cuda.init()
            for name, generator in rng.of_the_process().items():
                if node := self._record.rng.get(name):
                    rng.restore(generator, node, self._salt(("", name)))

    def _salt(self, path: Path) -> int | None:
        if self._resized is None:
            return None
        # Ranks that drew the same numbers may depend on doing so.
        return 0 if dotted(path) in self._alike else self._resized.rank + 1

    def _bind(self, node: Any, current: Any, place: Place) -> Make:
        try:
            if len(place.path) > DEEPEST:
                raise Unsupported(f"is nested over {DEEPEST} deep")
            return self._by_tag(node, current, place)
        except Unsupported as error:
            self.problems.append(f"{dotted(place.path)} {error}")
            return lambda: current

    def _by_tag(self, node: Any, current: Any, place: Place) -> Make:
        tag = tag_of(node)
        if tag == "per_rank" and self._resized and not self._can_place(current, place):
            self.left_alone.append(dotted(place.path))
            if isinstance(current, PerRank) and _holds_parameters(current):
                self.weights_left_alone.append(dotted(place.path))
            return lambda: current
        if tag == "per_rank":
            return self._bind(node["value"], current, place)
        if isinstance(current, PerRank):
            return partial(_set_value, current, self._bind(node, current.value, place))
        if tag == "tensor":
            return self._tensor(node, current, place)
        if tag == "generator":
            return self._generator(node, current, place)
        if is_stateful(current):
            return partial(_keeping, current, self._stateful(node, holders.adapted(current), place))
        if tag in STATEFUL:
            if current is not None and not isinstance(current, Mapping):
                raise changed_kind(current, node)
            return self._bind(node["value"], current, place)
        if tag == "code":
            return lambda: current
        if leaves.is_leaf_node(node):
            if not place.owned and _is_live(current):
                raise changed_kind(current, node)
            value = leaves.decode(node)
            return lambda: value
        return self._container(node, current, place)

    def _tensor(self, node: Mapping[str, Any], current: Any, place: Place) -> Make:
        if not tensors.is_dense(current):
            if not place.owned and _is_live(current):
                raise changed_kind(current, node)
            current = None
        key = self._record.renamed.get(node["key"], node["key"])
        in_place = strict = current is not None and not place.owned
        parameter = place.parameter
        if current is None and place.sharded and self.slots.table[key].shape:
            parameter = sharded_among(place.sharded, self.slots.table[key], node)
        elif current is not None and place.fillable:
            identity = tensors.identity(current)
            in_place, strict = identity in place.fillable, place.fillable.get(identity, False)
        slot = Slot(dotted(place.path), key, node, current, in_place, strict, parameter)
        self.slots.add(slot)
        return lambda: slot.tensor

    def _generator(self, node: dict[str, Any], current: Any, place: Place) -> Make:
        if not rng.fits(current, node):
            if not place.owned and _is_live(current):
                raise changed_kind(current, node)
            current = rng.new(node)
        return partial(rng.restore, current, node, self._salt(place.path))

    def _container(self, node: Any, current: Any, place: Place) -> Make:
        facts, saved = self._open(node, place)
        if facts["$"] in arrays.TAGS:
            if not place.owned and _is_live(current) and not isinstance(current, Tensor):
                raise changed_kind(current, node)
            makes = self._children(saved, {}, Place(place.path, owned=True), strict=False)
            make, adopt = partial(arrays.join, facts), arrays.adopt
        else:
            pieces = containers.split(current)
            strict = not place.owned and _is_live(current)
            if strict and not pieces:
                raise changed_kind(current, node)
            children = pieces.by_key() if pieces else {}
            if isinstance(current, defaultdict) and current.default_factory and not strict:
                # Only the factory can make the defaultdicts inside it.
                inner = (key for key, item in saved.items() if tag_of(item) == "dict")
                children = {key: current.default_factory() for key in inner} | children
            makes = self._children(saved, children, place, strict=strict)
            make, adopt = containers.maker(facts, list(makes), current), containers.adopt
            if facts["$"] == "enum":
                member = _member(make, makes[0]())
                return lambda: member
        # Two places may share one list now, and have held different ones then.
        in_place = not place.owned and self._adopted.setdefault(id(current), node) == node

        def finish() -> Any:
            new = make([each() for each in makes.values()])
            return adopt(current, new) if in_place else new

        return finish

    def _open(self, node: Any, place: Place) -> tuple[Mapping[str, Any], dict[Any, Any]]:
        if isinstance(node, list):
            return {"$": "list"}, dict(enumerate(node))
        if "keys" not in node:
            return node, dict(enumerate(node["items"]))
        inner = Place(place.path, owned=True)
        keys = [key if type(key) is str else self._bind(key, None, inner)() for key in node["keys"]]
        return node, dict(zip(keys, node["items"], strict=True))

    def _children(
        self, saved: Mapping[Any, Any], current: Mapping[Any, Any], place: Place, *, strict: bool
    ) -> dict[Any, Make]:
        makes: dict[Any, Make] = {}
        for key in {**current, **saved} if strict else {**saved, **current}:
            at = place.at(key)
            if self._parameters and at.path in self._parameters:
                at = at._replace(parameter=self._parameters[at.path])
            if self._skip and self._is_skipped(at.path):
                if key in current:
                    makes[key] = partial(current.get, key)
                    self._spare(current[key], at.path)
            elif key in saved and (key in current or not strict):
                makes[key] = self._bind(saved[key], current.get(key), at)
            elif strict:
                where = "checkpoint" if key in current else "state"
                self.problems.append(f"{dotted(at.path)} is not in the {where}")
        return makes

    def _is_skipped(self, path: Path) -> bool:
        name = dotted(path)
        found = {each for each in self._skip if name == each or name.startswith(f"{each}.")}
        self.skipped |= found
        return bool(found)

    def _spare(self, value: Any, path: Path) -> None:
        found = holders.tensors_of(value) if isinstance(value, nn.Module) else [value]
        for tensor in filter(tensors.is_dense, found):
            self.slots.spared[tensors.identity(tensor)] = dotted(path)

    @abstractmethod
    def _can_place(self, current: Any, place: Place) -> bool:
        """Whether what was kept for each rank can be shared out among another number of them."""

    @abstractmethod
    def _stateful(self, node: Any, owner: Any, place: Place) -> Make:
        """A function that loads the node into an object with a state_dict."""


def read_skip(skip: str | Iterable[str] | None) -> set[str]:
    return {skip} if isinstance(skip, str) else set(skip or ())


def tag_of(node: Any) -> str | None:
    return node["$"] if isinstance(node, dict) else None


def _keeping(owner: Any, load: Make) -> Any:
    load()
    return owner


def _member(make: Callable[[list[Any]], Any], value: Any) -> Any:
    try:
        return make([value])
    except ValueError:
        raise Unsupported(f"was saved as {value!r:.60}, which its enum lacks") from None


def _set_value(holder: PerRank[Any], make: Make) -> PerRank[Any]:
    holder.value = make()
    return holder


def _holds_parameters(value: PerRank[Any]) -> bool:
    found = modules.modules_in({"": value})
    return any(next(module.parameters(), None) is not None for module in found)


def _is_live(value: Any, depth: int = 0) -> bool:
    """Whether it is, or holds, something that is restored in place and so must be matched."""
    if leaves.is_leaf(value) or depth > DEEPEST:
        return False
    if isinstance(value, Tensor) or is_stateful(value) or rng.is_generator(value):
        return True
    pieces = containers.split(value)
    return pieces is not None and any(_is_live(item, depth + 1) for item in pieces.items)


def changed_kind(current: Any, node: Any) -> Unsupported:
    then = type(node).__name__
    if isinstance(node, dict):
        then = node.get("class") or node.get("kind") or node["$"]
    return Unsupported(f"is of type {type(current).__name__}, and was saved as {then}")
