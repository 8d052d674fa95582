"""The weights in what a script gives to Orbax: their shapes, and whether they are finite.

A pytree does not say what its leaves are for. An array of floats is taken for a weight unless its
name is that of a metric. A lone number is one only under a name such as `params`.
"""

import math
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

from checkpace._checkpoints import divergence
from checkpace._checkpoints.divergence import Level
from checkpace._checkpoints.lineage import Settings

_TRAINED = {"param", "params", "weight", "weights", "model", "opt", "optimizer"}
_NOT_TRAINED = {
    *("metric", "metrics", "loss", "losses", "history", "best", "accuracy", "eval", "stats"),
    # A step that a loss scaler skipped leaves infinite gradients.
    *("grad", "grads", "gradients"),
}
_ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)


class Weights:
    """`given` is the `args` of a save or a restore, or else its `items`."""

    def __init__(self, given: Any) -> None:
        self.bytes = 0
        """The size of every array, whether it is a weight or not."""
        self.arrays: dict[str, Any] = {}
        for path, leaf in jax.tree.leaves_with_path(_tree_in(given)):
            if not isinstance(leaf, _ARRAYS):
                continue
            self.bytes += math.prod(leaf.shape) * leaf.dtype.itemsize
            name = jax.tree_util.keystr(path, simple=True, separator=".") or "the array"
            if _is_weight(name, leaf):
                self.arrays[name] = leaf

    def shapes(self) -> Settings:
        return {f"the shape of {name}": str(list(a.shape)) for name, a in self.arrays.items()}

    def masks_among(self, found: Mapping[str, int]) -> dict[str, int]:
        """Pick what is meant to be non-finite, among what already is when training begins.

        One step has been taken by then, and it may have diverged. That puts NaN in every weight.
        """
        none_is_finite = all(name in found for name in self.arrays)
        return {
            name: level
            for name, level in found.items()
            if level < Level.NAN or not (none_is_finite or _words(name) & _TRAINED)
        }


class Scan:
    """A look at this process's part of the weights, which training does not wait for.

    An accelerator reduces each of its arrays to one number. That is queued before the next step,
    so it sees the saved values even if that step donates them. JAX's arrays on a CPU are read in
    the background. NumPy's can change, so a thread reads them while Orbax copies them.
    """

    def __init__(self, weights: Weights) -> None:
        on_host: list[tuple[str, Any]] = []
        on_devices: list[tuple[str, jax.Array]] = []
        self._views: list[tuple[str, Any]] = []
        for name, array in weights.arrays.items():
            if not isinstance(array, jax.Array):
                on_host.append((name, array))
                continue
            for shard in array.addressable_shards:
                if shard.replica_id or not shard.data.size:
                    continue
                if _is_a_cpu(shard.device):
                    # This copies nothing, and JAX does not overwrite a buffer that has a view.
                    self._views.append((name, np.asarray(shard.data)))
                elif array.sharding.memory_kind in (None, shard.device.default_memory().kind):
                    on_devices.append((name, shard.data))
                else:
                    on_host.append((name, shard.data))
        # The script's mesh, if it has set one, does not apply to one device's arrays.
        has_mesh = not jax.sharding.get_abstract_mesh().empty
        with jax.set_mesh(None) if has_mesh else nullcontext():
            self._on_devices = [(name, _device_level(data)) for name, data in on_devices]
        pool = ThreadPoolExecutor(1, thread_name_prefix="checkpace")
        self._on_host = pool.submit(lambda: [(name, _host_level(a)) for name, a in on_host])
        pool.shutdown(wait=False)

    def release(self) -> None:
        """Wait until the script may change its arrays again."""
        self._on_host.result()

    def result(self) -> dict[str, int]:
        """Give the level of each weight that is not finite."""
        levels = [*self._on_host.result(), *jax.device_get(self._on_devices)]
        levels += [(name, _host_level(view)) for name, view in self._views]
        self._views = []
        return divergence.worst({n: level} for n, level in levels if level)


def without_masks(found: Mapping[str, int]) -> dict[str, int]:
    """Leave out the arrays that have nothing worse than -inf. A mask may gain it at any step."""
    return {name: level for name, level in found.items() if level > Level.MINUS_INFINITY}


def _tree_in(given: Any) -> Any:
    if isinstance(given, ocp.args.Composite):
        return {name: _tree_in(args) for name, args in given.items()}
    if isinstance(given, ocp.args.CheckpointArgs):
        return getattr(given, "item", None)
    return given


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z]+", name.lower()))


def _is_weight(name: str, leaf: Any) -> bool:
    if not (jnp.issubdtype(leaf.dtype, jnp.inexact) and math.prod(leaf.shape)):
        return False
    words = _words(name)
    return not words & _NOT_TRAINED and bool(leaf.shape or words & _TRAINED)


def _is_a_cpu(device: Any) -> bool:
    return bool(device.platform == "cpu")


# One program for a whole tree would take many seconds to compile. This one is compiled per shape.
@jax.jit
def _device_level(array: jax.Array) -> jax.Array:
    array = jnp.abs(array) if jnp.iscomplexobj(array) else array
    found = jnp.where(jnp.isneginf(array), np.int8(Level.MINUS_INFINITY), np.int8(Level.FINITE))
    found = jnp.where(jnp.isposinf(array), np.int8(Level.INFINITY), found)
    return jnp.where(jnp.isnan(array), np.int8(Level.NAN), found).max()


def _host_level(array: Any) -> int:
    flat = np.ravel(np.asarray(array), order="K")
    return divergence.level(flat.view(np.uint8).data, flat.dtype.name)
