"""Tell weights, which no other rank's may replace, from statistics and metrics, which may differ.

What the program says comes first: a parameter or an optimizer's state is a weight, and a module's
buffer is not. A bare tensor says nothing, so it is judged by its name, its dtype and its shape.
"""

import gc
import re
from collections.abc import Mapping
from math import prod
from typing import Literal

from torch import Tensor, nn

from checkpace._store.state import tensors
from checkpace._store.state.inventory import Inventory, SavedTensor

Role = Literal["parameter", "buffer"]

_BATCH_NORM = {"running_mean", "running_var", "num_batches_tracked"}
_WEIGHT_NAMES = {"weight", "qweight", "bias"}
_WEIGHT_WORDS = {
    *_WEIGHT_NAMES,
    *("w", "param", "parameter", "kernel", "proj", "expert", "shard", "master", "shadow"),
}
_OTHER_WORDS = {
    *("loss", "losses", "metric", "acc", "accuracy", "score", "reward", "confusion", "time"),
    *("running", "mean", "var", "std", "stat", "statistic", "min", "max", "amax", "sum", "total"),
    *("count", "counter", "seen", "hist", "histogram", "history", "usage", "load", "center"),
    *("queue", "bank", "memory", "cache", "buffer", "replay", "hidden", "carry", "error"),
    *("sample", "batch", "input", "obs", "label", "target", "pred", "logit", "mask", "noise"),
    *("grad", "gradient", "rnn", "lstm", "feature", "activation"),
}
"""A word is looked up in these sets both with and without a last s."""


def is_batch_norm(tensor: SavedTensor) -> bool:
    """Tell whether a tensor is one of batch norm's statistics, which often differ by rank."""
    return tensor.name.rpartition(".")[2] in _BATCH_NORM and not tensor.trained


def roles_of(named: Mapping[str, Tensor]) -> dict[str, Role]:
    """Find the tensors whose memory is a parameter's or a buffer's, anywhere in this process.

    The state alone cannot tell: it may hold `model.state_dict()`, and no way back to the model.
    """
    roles: dict[int | None, Role] = {}
    for candidate in gc.get_objects():
        # isinstance would run the code of proxies and lazy modules.
        if issubclass(type(candidate), nn.Module):
            for buffer in vars(candidate).get("_buffers", {}).values():
                roles.setdefault(_storage_id(buffer), "buffer")
            for parameter in vars(candidate).get("_parameters", {}).values():
                roles[_storage_id(parameter)] = "parameter"
        elif type(candidate) is nn.Parameter:
            roles[_storage_id(candidate)] = "parameter"
    roles.pop(None, None)
    storages = {key: _storage_id(tensor) for key, tensor in named.items()}
    return {key: roles[storage] for key, storage in storages.items() if storage in roles}


def _storage_id(tensor: Tensor | None) -> int | None:
    if tensor is None or nn.parameter.is_lazy(tensor) or not tensors.is_dense(tensor):
        return None
    try:
        return int(tensors.local(tensor).untyped_storage()._cdata)
    except RuntimeError:
        # Some tensor subclasses have no memory of their own.
        return None


def has_a_model(inventory: Inventory, roles: Mapping[str, Role]) -> bool:
    """Tell whether some tensors are known to be weights, so that the bare ones need not be."""
    return "parameter" in roles.values() or any(
        tensor.trained or tensor.position.within != "other" for tensor in inventory.tensors.values()
    )


def is_weight(tensor: SavedTensor, role: Role | None, *, beside_a_model: bool) -> bool:
    """Judge whether a saved tensor is a weight.

    `role` is what the running program uses it as, if that is known.
    """
    position = tensor.position
    if tensor.trained or role == "parameter" or position.within == "optimizer":
        return True
    if role is None and prod(tensor.shape) <= 1:
        return False
    # A key of a module's state_dict is a whole path. Only its end says what the tensor is.
    last = tensor.name.rpartition(".")[2]
    if position.per_rank:
        return position.within == "module" and last in _WEIGHT_NAMES
    if last in _WEIGHT_NAMES:
        return prod(tensor.shape) > 1
    # Quantized weights are bytes. Wider integers are counts and indices.
    if not any(kind in tensor.dtype for kind in ("float", "complex", "int8")):
        return False
    if role == "buffer":
        # Frozen and quantized layers keep their matrices in buffers.
        return len(tensor.shape) > 1 and _named_as_weight(last) is True
    name = last if position.within == "module" else tensor.name
    if (named := _named_as_weight(name)) is not None:
        return named
    if "int8" in tensor.dtype:
        return False
    # With nothing to go by, a refusal is the safer mistake, except for a vector beside a model.
    return len(tensor.shape) > 1 or not beside_a_model


def _named_as_weight(name: str) -> bool | None:
    """Judge a name by the last word in it that is known, or return None if none is.

    So `expert_counts` are counts, and not experts.
    """
    if re.match(r"(w|weight)(\d|_|$)", name.rpartition(".")[2].lower()):
        return True
    words = re.findall("[a-z]+", name.lower())
    if "per" in words:
        # What follows does not say what it is: `tokens_per_expert` is no expert.
        words = words[: words.index("per")]
    for word in reversed(words):
        if {word, word.removesuffix("s")} & _OTHER_WORDS:
            return False
        if {word, word.removesuffix("s")} & _WEIGHT_WORDS:
            return True
    return None
