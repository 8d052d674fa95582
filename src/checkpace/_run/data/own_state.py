"""Find the state that a loader's objects keep in their attributes, and put it back.

A sampler may shuffle with its own generator, count its epochs, or shuffle one list again and again.
None of that is in a state_dict. Apart from generators, only what has changed since the launch is
kept, so that a value which the user edits between launches stays the script's.
"""

import base64
import io
import operator
import random
import re
from collections.abc import Iterator, MutableMapping
from functools import cache, partial
from types import CodeType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct, field
from torch import Generator, Tensor, nn
from torch.utils.data import DataLoader, Dataset, get_worker_info

from checkpace._run.data import contents
from checkpace._store.state import rng

_MAX_DEPTH = 7
_MAX_WIDTH = 32
_MAX_OBJECTS = 2000
_MAX_ORDER = 20_000_000
_MAX_SAMPLER_ITEMS = 5_000_000
_MAX_STREAM_ITEMS = 500_000
_MAX_FUNCTIONS = 64
_LIBRARIES = ("torch.", "torchdata.", "datasets.", "accelerate.", "lightning.", "tqdm.")
_LOADER_PARTS = (
    "base_dataloader",
    "generator",
    "synchronized_generator",
    "sampler",
    "batch_sampler",
    "dataset",
    "collate_fn",
    "iteration",
)
"""The rest of a DataLoader's attributes are its settings, and its own bookkeeping."""
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, Generator)
_DATA_METHODS = ("__iter__", "__next__", "__getitem__", "__getitems__", "__call__")
_NOT_DATA = ("logging", "threading", "multiprocessing", "torch.utils.data.dataloader", "checkpace")
_COUNTER = re.compile(r"epoch|seed|iter|pass|cycle", re.IGNORECASE)


class OwnState(Struct):
    """What a loader's objects held at one moment, by the path of each attribute."""

    generators: dict[str, Any] = field(default_factory=dict)
    numbers: dict[str, int | float] = field(default_factory=dict)
    orders: dict[str, str] = field(default_factory=dict)
    """An array of indices, or the places that a list's items had at launch, as base64."""
    contents: dict[str, str] = field(default_factory=dict)
    """Other plain data of samplers and streams. It is read only between epochs."""

    @property
    def has_other_numbers(self) -> bool:
        """Whether it holds values that are neither a sampler's nor named like a counter."""
        return not all(map(_is_counter, [*self.numbers, *self.contents]))


class _Attribute(NamedTuple):
    holder: MutableMapping[Any, Any]
    name: Any

    @property
    def value(self) -> Any:
        return self.holder.get(self.name)


class Attributes:
    """The attributes of a loader, or of a worker's dataset, and the values that they began with."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._found = dict(_walk(root, "", 0, set()))
        self._at_launch = {path: _copy(found.value) for path, found in self._found.items()}
        self._outlines = {path: _outline(found.value) for path, found in self._found.items()}
        self._contents_at_launch = self._contents()

    @property
    def inner_loaders(self) -> dict[str, DataLoader[Any]]:
        """The DataLoaders that the root holds, by path."""
        values = {path: found.value for path, found in self._found.items()}
        return {path: value for path, value in values.items() if isinstance(value, DataLoader)}

    def iterators(self) -> list[Iterator[Any]]:
        """List the iterators that the script's own samplers, streams and wrappers hold."""
        return [
            found.value
            for path, found in self._found.items()
            if isinstance(found.value, Iterator)
            and not isinstance(found.value, io.IOBase)
            and not _is_scripts_iterable(found.value)
            and _is_scripts_iterable(self._owner(path))
        ]

    @property
    def order_bytes(self) -> int:
        """The most that the orders can take in a state."""
        sized = (list, np.ndarray)
        return sum(11 * len(copy) for copy in self._at_launch.values() if isinstance(copy, sized))

    def generators(self) -> OwnState:
        """Read the generators alone, among the attributes that were found last."""
        values = {path: found.value for path, found in self._found.items()}
        return OwnState({path: rng.encode(value) for path, value in values.items() if _owns(value)})

    def read(self, *, between_epochs: bool = False) -> OwnState:
        """Read the generators, and the other values that have changed since the launch."""
        self._found = dict(_walk(self._root, "", 0, set()))
        state = self.generators()
        with_caches = set()
        plain = self._contents() if between_epochs else {}
        for path, found in self._found.items():
            value, at_launch = found.value, self._at_launch.get(path)
            if type(value) in (int, float):
                if value != at_launch:
                    state.numbers[path] = value
            elif (order := _changed_order(value, at_launch)) is not None:
                state.orders[path] = base64.b64encode(order.astype("<i8").tobytes()).decode()
            elif path in plain:
                if found.value is not None and plain[path] != self._contents_at_launch.get(path):
                    state.contents[path] = plain[path]
            elif path not in state.generators and _outline(value) != self._outlines.get(path):
                with_caches.add(path.rpartition(".")[0])
        # A number may say which shard is in a cache, and would be false without that cache.
        for values in (state.numbers, state.contents):
            for path in list(values):
                if path.rpartition(".")[0] in with_caches and not _is_counter(path):
                    del values[path]
        return state

    def write(self, state: OwnState, *, all_numbers: bool = False) -> None:
        """Put a state back. Without `all_numbers`, it sets only those that surely count epochs."""
        # Lists come first, as the paths of their items depend on their order.
        for path, text in state.orders.items():
            if found := self._found.get(path):
                order = np.frombuffer(base64.b64decode(text), "<i8")
                _put_order(found.value, self._at_launch.get(path), order)
        self._found = dict(_walk(self._root, "", 0, set()))
        for path, text in state.contents.items():
            if (all_numbers or _is_counter(path)) and (found := self._find_or_add(path)):
                found.holder[found.name] = contents.decode(text, found.value)
        for path, number in state.numbers.items():
            found = self._find_or_add(path)
            if found and (all_numbers or _is_counter(path)):
                found.holder[found.name] = number
        for path, node in state.generators.items():
            if found := self._find_or_add(path):
                if found.value is None:
                    # The object makes its generator on first use, which has not come yet.
                    found.holder[found.name] = rng.new(node)
                if rng.fits(found.value, node):
                    rng.restore(found.value, node, None)

    def reset(self) -> None:
        """Put back the values of the launch, after a try that went wrong."""
        for path, found in self._found.items():
            value, at_launch = found.value, self._at_launch.get(path)
            if type(value) in (int, float) and type(at_launch) in (int, float):
                found.holder[found.name] = at_launch
            elif _changed_order(value, at_launch) is not None:
                order = np.arange(len(value)) if isinstance(value, list) else at_launch
                _put_order(value, at_launch, np.asarray(order))
        for path, text in self._contents().items():
            found, first = self._found[path], self._contents_at_launch.get(path, text)
            if text != first:
                found.holder[found.name] = contents.decode(first, found.value)

    def _owner(self, path: str) -> Any:
        owner = path.rpartition(".")[0]
        if not owner:
            return self._root
        return self._found[owner].value if owner in self._found else None

    def _find_or_add(self, path: str) -> _Attribute | None:
        """Find an attribute, or the place for one that its object makes on first use."""
        if path in self._found:
            return self._found[path]
        owner = self._owner(path)
        if _is_scripts_iterable(owner) and hasattr(owner, "__dict__"):
            return _Attribute(vars(owner), path.rpartition(".")[2])
        return None

    def _contents(self) -> dict[str, str]:
        """Encode the containers of the script's own samplers, streams and wrappers."""
        texts = {}
        for path, found in self._found.items():
            owner = self._owner(path)
            if isinstance(found.value, int | float | str) or not _is_scripts_iterable(owner):
                continue
            is_sampler = path.rpartition(".")[0].endswith("sampler")
            most_items = _MAX_SAMPLER_ITEMS if is_sampler else _MAX_STREAM_ITEMS
            if text := contents.encode(found.value, most_items):
                texts[path] = text
        return texts


def _is_scripts_iterable(owner: Any) -> bool:
    """Tell whether an object goes through epochs, and is not of a library that is known here."""
    kind = type(owner)
    if kind.__module__ in ("builtins", "itertools") or kind.__module__.startswith(_LIBRARIES):
        return False
    return hasattr(kind, "__iter__") or hasattr(kind, "set_epoch")


def _is_counter(path: str) -> bool:
    owner, _, name = path.rpartition(".")
    return owner.endswith("sampler") or bool(_COUNTER.search(name))


def _outline(value: Any) -> tuple[int, int] | None:
    """Note enough of a value to tell that it was replaced, or that a container has grown."""
    if value is None or type(value) in (bool, int, float, str):
        return None
    return id(value), len(value) if isinstance(value, dict | list | set) else 0


def _owns(value: Any) -> bool:
    """Tell whether a value is a generator, other than one of the process's or the system's."""
    if not isinstance(value, _GENERATORS) or isinstance(value, random.SystemRandom):
        return False
    return all(value is not shared for shared in rng.of_the_process().values())


def _walk(owner: Any, path: str, depth: int, seen: set[int]) -> Iterator[tuple[str, _Attribute]]:
    """Yield the attributes of `owner` and of the objects below it, with their paths."""
    if depth > _MAX_DEPTH or id(owner) in seen or len(seen) > _MAX_OBJECTS:
        return
    holders = _holders(owner)
    if holders:
        seen.add(id(owner))
    for holder, names in holders:
        for name in names:
            inner = f"{path}.{name}" if path else str(name)
            yield inner, _Attribute(holder, name)
            yield from _walk(holder[name], inner, depth + 1, seen)


def _holders(owner: Any) -> list[tuple[MutableMapping[Any, Any], list[Any]]]:
    """List the mappings that hold an object's parts, each with the names to look at."""
    if isinstance(owner, list | tuple):
        # A long list holds samples, unless it is a ConcatDataset's.
        is_short = len(owner) <= _MAX_WIDTH
        has_datasets = not is_short and len(owner) < _MAX_OBJECTS and isinstance(owner[0], Dataset)
        objects = dict(enumerate(owner)) if is_short or has_datasets else {}
        return [(objects, [place for place in objects if hasattr(objects[place], "__dict__")])]
    if type(owner) is dict:
        items = owner.items() if len(owner) <= _MAX_WIDTH else ()
        return [(owner, [key for key, item in items if hasattr(item, "__dict__") or _owns(item)])]
    if isinstance(owner, MethodType):
        return [({"self": owner.__self__}, ["self"])]
    if isinstance(owner, FunctionType):
        return [_named_by(_with_helpers([owner], None), None)]
    if isinstance(owner, partial):
        parts = {"func": owner.func, "keywords": owner.keywords}
        parts |= {f"arg{place}": argument for place, argument in enumerate(owner.args)}
        return [(parts, list(parts))]
    attributes = None if isinstance(owner, GeneratorType) else getattr(owner, "__dict__", None)
    if not isinstance(attributes, dict) or isinstance(owner, ModuleType | type | Tensor):
        return []
    if isinstance(owner, DataLoader):
        names = [name for name in _LOADER_PARTS if name in attributes]
        if _is_scripts_iterable(owner):
            public = [name for name in attributes if not name.startswith("_")]
            names += [name for name in public if isinstance(attributes[name], Iterator)]
        return [(attributes, names)]
    if rng.is_generator(owner) or type(owner).__module__.startswith(_NOT_DATA):
        return []
    if isinstance(owner, nn.Module) and next(owner.parameters(), None) is not None:
        # This is a model that makes the data. A transform is a module with no parameters.
        return []
    kind: type = type(owner)
    named, names = _named_by(_data_methods(kind), kind)
    return [(attributes, list(attributes)), (named, [n for n in names if n not in attributes])]


@cache
def _data_methods(kind: type) -> list[FunctionType]:
    return _with_helpers([getattr(kind, name, None) for name in _DATA_METHODS], kind)


def _with_helpers(candidates: list[Any], kind: type | None) -> list[FunctionType]:
    """List some functions, and those of the script that they call, directly or not."""
    functions = [function for function in candidates if isinstance(function, FunctionType)]
    for function in functions:
        if str(function.__module__).startswith(_LIBRARIES):
            continue
        for value in _variables(function, kind).values():
            is_new = isinstance(value, FunctionType) and value not in functions
            if is_new and len(functions) < _MAX_FUNCTIONS:
                functions.append(value)
    return functions


def _named_by(functions: list[FunctionType], kind: type | None) -> tuple[dict[str, Any], list[str]]:
    """Find the generators that functions name, and the transforms, which may hold more."""
    found = {
        name: value
        for function in functions
        for name, value in _variables(function, kind).items()
        if _owns(value) or _is_transform(value)
    }
    return found, list(found)


def _is_transform(value: Any) -> bool:
    module = str(type(value).__module__)
    return callable(value) and not isinstance(value, type) and module not in ("builtins", "typing")


def _variables(function: FunctionType, kind: type | None) -> dict[str, Any]:
    """Look up what a function names among its globals, in its closure, and in its class."""
    found: dict[str, Any] = {}
    scopes = [function.__globals__, *map(vars, kind.__mro__ if kind else ())]
    codes = [function.__code__]
    for code in codes:
        # Comprehensions and inner functions have code of their own.
        codes.extend(inner for inner in code.co_consts if isinstance(inner, CodeType))
        for name in code.co_names:
            found[name] = next((scope[name] for scope in scopes if name in scope), None)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:
            continue  # The variable has no value yet.
    return found


def _as_indices(value: Any) -> np.ndarray | None:
    """View an array or a tensor of whole numbers, which could be an order, as a flat array."""
    if type(value) is Tensor and value.is_cpu and not value.is_floating_point():
        if value.is_sparse or value.is_quantized:
            return None
        # What a worker shares with the main process, such as an epoch, is that one's to set.
        if get_worker_info() and value.is_shared():  # type: ignore[no-untyped-call]
            return None
        value = value.numpy()
    # A subclass may be a file that is mapped into memory, and far too large to copy.
    if type(value) is not np.ndarray or value.dtype.kind not in "iu" or value.ndim > 1:
        return None
    return np.atleast_1d(value) if value.size <= _MAX_ORDER and value.flags.writeable else None


def _copy(value: Any) -> Any:
    """Copy a value far enough to tell later whether it has changed."""
    if type(value) in (int, float):
        return value
    if type(value) is list and 1 < len(value) <= _MAX_ORDER:
        return list(value)
    indices = _as_indices(value)
    return None if indices is None else indices.copy()


def _changed_order(value: Any, at_launch: Any) -> np.ndarray | None:
    """Give an array's new indices, or a list's new order. Return None if it has neither."""
    if isinstance(at_launch, np.ndarray):
        indices = _as_indices(value)
        if indices is None or indices.shape != at_launch.shape:
            return None
        return None if np.array_equal(indices, at_launch) else indices
    if not (type(value) is list and type(at_launch) is list and len(value) == len(at_launch)):
        return None
    if all(map(operator.is_, value, at_launch)):
        return None
    places = {id(item): place for place, item in enumerate(at_launch)}
    order = np.fromiter((places.get(id(item), -1) for item in value), np.int64, len(value))
    return order if order.min() >= 0 else None


def _put_order(value: Any, at_launch: Any, order: np.ndarray) -> None:
    """Arrange a list or an array in place. One of another length is left alone."""
    if type(value) is list and type(at_launch) is list and len(at_launch) == len(order):
        value[:] = [at_launch[place] for place in order.tolist()]
    elif (indices := _as_indices(value)) is not None and indices.shape == order.shape:
        indices[:] = order
