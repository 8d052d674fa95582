"""Read and set the process's random generators, quickly enough to do it at every batch."""

import copy
import ctypes
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from checkpace._store.state import rng

Encoded = dict[str, Any]
"""The states of some generators by name, as JSON."""
_MT19937_BYTES = 625 * 4


class _NumpyReader:
    """Reads NumPy's global state, which is slow, only when the generator's memory has changed."""

    def __init__(self) -> None:
        self._memory = b""
        self._state: dict[str, Any] = {}

    def read(self) -> dict[str, Any]:
        bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
        memory = b""
        if type(bits) is np.random.MT19937:
            memory = ctypes.string_at(bits.ctypes.state_address, _MT19937_BYTES)
        # A normal deviate that is held in reserve is given out without a change to that memory.
        if not memory or memory != self._memory or self._state["has_gauss"]:
            self._memory = memory
            self._state = dict(np.random.get_state(legacy=False))  # noqa: NPY002
        return self._state

    def write(self, state: dict[str, Any]) -> None:
        self._memory = b""
        np.random.set_state(state)  # noqa: NPY002


_NUMPY = _NumpyReader()


class RandomStates:
    """The states that the CPU generators of PyTorch, Python and NumPy had when this was made."""

    __slots__ = ("_numpy", "_python", "_torch")

    def __init__(self) -> None:
        self._torch = torch.get_rng_state()
        self._python = random.getstate()
        self._numpy: Any = _NUMPY.read()

    def differences(self, other: "RandomStates") -> list[str]:
        """Name the generators whose states differ."""
        names = []
        if not torch.equal(self._torch, other._torch):
            names.append("torch")
        if self._python != other._python:
            names.append("python")
        is_same_read = self._numpy is other._numpy
        if not is_same_read and _numpy_place(self._numpy) != _numpy_place(other._numpy):
            names.append("numpy")
        return names

    def put_back(self, names: list[str] | None = None) -> None:
        """Set the named generators, or all three, to these states."""
        if names is None or "torch" in names:
            torch.set_rng_state(self._torch)
        if names is None or "python" in names:
            random.setstate(self._python)
        if names is None or "numpy" in names:
            _NUMPY.write(self._numpy)

    def updated(self, later: "RandomStates", names: list[str]) -> "RandomStates":
        """Return a copy in which the named generators have their later states."""
        states = copy.copy(self)
        for name in names:
            setattr(states, f"_{name}", getattr(later, f"_{name}"))
        return states

    def encode(self, names: list[str] | None = None) -> Encoded:
        """Write the states of the named generators, or of all three, as JSON."""
        generators = {"torch": torch.default_generator, "python": random, "numpy": np.random}
        present = RandomStates()
        self.put_back()
        try:
            return {name: rng.encode(generators[name]) for name in names or generators}
        finally:
            present.put_back()


def _numpy_place(state: dict[str, Any]) -> list[Any]:
    """Make NumPy's state comparable, which its array prevents."""
    values = [*state["state"].values(), state["has_gauss"]]
    return [value.tobytes() if isinstance(value, np.ndarray) else value for value in values]


def get_rng_states() -> Encoded:
    """Read all the process's generators, those of CUDA too."""
    return {name: rng.encode(generator) for name, generator in rng.of_the_process().items()}


def set_rng_states(saved: Encoded) -> None:
    """Set those of the process's generators that `saved` names."""
    for name, generator in rng.of_the_process().items():
        if name in saved:
            rng.restore(generator, saved[name], None)


@contextmanager
def leaving_rng_alone() -> Iterator[None]:
    """Put the process's generators back after a block that draws from them."""
    before = get_rng_states()
    try:
        yield
    finally:
        set_rng_states(before)
