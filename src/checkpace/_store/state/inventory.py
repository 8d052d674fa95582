"""List what the ranks that saved a checkpoint held between them, going by their records."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from checkpace._checkpoints.layout import Damaged
from checkpace._store.manifest import RankRecord, StoredTensor
from checkpace._store.names import record_file
from checkpace._store.state import arrays

Within = Literal["module", "optimizer", "other"]
_PER_PARAMETER = ("params", "param_names")
"""The entries of an optimizer's group that are not settings."""


class TreePosition(NamedTuple):
    """Where in a rank's record a node lies."""

    path: tuple[str, ...]
    within: Within = "other"
    """The kind of object whose state_dict it is in."""
    per_rank: bool = False
    """Whether it was kept for each rank."""

    @property
    def name(self) -> str:
        return ".".join(self.path)

    def at(self, key: object) -> "TreePosition":
        return TreePosition((*self.path, str(key)), self.within, self.per_rank)


@dataclass
class SavedTensor:
    """A tensor's place in the state, and every version that the ranks had there."""

    name: str
    position: TreePosition
    shape: tuple[int, ...]
    dtype: str
    trained: bool
    """Whether it required a gradient."""
    keys: dict[str, None]
    """The keys that its versions are stored under, in order and each once."""


@dataclass
class SavedModule:
    """The nodes of a module's state_dict, from every rank that held a part of it."""

    entries: dict[str, Any]
    split: bool = False
    """Whether the ranks had different entries, as the stages of a pipeline have."""

    def merge(self, other: "SavedModule") -> None:
        self.split |= other.split or self.entries.keys() != other.entries.keys()
        self.entries = other.entries | self.entries


@dataclass
class SavedOptimizer:
    """An optimizer's state by parameter, from every rank that held a part of it."""

    header: dict[str, Any]
    """The optimizer's node, without its value."""
    settings: list[dict[str, Any]]
    """Each group's learning rate and so on."""
    parameters: dict[str | int, tuple[int, list[int]]]
    """Each parameter's group and shape, by its label."""
    states: dict[str | int, Any]
    split: bool
    """Whether the ranks may have trained different parameters."""
    divisible: bool
    """Whether its state can be shared out by parameter with no risk of changing the training."""

    def merge(self, other: "SavedOptimizer") -> None:
        self.split |= other.split or self.parameters.keys() != other.parameters.keys()
        self.divisible &= other.divisible and self.settings == other.settings
        self.parameters = other.parameters | self.parameters
        self.states = other.states | self.states

    def node_for(self, labels: Sequence[str | int]) -> dict[str, Any] | None:
        """Make the node of an optimizer that trained just these parameters, if it can be done."""
        if not (self.split and self.divisible and self.parameters.keys() >= set(labels)):
            return None
        members: list[list[str | int]] = [[] for _ in self.settings]
        for label in labels:
            members[self.parameters[label][0]].append(label)
        states = {label: self.states[label] for label in labels if label in self.states}
        groups = [
            _mapping(settings | {"params": group})
            for settings, group in zip(self.settings, members, strict=True)
        ]
        return self.header | {
            "parameters": [[[key, self.parameters[key][1]] for key in group] for group in members],
            "value": _mapping({"state": _mapping(states), "param_groups": groups}),
        }


@dataclass
class Inventory:
    """The parts, tensors, modules and optimizers that one or more ranks saved.

    Its nodes name tensors by their stored keys. Where ranks differ, it has the lowest rank's node.
    """

    common: set[str]
    """The parts that every rank had."""
    parts: dict[str, Any] = field(default_factory=dict)
    tensors: dict[TreePosition, SavedTensor] = field(default_factory=dict)
    modules: dict[str, SavedModule] = field(default_factory=dict)
    optimizers: dict[str, SavedOptimizer] = field(default_factory=dict)
    unlisted: dict[str, dict[str, Any]] = field(default_factory=dict)

    @classmethod
    def of(cls, rank: int, record: RankRecord, table: Mapping[str, StoredTensor]) -> "Inventory":
        """List what one rank saved."""
        walker = _RecordWalker(record, table, cls(common=set(record.state)))
        try:
            for name, node in record.state.items():
                walker.inventory.parts[name] = walker.read(node, TreePosition((name,)))
            walker.inventory.unlisted = {
                "owners": record.unlisted.get("owners", {}),
                "tensors": {
                    name: node | {"key": record.stored_key(node["key"])}
                    for name, node in record.unlisted.get("tensors", {}).items()
                },
            }
        except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
            raise Damaged(f"{record_file(rank)} is not valid: {error!r:.120}") from None
        return walker.inventory

    def merge(self, other: "Inventory") -> None:
        """Add what later ranks held."""
        self.parts |= {name: node for name, node in other.parts.items() if name not in self.parts}
        self.common &= other.common
        for position, tensor in other.tensors.items():
            self.tensors.setdefault(position, tensor).keys.update(tensor.keys)
        for name, module in other.modules.items():
            self.modules.setdefault(name, module).merge(module)
        for name, optimizer in other.optimizers.items():
            self.optimizers.setdefault(name, optimizer).merge(optimizer)
        for section, items in other.unlisted.items():
            self.unlisted[section] = items | self.unlisted.get(section, {})

    def record_for(self, first: RankRecord, wanted: Collection[str]) -> RankRecord:
        """Make the record that a rank restores on another world size.

        It has the parts that every rank saved, and those of the others that are `wanted`.
        """
        state = {
            name: node for name, node in self.parts.items() if name in self.common or name in wanted
        }
        return RankRecord(state, first.rng, {}, self.unlisted)

    @property
    def has_per_rank_weights(self) -> bool:
        """Tell whether a module or an optimizer was kept for each rank, as ZeRO's shards are."""
        return any(optimizer.split for optimizer in self.optimizers.values()) or any(
            position.per_rank and position.within != "other" for position in self.tensors
        )


@dataclass
class _RecordWalker:
    """Adds one record's contents to an inventory."""

    record: RankRecord
    table: Mapping[str, StoredTensor]
    inventory: Inventory

    def read(self, node: Any, position: TreePosition) -> Any:
        """Note what a node holds, and return it with each tensor under its stored key."""
        if isinstance(node, list):
            return self._items(range(len(node)), node, position)
        if not isinstance(node, dict):
            return node
        tag = node["$"]
        if tag == "tensor":
            return self._tensor(node, position)
        if tag == "per_rank":
            return node | {"value": self.read(node["value"], position._replace(per_rank=True))}
        if tag == "object":
            return node | {"value": self.read(node["value"], position)}
        if tag == "module":
            return self._module(node, position)
        if tag == "optimizer":
            return self._optimizer(node, position)
        if tag in arrays.TAGS:
            return self._array(node, position)
        if "items" in node:
            return self._container(node, position)
        return node

    def _items(self, keys: Sequence[Any], items: list[Any], position: TreePosition) -> list[Any]:
        return [
            self.read(item, position.at(key)) if isinstance(item, dict | list) else item
            for key, item in zip(keys, items, strict=True)
        ]

    def _container(self, node: dict[str, Any], position: TreePosition) -> dict[str, Any]:
        keys = node.get("keys", range(len(node["items"])))
        # A state_dict that stands in for its owner is known by its form.
        if "keys" in node and "state" in keys and "param_groups" in keys:
            position = position._replace(within="optimizer")
        elif node["$"] == "ordered_dict" and position.within == "other":
            position = position._replace(within="module")
        return node | {"items": self._items(keys, node["items"], position)}

    def _tensor(self, node: dict[str, Any], position: TreePosition) -> dict[str, Any]:
        key = self.record.stored_key(node["key"])
        if key not in self.table:
            raise Damaged(f"the manifest lacks the tensor {key!r:.120}")
        stored = self.table[key]
        tensor = SavedTensor(
            position.name, position, stored.shape, stored.dtype, "grad" in node, {key: None}
        )
        self.inventory.tensors[position] = tensor
        return node | {"key": key}

    def _array(self, node: dict[str, Any], position: TreePosition) -> dict[str, Any]:
        """Describe each dense tensor that makes up an array as the array itself."""
        node = self._container(node, position)
        # NumPy writes a dtype as a byte order, a letter for its kind, and a size.
        integral = node["$"] == "ndarray" and node["dtype"][1] not in "fc"
        for index in range(len(node["items"])):
            if tensor := self.inventory.tensors.get(position.at(index)):
                tensor.name, tensor.shape = position.name, tuple(node["shape"])
                tensor.dtype = "int" if integral else "float"
        return node

    def _module(self, node: dict[str, Any], position: TreePosition) -> dict[str, Any]:
        value = self.read(node["value"], position._replace(within="module"))
        self.inventory.modules[position.name] = SavedModule(_entries(value))
        return node | {"value": value}

    def _optimizer(self, node: dict[str, Any], position: TreePosition) -> dict[str, Any]:
        value = self.read(node["value"], position._replace(within="optimizer"))
        entries = _entries(value)
        parameters = {
            label: (number, shape)
            for number, group in enumerate(node["parameters"])
            for label, shape in group
        }
        # A position means another parameter on each rank, and only a name is the same on all.
        named = all(isinstance(label, str) for label in parameters)
        states = _entries(entries["state"])
        # State that belongs to no one parameter cannot follow one. L-BFGS keeps such state
        # under its first parameter.
        separate = (
            entries.keys() == {"state", "param_groups"}
            and states.keys() <= parameters.keys()
            and node["class"] != "LBFGS"
        )
        self.inventory.optimizers[position.name] = SavedOptimizer(
            header=node | {"value": None},
            settings=[
                {key: item for key, item in _entries(group).items() if key not in _PER_PARAMETER}
                for group in entries["param_groups"]
            ],
            parameters=parameters,
            states=states,
            split=position.per_rank,
            divisible=named and separate,
        )
        return node | {"value": value}


def _entries(node: Mapping[str, Any]) -> dict[Any, Any]:
    """Return a mapping node's items by key. A key that is itself a node is given as its text."""
    keys = [str(key) if isinstance(key, dict) else key for key in node["keys"]]
    return dict(zip(keys, node["items"], strict=True))


def _mapping(entries: Mapping[Any, Any]) -> dict[str, Any]:
    return {"$": "dict", "keys": list(entries), "items": list(entries.values())}
