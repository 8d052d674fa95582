"""Random generators: the process's own, and those in the state."""

import base64
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from xxhash import xxh3_64_intdigest


class _Kind(NamedTuple):
    tag: str
    get: Callable[[Any], Any]
    set: Callable[[Any, Any], object]
    seed: Callable[[Any, int], object]


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _plain(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray | np.generic) else state


def _set_torch(generator: torch.Generator, text: str) -> None:
    generator.set_state(torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.uint8))


def _set_bits(generator: np.random.Generator, state: Any) -> None:
    generator.bit_generator.state = state


_TORCH = _Kind(
    "torch",
    lambda each: base64.b64encode(each.get_state().numpy().tobytes()).decode(),
    _set_torch,
    lambda each, seed: each.manual_seed(seed),
)
_PYTHON = _Kind(
    "python",
    lambda each: each.getstate(),
    lambda each, state: each.setstate((state[0], tuple(state[1]), state[2])),
    lambda each, seed: each.seed(seed),
)
_NUMPY = _Kind(
    "numpy",
    lambda each: _plain(each.bit_generator.state),
    _set_bits,
    lambda each, seed: _set_bits(each, type(each.bit_generator)(seed).state),
)
_LEGACY = _Kind(
    "numpy_legacy",
    lambda each: _plain(each.get_state(legacy=False)),
    lambda each, state: each.set_state(state),
    lambda each, seed: each.seed(seed % 2**32),
)
_KINDS = {
    torch.Generator: _TORCH,
    random.Random: _PYTHON,
    np.random.Generator: _NUMPY,
    np.random.RandomState: _LEGACY,
}


def _kind(value: object) -> _Kind | None:
    if value is random or value is np.random:
        return _PYTHON if value is random else _LEGACY
    return next((_KINDS[kind] for kind in type(value).__mro__ if kind in _KINDS), None)


def is_generator(value: object) -> bool:
    return _kind(value) is not None


def of_the_process() -> dict[str, Any]:
    found = {"torch": torch.default_generator, "python": random, "numpy": np.random}
    if torch.cuda.is_initialized():
        # The current one has no number, as a relaunch may give this rank another GPU.
        current = torch.cuda.current_device()
        for index, generator in enumerate(torch.cuda.default_generators):
            found["cuda" if index == current else f"cuda:{index}"] = generator
    return found


def _label(generator: Any) -> str:
    """Two generators can exchange states if this is equal."""
    kind = _kind(generator)
    if kind is _TORCH:
        return f"torch/{generator.device.type}"
    if kind is _NUMPY:
        return f"numpy/{type(generator.bit_generator).__name__}"
    return kind.tag if kind else type(generator).__name__


def encode(generator: Any) -> dict[str, Any]:
    kind = _kind(generator)
    assert kind
    return {"$": "generator", "kind": _label(generator), "state": kind.get(generator)}


def fits(generator: Any, node: dict[str, Any]) -> bool:
    return is_generator(generator) and _label(generator) == node["kind"]


def new(node: dict[str, Any]) -> Any:
    family, _, variety = node["kind"].partition("/")
    if family == "torch":
        return torch.Generator(variety)
    if family == "numpy" and variety in ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64"):
        return np.random.Generator(getattr(np.random, variety)())
    return {"python": random.Random, "numpy_legacy": np.random.RandomState}[family]()


def restore(generator: Any, node: dict[str, Any], salt: int | None) -> Any:
    """With a salt, it is seeded anew: the same way for the same checkpoint and salt."""
    kind = _kind(generator)
    assert kind
    if salt is None:
        kind.set(generator, node["state"])
    else:
        kind.seed(generator, xxh3_64_intdigest(msgspec.json.encode(node), seed=salt))
    return generator
