"""Take containers apart for a save, and put them together again for a restore."""

import copy
import dataclasses
import sys
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from enum import Enum
from itertools import chain
from types import SimpleNamespace
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from checkpace._store.state import leaves
from checkpace._store.state.leaves import UnsupportedValue


class Contents(NamedTuple):
    """A container taken apart. `keys` is None for one whose items go by position."""

    header: dict[str, Any]
    """The tag, under "$", and whatever else is needed to make the container again."""
    items: Sequence[Any]
    keys: Sequence[Any] | None = None

    def by_key(self) -> dict[Any, Any]:
        keys = range(len(self.items)) if self.keys is None else self.keys
        return dict(zip(keys, self.items, strict=True))


_Constructor = Callable[[list[Any]], Any]

_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}
_NAMESPACES = {"namespace": SimpleNamespace, "arguments": Namespace}
_FACTORIES = {kind.__name__: kind for kind in (int, float, str, list, dict, set)}
_FOUND_CLASSES: WeakValueDictionary[tuple[str, str], type] = WeakValueDictionary()
_TAGS = {kind: tag for tag, kind in (_MAPPINGS | _NAMESPACES).items()}
PLAIN_DEPTH = 4
"""`are_plain` looks through this many levels of containers."""


def are_plain(items: Sequence[Any]) -> bool:
    """Tell whether these are only leaves, and lists, tuples and dicts of those, with text for keys.

    A history of a million tuples is such data. This looks at a whole level at a time, which is many
    times faster than a walk, and spares the walks that would find nothing there.
    """
    for depth in range(PLAIN_DEPTH):
        kinds = set(map(type, items))
        nesting = kinds & {list, tuple, dict}
        if not leaves.all_are_leaves(kinds - nesting):
            return False
        if not nesting:
            return True
        if kinds != nesting:
            items = [item for item in items if type(item) in nesting]
        if depth:
            # Without this, containers that hold one another would multiply at each level.
            items = list({id(item): item for item in items}.values())
        if dict in nesting:
            keys = chain.from_iterable(item for item in items if type(item) is dict)
            if not set(map(type, keys)) <= {str}:
                return False
            items = [item.values() if type(item) is dict else item for item in items]
        # The last level is the longest, and need not be listed.
        if leaves.all_are_leaves(set(map(type, chain.from_iterable(items)))):
            return True
        items = list(chain.from_iterable(items))
    return False


def split(value: Any) -> Contents | None:
    """Take a container apart, or return None if the value is not one."""
    kind = type(value)
    if isinstance(value, Enum):
        return Contents(class_header("enum", kind), [value.value])
    if _is_named_tuple(kind):
        return Contents(class_header("named_tuple", kind), value, kind._fields)
    if isinstance(value, Mapping):
        header: dict[str, Any] = {"$": _TAGS.get(kind, "dict")}
        factory = value.default_factory if isinstance(value, defaultdict) else None
        if factory and factory in _FACTORIES.values():
            header["factory"] = factory.__name__
        return Contents(header, list(value.values()), list(value))
    if dataclasses.is_dataclass(kind):
        fields = [field.name for field in dataclasses.fields(kind) if hasattr(value, field.name)]
        # Transformers' configurations, among others, keep much outside their fields.
        fields += [name for name in getattr(value, "__dict__", ()) if name not in fields]
        return Contents(
            class_header("dataclass", kind), [getattr(value, f) for f in fields], fields
        )
    if kind in _TAGS:
        return Contents({"$": _TAGS[kind]}, list(vars(value).values()), list(vars(value)))
    if isinstance(value, deque):
        return Contents({"$": "deque", "maxlen": value.maxlen}, list(value))
    if isinstance(value, set | frozenset):
        # A set's order changes from one process to the next.
        tag = "set" if isinstance(value, set) else "frozenset"
        return Contents({"$": tag}, sorted(value, key=repr))
    if isinstance(value, list | tuple):
        return Contents({"$": "list" if isinstance(value, list) else "tuple"}, value)
    return None


def constructor(header: Mapping[str, Any], keys: Sequence[Any], current: Any) -> _Constructor:
    """Return a function that makes a new container from its restored items.

    Whatever would make that function fail is raised now, while the state is still unchanged.
    """
    tag = header["$"]
    if tag in _MAPPINGS:
        empty = _empty_mapping(header, current)
        return lambda items: _refill(empty, dict(zip(keys, items, strict=True)))
    if tag in _SEQUENCES:
        return _SEQUENCES[tag]
    if tag == "deque":
        return lambda items: deque(items, header["maxlen"])
    if tag in _NAMESPACES:
        return lambda items: _NAMESPACES[tag](**dict(zip(keys, items, strict=True)))
    kind = _class_named(header, current)
    if tag == "enum":
        return lambda items: kind(items[0])
    if tag == "named_tuple":
        return _named_tuple_constructor(kind, keys)
    return _dataclass_constructor(kind, keys, current)


def _named_tuple_constructor(kind: Any, keys: Sequence[Any]) -> _Constructor:
    if set(keys) != set(kind._fields):
        raise _changed_fields(keys, kind._fields)
    positions = [keys.index(field) for field in kind._fields]
    return lambda items: kind._make(items[position] for position in positions)


def _dataclass_constructor(kind: Any, keys: Sequence[Any], current: Any) -> _Constructor:
    fields = [field.name for field in dataclasses.fields(kind)]
    has_only_slots = not kind.__dictoffset__
    if has_only_slots and set(keys) - set(fields):
        raise _changed_fields(keys, fields)
    # A field that was not saved keeps its current value, or else takes the class's default.
    if type(current) is kind:
        blank = copy.copy(current)
    elif all(field in keys or hasattr(kind, field) for field in fields):
        blank = object.__new__(kind)
    else:
        raise _changed_fields(keys, fields)
    return lambda items: _with_attributes(blank, dict(zip(keys, items, strict=True)))


def _changed_fields(saved: Sequence[Any], fields: Sequence[str]) -> UnsupportedValue:
    return UnsupportedValue(f"was saved with the fields {list(saved)}, and now has {list(fields)}")


def update_in_place(current: Any, new: Any) -> Any:
    """Give `current` the contents of `new`, so that other references to it see them.

    Return `current`, or `new` if `current` is immutable or of another kind.
    """
    if isinstance(current, MutableMapping) and isinstance(new, Mapping):
        return _refill(current, new)
    for kind in (list, deque, set):
        if isinstance(current, kind) and isinstance(new, kind):
            if getattr(current, "maxlen", None) != getattr(new, "maxlen", None):
                return new
            current.clear()
            if isinstance(current, set):
                current.update(new)
            else:
                current.extend(new)
            return current
    if type(current) is type(new) and _has_settable_fields(current):
        contents = split(new)
        return _with_attributes(current, contents.by_key() if contents else {})
    return new


def _has_settable_fields(value: Any) -> bool:
    """Tell whether a value is a namespace, or a dataclass that is not frozen."""
    if type(value) in _NAMESPACES.values():
        return True
    options = getattr(value, "__dataclass_params__", None)
    return options is not None and not options.frozen


def _empty_mapping(header: Mapping[str, Any], current: Any) -> Any:
    """Make the mapping that restored items go into, of the running one's class if need be."""
    if isinstance(current, dict) and type(current) not in _TAGS:
        # A subclass, or a factory, is code: only the running program can supply it.
        empty = copy.copy(current)
        if getattr(current, "__dict__", None) is current:
            # Some dicts offer attribute access by being their own __dict__.
            empty.__dict__ = empty
        return empty
    if isinstance(current, OrderedDict) and hasattr(current, "_metadata"):
        # This is a module's state_dict, and loading it depends on the versions in `_metadata`.
        return copy.copy(current)
    if "factory" in header:
        return defaultdict(_FACTORIES[header["factory"]])
    return _MAPPINGS[header["$"]]()


def _refill(mapping: Any, items: Mapping[Any, Any]) -> Any:
    mapping.clear()
    # A Counter's update() would add the items up, so they are set one by one.
    for key, item in items.items():
        mapping[key] = item
    return mapping


def _with_attributes(target: Any, attributes: Mapping[str, Any]) -> Any:
    for name, item in attributes.items():
        object.__setattr__(target, name, item)
    return target


def _is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def class_header(tag: str, kind: type) -> dict[str, Any]:
    return {"$": tag, "module": kind.__module__, "class": kind.__qualname__}


def find_loaded_class(module: str, name: str) -> Any:
    """Search the loaded classes for one with this module and qualified name.

    A module's attributes would not do, since a local or a renamed class is not among them.
    """
    if module not in sys.modules or (module, name) in _FOUND_CLASSES:
        return _FOUND_CLASSES.get((module, name))
    seen, waiting = {id(object)}, [object]
    while waiting:
        kind = waiting.pop()
        if kind.__qualname__ == name and kind.__module__ == module:
            _FOUND_CLASSES[module, name] = kind
            return kind
        new = [subclass for subclass in type.__subclasses__(kind) if id(subclass) not in seen]
        seen.update(map(id, new))
        waiting += new
    return None


def _class_named(header: Mapping[str, Any], current: Any) -> Any:
    """Return the class that a header names. A checkpoint never causes an import."""
    found: Any = type(current)
    if found.__qualname__ != header["class"]:
        found = find_loaded_class(header["module"], header["class"])
    fits: dict[str, Callable[[type], bool]] = {
        "enum": lambda kind: issubclass(kind, Enum),
        "named_tuple": _is_named_tuple,
        "dataclass": dataclasses.is_dataclass,
    }
    if not (isinstance(found, type) and fits[header["$"]](found)):
        raise UnsupportedValue(
            f"is a {header['module']}.{header['class']}, which is not loaded "
            "(import it, or put an instance in its place)"
        )
    return found
