"""What the store needs to know about a dense tensor."""

from collections.abc import Hashable

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from checkpace._store.state.leaves import Unsupported

_PLAIN = (Tensor, torch.nn.Parameter)
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_quantized


def local(tensor: Tensor) -> Tensor:
    """This rank's share."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def check(tensor: Tensor) -> None:
    if torch.nn.parameter.is_lazy(tensor):
        raise Unsupported("belongs to a lazy module that has not run. Run one forward pass first")
    if isinstance(tensor, DTensor) and any(each.is_partial() for each in tensor.placements):
        raise Unsupported("is a DTensor with a pending reduction. Redistribute it first")
    mine = local(tensor)
    kind = type(mine)
    if mine.is_nested or (kind not in _PLAIN and not _has_own_memory(mine)):
        raise Unsupported(
            f"is a {'nested tensor' if mine.is_nested else kind.__name__}, whose bytes are not "
            "its values. Give its owner a state_dict of plain tensors or DTensors"
        )
    if mine.is_meta:
        raise Unsupported("is on the meta device, and has no memory. Call to_empty() first")


def _has_own_memory(tensor: Tensor) -> bool:
    dispatches = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not dispatches and not hasattr(tensor, "local_shards")


def identity(tensor: Tensor) -> Hashable:
    """Equal for tied tensors. Not by address, which all empty shards share."""
    mine = local(tensor)
    if mine.is_conj() or mine.is_neg():
        return id(tensor)
    place = (mine.untyped_storage()._cdata, mine.storage_offset(), mine.stride())
    return (*place, mine.shape, mine.dtype, mine is tensor)


def is_writable(tensor: Tensor) -> bool:
    mine = local(tensor)
    if mine.is_conj() or mine.is_neg():
        return False
    return mine.is_contiguous() or all(
        stride or size <= 1 for size, stride in zip(mine.shape, mine.stride(), strict=True)
    )


def bits(tensor: Tensor) -> Tensor:
    """The same memory as integers, which every device can copy, whatever the dtype."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    return tensor.view(bits_dtype(tensor.element_size()))


def as_bytes(contiguous: Tensor) -> Tensor:
    # Not view(-1), which keeps the stride of a single element.
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8)


def bits_dtype(item_bytes: int) -> torch.dtype:
    return _INTEGERS.get(item_bytes, torch.complex128)


def is_flat(tensor: Tensor) -> bool:
    """Whether its values are the bytes at its address."""
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def describe(shape: tuple[int, ...], dtype: str) -> str:
    return f"{dtype}[{', '.join(map(str, shape))}]"
