"""Values that hold others: how each comes apart, and goes together again."""

import copy
import dataclasses
import sys
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from enum import Enum
from types import SimpleNamespace
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from checkpace._store.state.leaves import Unsupported


class Pieces(NamedTuple):
    facts: dict[str, Any]
    """The tag, under "$", and whatever else it takes to make the container."""
    items: Sequence[Any]
    keys: Sequence[Any] | None = None

    def by_key(self) -> dict[Any, Any]:
        keys = range(len(self.items)) if self.keys is None else self.keys
        return dict(zip(keys, self.items, strict=True))


_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}
_NAMESPACES = {"namespace": SimpleNamespace, "arguments": Namespace}
_FACTORIES = {kind.__name__: kind for kind in (int, float, str, list, dict, set)}
_FOUND: WeakValueDictionary[tuple[str, str], type] = WeakValueDictionary()
_TAGS = {kind: tag for tag, kind in (_MAPPINGS | _NAMESPACES).items()}


def split(value: Any) -> Pieces | None:
    kind = type(value)
    if isinstance(value, Enum):
        return Pieces(_class_facts("enum", kind), [value.value])
    if _is_named_tuple(kind):
        return Pieces(_class_facts("named_tuple", kind), value, kind._fields)
    if isinstance(value, Mapping):
        facts: dict[str, Any] = {"$": _TAGS.get(kind, "dict")}
        factory = value.default_factory if isinstance(value, defaultdict) else None
        if factory and factory in _FACTORIES.values():
            facts["factory"] = factory.__name__
        return Pieces(facts, list(value.values()), list(value))
    if dataclasses.is_dataclass(kind):
        fields = [field.name for field in dataclasses.fields(kind) if hasattr(value, field.name)]
        # Transformers' configurations, among others, keep much outside their fields.
        fields += [name for name in getattr(value, "__dict__", ()) if name not in fields]
        return Pieces(_class_facts("dataclass", kind), [getattr(value, f) for f in fields], fields)
    if kind in _TAGS:
        return Pieces({"$": _TAGS[kind]}, list(vars(value).values()), list(vars(value)))
    if isinstance(value, deque):
        return Pieces({"$": "deque", "maxlen": value.maxlen}, list(value))
    if isinstance(value, set | frozenset):
        # A set's order changes from one process to the next.
        tag = "set" if isinstance(value, set) else "frozenset"
        return Pieces({"$": tag}, sorted(value, key=repr))
    if isinstance(value, list | tuple):
        return Pieces({"$": "list" if isinstance(value, list) else "tuple"}, value)
    return None


def maker(facts: Mapping[str, Any], keys: Sequence[Any], current: Any) -> Any:
    """A function from the restored items to a new container. It raises now what it can."""
    tag = facts["$"]
    if tag in _MAPPINGS:
        empty = _empty_mapping(facts, current)
        return lambda items: _filled(empty, dict(zip(keys, items, strict=True)))
    if tag in _SEQUENCES:
        return _SEQUENCES[tag]
    if tag == "deque":
        return lambda items: deque(items, facts["maxlen"])
    if tag in _NAMESPACES:
        return lambda items: _NAMESPACES[tag](**dict(zip(keys, items, strict=True)))
    kind = _class_named(facts, current)
    if tag == "enum":
        return lambda items: kind(items[0])
    fields = kind._fields if tag == "named_tuple" else [f.name for f in dataclasses.fields(kind)]
    unknown = set(keys) - set(fields) if tag == "named_tuple" or not kind.__dictoffset__ else ()
    lacking = {f for f in set(fields) - set(keys) if tag == "named_tuple" or not hasattr(kind, f)}
    if unknown or (lacking and (tag == "named_tuple" or type(current) is not kind)):
        raise Unsupported(f"was saved with the fields {list(keys)}, and now has {list(fields)}")
    if tag == "named_tuple":
        return lambda items: kind._make(map(dict(zip(keys, items, strict=True)).get, fields))
    blank = copy.copy(current) if type(current) is kind else object.__new__(kind)
    return lambda items: _with_attributes(blank, dict(zip(keys, items, strict=True)))


def adopt(current: Any, new: Any) -> Any:
    """`current` with the contents of `new`, so that other references see them, or else `new`."""
    if isinstance(current, MutableMapping) and isinstance(new, Mapping):
        return _filled(current, new)
    for kind in (list, deque, set):
        if isinstance(current, kind) and isinstance(new, kind):
            if getattr(current, "maxlen", None) != getattr(new, "maxlen", None):
                return new
            current.clear()
            (current.update if isinstance(current, set) else current.extend)(new)
            return current
    frozen = getattr(getattr(current, "__dataclass_params__", None), "frozen", True)
    if type(current) is type(new) and (not frozen or type(current) in _NAMESPACES.values()):
        pieces = split(new)
        return _with_attributes(current, pieces.by_key() if pieces else {})
    return new


def _empty_mapping(facts: Mapping[str, Any], current: Any) -> Any:
    if isinstance(current, dict) and type(current) not in _TAGS:
        # A subclass, or a factory, is code: only the running program can supply it.
        empty = copy.copy(current)
        if getattr(current, "__dict__", None) is current:
            empty.__dict__ = empty
        return empty
    if isinstance(current, OrderedDict) and hasattr(current, "_metadata"):
        # A module's state_dict, with the versions that its loading depends on.
        return copy.copy(current)
    if "factory" in facts:
        return defaultdict(_FACTORIES[facts["factory"]])
    return _MAPPINGS[facts["$"]]()


def _filled(mapping: Any, items: Mapping[Any, Any]) -> Any:
    mapping.clear()
    # Not update(), with which a Counter would add.
    for key, item in items.items():
        mapping[key] = item
    return mapping


def _with_attributes(target: Any, attributes: Mapping[str, Any]) -> Any:
    for name, item in attributes.items():
        object.__setattr__(target, name, item)
    return target


def _is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def _class_facts(tag: str, kind: type) -> dict[str, Any]:
    return {"$": tag, "module": kind.__module__, "class": kind.__qualname__}


def _loaded(module: str, name: str) -> Any:
    """Not through the module's names, where a local or a renamed class is not."""
    if module not in sys.modules or (module, name) in _FOUND:
        return _FOUND.get((module, name))
    seen, waiting = {id(object)}, [object]
    while waiting:
        kind = waiting.pop()
        if kind.__qualname__ == name and kind.__module__ == module:
            _FOUND[module, name] = kind
            return kind
        new = [each for each in type.__subclasses__(kind) if id(each) not in seen]
        seen.update(map(id, new))
        waiting += new
    return None


def _class_named(facts: Mapping[str, Any], current: Any) -> Any:
    """Only among the classes that are already loaded: a file never causes an import."""
    found: Any = type(current)
    if found.__qualname__ != facts["class"]:
        found = _loaded(facts["module"], facts["class"])
    fits: dict[str, Callable[[type], bool]] = {
        "enum": lambda kind: issubclass(kind, Enum),
        "named_tuple": _is_named_tuple,
        "dataclass": dataclasses.is_dataclass,
    }
    if not (isinstance(found, type) and fits[facts["$"]](found)):
        raise Unsupported(
            f"is a {facts['module']}.{facts['class']}, which is not loaded "
            "(import it, or put an instance in its place)"
        )
    return found
