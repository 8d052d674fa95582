"""Keep the tensors that a module makes once and leaves out of its state_dict, such as its tables.

A relaunch usually makes the same ones. If it does not, there are two explanations. The script may
have been edited, and then its tensor stands. Or the tensor is random, or was left uninitialised by
`to_empty()`, and then the run's is restored. An edit shows in the module's settings, or in a launch
that drew the same initial weights and yet made another tensor.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from xxhash import xxh3_64_hexdigest

from checkpace._core.errors import InputError
from checkpace._store.state import attributes, tensors

MAX_BYTES = 16 * 2**20
"""A checkpoint holds this much of them, smallest first. Of the rest it holds a sample."""
_SAMPLED_ELEMENTS = 256


class Constant(NamedTuple):
    """A tensor that has not changed since the launch."""

    path: str
    name: str
    tensor: Tensor
    module: nn.Module
    origin: str | None


def origin_of(thing: Any) -> str | None:
    """Sum up the seed and a model's first matrix, which are equal if two launches drew alike."""
    for parameter in thing.parameters() if isinstance(thing, nn.Module) else ():
        if nn.parameter.is_lazy(parameter) or parameter.ndim < 2:
            continue
        shard = tensors.local(parameter).detach()
        if type(shard) is not Tensor or shard.is_meta or not tensors.is_dense(shard):
            return None
        if shard.numel() and (sample := attributes.sample_of(shard, _SAMPLED_ELEMENTS)).any():
            return xxh3_64_hexdigest(repr((torch.initial_seed(), sample.tolist())).encode())
    return None


def _settings_of(module: nn.Module) -> dict[str, str]:
    """Give the numbers that a module's tables may have been made from."""
    found = {name: value for name, value in vars(module).items() if type(value) in (int, float)}
    # Transformers' rotary embeddings keep theirs in the model's configuration.
    found["config"] = getattr(vars(module).get("config"), "rope_parameters", None)
    return {name: repr(value) for name, value in found.items()}


def keep(
    constants: Sequence[Constant], records: dict[str, dict[str, Any]], table: dict[str, Tensor]
) -> None:
    """Add constants to their owners' records, and their tensors to the table."""
    room = MAX_BYTES
    keys: dict[Hashable, str] = {}
    for path, name, tensor, module, origin in sorted(constants, key=lambda c: c.tensor.nbytes):
        if isinstance(tensor, DTensor) or not tensor.numel():
            continue
        # Every layer may have the same table, which is then kept once.
        content = attributes.storage_of(tensor), tensors.identity(tensor)
        if tensor.nbytes <= attributes.HASHED_BYTES:
            content = attributes.summary_of(tensor), None
        if content not in keys and tensor.nbytes <= room:
            room -= tensor.nbytes
            keys[content] = f"{path}.{name}"
            table[keys[content]] = tensor.detach()
        entry = {"key": keys.get(content, f"{path}.{name}"), "shape": list(tensor.shape)}
        if content not in keys:
            table[f"{path}.{name}"] = attributes.sample_of(tensor, _SAMPLED_ELEMENTS)
            entry["sample"] = "evenly spaced"
        record = records.setdefault(path, {})
        record.setdefault("constants", {})[name] = entry
        record["origin"], record["settings"] = origin, _settings_of(module)


def to_restore(
    path: str,
    module: Any,
    origin: str | None,
    record: Mapping[str, Any],
    table: Mapping[str, Tensor],
) -> Iterator[tuple[str, Tensor]]:
    """Yield the name and the saved value of each constant that this launch did not get right."""
    for name, entry in record.get("constants", {}).items():
        current, saved = getattr(*attributes.holder_of(module, name), None), table[entry["key"]]
        if not isinstance(current, Tensor) or type(current) is not Tensor:
            continue
        if (list(current.shape), current.dtype) != (entry["shape"], saved.dtype):
            continue
        if not current.is_meta:
            mine = current
            if "sample" in entry:
                mine = attributes.sample_of(current, _SAMPLED_ELEMENTS)
            if _are_close(mine.cpu(), saved.cpu()) or _was_edited(module, mine, origin, record):
                continue
        if "sample" in entry:
            raise InputError(
                f"{path}.{name} does not have the values that the run trained with, as after "
                "to_empty(), and it was too large to keep. Compute it before the restore. If it is "
                f"meant to differ, pass skip=['{path}.{name}']."
            )
        yield name, saved


def _are_close(mine: Tensor, saved: Tensor) -> bool:
    """Compare two tables, allowing for another machine's rounding."""
    if mine.element_size() == 1 or not (mine.is_floating_point() or mine.is_complex()):
        return torch.equal(tensors.bits(mine), tensors.bits(saved))
    tolerance = max(1e-4, torch.finfo(mine.dtype).eps)
    scale = saved.abs().nan_to_num(0, 0, 0).max().clamp(max=1).item()
    return torch.allclose(mine, saved, tolerance, tolerance * scale, equal_nan=True)


def _was_edited(module: Any, mine: Tensor, origin: str | None, record: Mapping[str, Any]) -> bool:
    settings, changed = _settings_of(module), record.get("changed", ())
    for name, then in record["settings"].items():
        if name not in changed and settings.get(name, then) != then:
            return True
    # Fresh memory is often zeros, which no edit is likely to ask for.
    return origin is not None and origin == record["origin"] and bool(tensors.bits(mine).any())
