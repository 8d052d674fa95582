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
from checkpace._store.state.holdings import Holdings, SavedTensor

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
    return tensor.name.rpartition(".")[2] in _BATCH_NORM and not tensor.trained


def roles_of(named: Mapping[str, Tensor]) -> dict[str, Role]:
    """Find the tensors whose memory is a parameter's or a buffer's, anywhere in this process.

    The state alone cannot tell: it may hold `model.state_dict()`, and no way back to the model.
    """
    roles: dict[int | None, Role] = {}
    for found in gc.get_objects():
        # Not isinstance, which would run the code of proxies and lazy modules.
        if issubclass(type(found), nn.Module):
            for buffer in vars(found).get("_buffers", {}).values():
                roles.setdefault(_memory(buffer), "buffer")
            for parameter in vars(found).get("_parameters", {}).values():
                roles[_memory(parameter)] = "parameter"
        elif type(found) is nn.Parameter:
            roles[_memory(found)] = "parameter"
    roles.pop(None, None)
    memories = {key: _memory(tensor) for key, tensor in named.items()}
    return {key: roles[memory] for key, memory in memories.items() if memory in roles}


def _memory(tensor: Tensor | None) -> int | None:
    if tensor is None or nn.parameter.is_lazy(tensor) or not tensors.is_dense(tensor):
        return None
    try:
        return int(tensors.local(tensor).untyped_storage()._cdata)
    except RuntimeError:
        # Some tensor subclasses have no memory of their own.
        return None


def has_a_model(holdings: Holdings, roles: Mapping[str, Role]) -> bool:
    """Whether some tensors are known to be the weights, so that the bare ones need not be."""
    return "parameter" in roles.values() or any(
        tensor.trained or tensor.spot.within != "other" for tensor in holdings.tensors.values()
    )


def is_weight(tensor: SavedTensor, role: Role | None, *, beside_a_model: bool) -> bool:
    spot = tensor.spot
    if tensor.trained or role == "parameter" or spot.within == "optimizer":
        return True
    if role is None and prod(tensor.shape) <= 1:
        return False
    # A key of a module's state_dict is a whole path. Only its end says what the tensor is.
    last = tensor.name.rpartition(".")[2]
    if spot.personal:
        return spot.within == "module" and last in _WEIGHT_NAMES
    if last in _WEIGHT_NAMES:
        return prod(tensor.shape) > 1
    # Quantized weights are bytes. Wider integers are counts and indices.
    if not any(kind in tensor.dtype for kind in ("float", "complex", "int8")):
        return False
    if role == "buffer":
        # Frozen and quantized layers keep their matrices in buffers.
        return len(tensor.shape) > 1 and _named_as_weight(last) is True
    name = last if spot.within == "module" else tensor.name
    if (named := _named_as_weight(name)) is not None:
        return named
    if "int8" in tensor.dtype:
        return False
    # With nothing to go by, a refusal is the safer mistake, except for a vector beside a model.
    return len(tensor.shape) > 1 or not beside_a_model


def _named_as_weight(name: str) -> bool | None:
    """Go by the last word that is known: `expert_counts` are counts. None means that none is."""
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
