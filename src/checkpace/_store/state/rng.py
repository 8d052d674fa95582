"""Save and restore random generators: the process's global ones, and those in the state."""

import base64
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from xxhash import xxh3_64_intdigest


class _GeneratorKind(NamedTuple):
    """Says how one library's generators are read, set and seeded."""

    tag: str
    get: Callable[[Any], Any]
    set: Callable[[Any, Any], object]
    seed: Callable[[Any, int], object]


def _as_json(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _as_json(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray | np.generic) else state


def _set_torch(generator: torch.Generator, text: str) -> None:
    generator.set_state(torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.uint8))


def _set_bits(generator: np.random.Generator, state: Any) -> None:
    generator.bit_generator.state = state


_TORCH = _GeneratorKind(
    "torch",
    lambda generator: base64.b64encode(generator.get_state().numpy().tobytes()).decode(),
    _set_torch,
    lambda generator, seed: generator.manual_seed(seed),
)
_PYTHON = _GeneratorKind(
    "python",
    lambda generator: generator.getstate(),
    lambda generator, state: generator.setstate((state[0], tuple(state[1]), state[2])),
    lambda generator, seed: generator.seed(seed),
)
_NUMPY = _GeneratorKind(
    "numpy",
    lambda generator: _as_json(generator.bit_generator.state),
    _set_bits,
    lambda generator, seed: _set_bits(generator, type(generator.bit_generator)(seed).state),
)
_LEGACY = _GeneratorKind(
    "numpy_legacy",
    lambda generator: _as_json(generator.get_state(legacy=False)),
    lambda generator, state: generator.set_state(state),
    lambda generator, seed: generator.seed(seed % 2**32),
)
_KINDS = {
    torch.Generator: _TORCH,
    random.Random: _PYTHON,
    np.random.Generator: _NUMPY,
    np.random.RandomState: _LEGACY,
}


def _kind(value: object) -> _GeneratorKind | None:
    if value is random or value is np.random:
        # These modules have the methods of the global generators that they hide.
        return _PYTHON if value is random else _LEGACY
    return next((_KINDS[kind] for kind in type(value).__mro__ if kind in _KINDS), None)


def is_generator(value: object) -> bool:
    return _kind(value) is not None


def of_the_process() -> dict[str, Any]:
    """Return the global generators of PyTorch, Python, NumPy and CUDA, by name."""
    found = {"torch": torch.default_generator, "python": random, "numpy": np.random}
    if torch.cuda.is_initialized():
        # The current one has no number, as a relaunch may give this rank another GPU.
        current = torch.cuda.current_device()
        for index, generator in enumerate(torch.cuda.default_generators):
            found["cuda" if index == current else f"cuda:{index}"] = generator
    return found


def _description(generator: Any) -> str:
    """Describe a generator. Two can exchange states if their descriptions are equal."""
    kind = _kind(generator)
    if kind is _TORCH:
        return f"torch/{generator.device.type}"
    if kind is _NUMPY:
        return f"numpy/{type(generator.bit_generator).__name__}"
    return kind.tag if kind else type(generator).__name__


def encode(generator: Any) -> dict[str, Any]:
    """Return a node that holds a generator's state."""
    kind = _kind(generator)
    assert kind
    return {"$": "generator", "kind": _description(generator), "state": kind.get(generator)}


def fits(generator: Any, node: dict[str, Any]) -> bool:
    """Tell whether a value is a generator that can take the state in `node`."""
    return is_generator(generator) and _description(generator) == node["kind"]


def new(node: dict[str, Any]) -> Any:
    """Make a generator that can take the state in `node`."""
    family, _, variety = node["kind"].partition("/")
    if family == "torch":
        return torch.Generator(variety)
    if family == "numpy" and variety in ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64"):
        return np.random.Generator(getattr(np.random, variety)())
    return {"python": random.Random, "numpy_legacy": np.random.RandomState}[family]()


def restore(generator: Any, node: dict[str, Any], salt: int | None) -> Any:
    """Set a generator to its saved state, and return it.

    With a salt it is seeded anew instead, in the same way for the same saved state and salt.
    """
    kind = _kind(generator)
    assert kind
    if salt is None:
        kind.set(generator, node["state"])
    else:
        kind.seed(generator, xxh3_64_intdigest(msgspec.json.encode(node), seed=salt))
    return generator
