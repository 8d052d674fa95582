"""What the ranks that saved a checkpoint held between them, gathered from their records."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from checkpace._checkpoints.layout import Damaged
from checkpace._store.manifest import Record, Stored
from checkpace._store.names import record_file
from checkpace._store.state import arrays

Within = Literal["module", "optimizer", "other"]
_PER_PARAMETER = ("params", "param_names")
"""The entries of an optimizer's group that are not settings."""


class Spot(NamedTuple):
    """Where in a record a node lies."""

    path: tuple[str, ...]
    within: Within = "other"
    personal: bool = False
    """Whether it was kept for each rank."""

    @property
    def name(self) -> str:
        return ".".join(self.path)

    def at(self, key: object) -> "Spot":
        return Spot((*self.path, str(key)), self.within, self.personal)


@dataclass
class SavedTensor:
    """A tensor's place in the state, and every version that the ranks had there."""

    name: str
    spot: Spot
    shape: tuple[int, ...]
    dtype: str
    trained: bool
    """Whether it required a gradient."""
    keys: dict[str, None]
    """The keys that its versions are stored under, in order and each once."""


@dataclass
class SavedModule:
    entries: dict[str, Any]
    split: bool = False
    """Whether the ranks had different entries, as the stages of a pipeline have."""

    def absorb(self, other: "SavedModule") -> None:
        self.split |= other.split or self.entries.keys() != other.entries.keys()
        self.entries = other.entries | self.entries


@dataclass
class SavedOptimizer:
    facts: dict[str, Any]
    """Its node, less the value."""
    settings: list[dict[str, Any]]
    """Each group's learning rate and so on."""
    parameters: dict[str | int, tuple[int, list[int]]]
    """Each parameter's group and shape, by its label."""
    states: dict[str | int, Any]
    split: bool
    """Whether the ranks may have trained different parameters."""
    divisible: bool
    """Whether any choice of its parameters makes an optimizer that is certainly right."""

    def absorb(self, other: "SavedOptimizer") -> None:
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
        return self.facts | {
            "parameters": [[[key, self.parameters[key][1]] for key in group] for group in members],
            "value": _mapping({"state": _mapping(states), "param_groups": groups}),
        }


@dataclass
class Holdings:
    """Its nodes name tensors by their stored keys. Where ranks differ, it has the first's node."""

    parts: dict[str, Any] = field(default_factory=dict)
    common: set[str] | None = None
    """The parts that every rank had."""
    tensors: dict[Spot, SavedTensor] = field(default_factory=dict)
    modules: dict[str, SavedModule] = field(default_factory=dict)
    optimizers: dict[str, SavedOptimizer] = field(default_factory=dict)

    @classmethod
    def of(cls, rank: int, record: Record, table: Mapping[str, Stored]) -> "Holdings":
        reader = _Reader(record.renamed, table, cls(common=set(record.state)))
        try:
            for name, node in record.state.items():
                reader.found.parts[name] = reader.read(node, Spot((name,)))
        except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
            raise Damaged(f"{record_file(rank)} is not valid: {error!r:.120}") from None
        return reader.found

    def absorb(self, other: "Holdings") -> None:
        """Add what later ranks held."""
        self.parts |= {name: node for name, node in other.parts.items() if name not in self.parts}
        if other.common is not None:
            self.common = other.common if self.common is None else self.common & other.common
        for spot, tensor in other.tensors.items():
            self.tensors.setdefault(spot, tensor).keys.update(tensor.keys)
        for name, module in other.modules.items():
            self.modules.setdefault(name, module).absorb(module)
        for name, optimizer in other.optimizers.items():
            self.optimizers.setdefault(name, optimizer).absorb(optimizer)

    def record_for(self, first: Record, wanted: Collection[str]) -> Record:
        """Return rank 0's record, in which a part that only some ranks had is there if wanted."""
        common = self.common or set()
        state = {k: node for k, node in self.parts.items() if k in common or k in wanted}
        return Record(state, first.rng, {})

    @property
    def has_personal_weights(self) -> bool:
        """Whether a module or an optimizer was kept for each rank, as ZeRO's shards are."""
        return any(optimizer.split for optimizer in self.optimizers.values()) or any(
            spot.personal and spot.within != "other" for spot in self.tensors
        )


@dataclass
class _Reader:
    """Walks one record, notes what it finds, and gives back each node with its stored keys."""

    renamed: Mapping[str, str]
    table: Mapping[str, Stored]
    found: Holdings

    def read(self, node: Any, spot: Spot) -> Any:
        if isinstance(node, list):
            return self._items(range(len(node)), node, spot)
        if not isinstance(node, dict):
            return node
        tag = node["$"]
        if tag == "tensor":
            return self._tensor(node, spot)
        if tag == "per_rank":
            return node | {"value": self.read(node["value"], spot._replace(personal=True))}
        if tag == "object":
            return node | {"value": self.read(node["value"], spot)}
        if tag == "module":
            return self._module(node, spot)
        if tag == "optimizer":
            return self._optimizer(node, spot)
        if tag in arrays.TAGS:
            return self._array(node, spot)
        if "items" in node:
            return self._container(node, spot)
        return node

    def _items(self, keys: Sequence[Any], items: list[Any], spot: Spot) -> list[Any]:
        return [
            self.read(item, spot.at(key)) if isinstance(item, dict | list) else item
            for key, item in zip(keys, items, strict=True)
        ]

    def _container(self, node: dict[str, Any], spot: Spot) -> dict[str, Any]:
        keys = node.get("keys", range(len(node["items"])))
        # A state_dict that stands in for its owner is known by its form.
        if "keys" in node and "state" in keys and "param_groups" in keys:
            spot = spot._replace(within="optimizer")
        elif node["$"] == "ordered_dict" and spot.within == "other":
            spot = spot._replace(within="module")
        return node | {"items": self._items(keys, node["items"], spot)}

    def _tensor(self, node: dict[str, Any], spot: Spot) -> dict[str, Any]:
        key = self.renamed.get(node["key"], node["key"])
        if key not in self.table:
            raise Damaged(f"the manifest lacks the tensor {key!r:.120}")
        stored = self.table[key]
        tensor = SavedTensor(
            spot.name, spot, stored.shape, stored.dtype, "grad" in node, {key: None}
        )
        self.found.tensors[spot] = tensor
        return node | {"key": key}

    def _array(self, node: dict[str, Any], spot: Spot) -> dict[str, Any]:
        """Describe each dense tensor that makes up an array as the array itself."""
        node = self._container(node, spot)
        # NumPy writes a dtype as a byte order, a letter for its kind, and a size.
        integral = node["$"] == "ndarray" and node["dtype"][1] not in "fc"
        for index in range(len(node["items"])):
            if tensor := self.found.tensors.get(spot.at(index)):
                tensor.name, tensor.shape = spot.name, tuple(node["shape"])
                tensor.dtype = "int" if integral else "float"
        return node

    def _module(self, node: dict[str, Any], spot: Spot) -> dict[str, Any]:
        value = self.read(node["value"], spot._replace(within="module"))
        self.found.modules[spot.name] = SavedModule(_entries(value))
        return node | {"value": value}

    def _optimizer(self, node: dict[str, Any], spot: Spot) -> dict[str, Any]:
        value = self.read(node["value"], spot._replace(within="optimizer"))
        entries = _entries(value)
        parameters = {
            label: (number, shape)
            for number, group in enumerate(node["parameters"])
            for label, shape in group
        }
        # A position means another parameter on each rank, and only a name is the same on all.
        named = all(isinstance(label, str) for label in parameters)
        states = _entries(entries["state"])
        # State that belongs to no one parameter cannot follow one. L-BFGS hides its in the first's.
        separate = (
            entries.keys() == {"state", "param_groups"}
            and states.keys() <= parameters.keys()
            and node["class"] != "LBFGS"
        )
        self.found.optimizers[spot.name] = SavedOptimizer(
            facts=node | {"value": None},
            settings=[
                {key: item for key, item in _entries(group).items() if key not in _PER_PARAMETER}
                for group in entries["param_groups"]
            ],
            parameters=parameters,
            states=states,
            split=spot.personal,
            divisible=named and separate,
        )
        return node | {"value": value}


def _entries(node: Mapping[str, Any]) -> dict[Any, Any]:
    """Open a mapping's node. A key that JSON lacks is a node too, and is given as its text."""
    keys = [str(key) if isinstance(key, dict) else key for key in node["keys"]]
    return dict(zip(keys, node["items"], strict=True))


def _mapping(entries: Mapping[Any, Any]) -> dict[str, Any]:
    return {"$": "dict", "keys": list(entries), "items": list(entries.values())}
