"""Save NumPy arrays, sparse tensors and quantized tensors as the dense tensors inside them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from checkpace._store.state.containers import Contents
from checkpace._store.state.leaves import (
    UnsupportedValue,
    dtype_name,
    dtype_named,
    numpy_description,
)

_ROWS, _COLUMNS = ("crow_indices", "col_indices"), ("ccol_indices", "row_indices")
_INDICES = {
    "sparse_coo": ("_indices",),
    "sparse_csr": _ROWS,
    "sparse_bsr": _ROWS,
    "sparse_csc": _COLUMNS,
    "sparse_bsc": _COLUMNS,
}
TAGS = ("ndarray", "sparse", "quantized")


def split(value: Any) -> Contents | None:
    """Take an array apart into dense tensors and numbers, or return None if it is not an array."""
    if isinstance(value, np.ndarray) and not np.ma.isMaskedArray(value):
        header = {"$": "ndarray", "dtype": numpy_description(value.dtype), "shape": [*value.shape]}
        data = np.require(value, requirements=["C", "W"]).reshape(-1).view(np.uint8)
        return Contents(header, [torch.from_numpy(data)])
    if not isinstance(value, torch.Tensor):
        return None
    if value.is_quantized:
        header = {"$": "quantized", "dtype": dtype_name(value.dtype), "shape": [*value.shape]}
        if value.qscheme() == torch.per_tensor_affine:
            return Contents(header, [value.int_repr(), value.q_scale(), value.q_zero_point()])
        scales, zeros = value.q_per_channel_scales(), value.q_per_channel_zero_points()
        return Contents(header, [value.int_repr(), scales, zeros, value.q_per_channel_axis()])
    layout = str(value.layout).removeprefix("torch.")
    if layout not in _INDICES:
        return None
    header = {"$": "sparse", "layout": layout, "shape": [*value.shape]}
    value = value.detach()
    indices = [getattr(value, name)() for name in _INDICES[layout]]
    if value.is_sparse:
        return Contents(header | {"coalesced": value.is_coalesced()}, [*indices, value._values()])
    return Contents(header, [*indices, value.values()])


def join(header: Mapping[str, Any], items: Sequence[Any]) -> Any:
    """Make the array that `split` took apart."""
    joins: dict[str, Callable[..., Any]] = {
        "ndarray": _ndarray,
        "sparse": _sparse,
        "quantized": _quantized,
    }
    return joins[header["$"]](header, *items)


def update_in_place(current: Any, new: Any) -> Any:
    """Copy `new` into `current` and return that, or return `new` if it does not fit."""
    if type(current) is np.ndarray and isinstance(new, np.ndarray):
        if (current.shape, current.dtype) == (new.shape, new.dtype) and current.flags.writeable:
            current[...] = new
            return current
    elif isinstance(current, torch.Tensor) and isinstance(new, torch.Tensor):
        alike = (current.shape, current.dtype) == (new.shape, new.dtype)
        if alike and current.is_sparse and new.is_sparse:
            return current.copy_(new)
    return new


def _ndarray(header: Mapping[str, Any], data: torch.Tensor) -> Any:
    # view() refuses a dtype that holds pointers, whatever a file says.
    return data.numpy().view(header["dtype"]).reshape(header["shape"])


def _sparse(header: Mapping[str, Any], *parts: Any) -> torch.Tensor:
    options: dict[str, Any] = {"size": header["shape"], "check_invariants": True}
    if header["layout"] == "sparse_coo":
        return torch.sparse_coo_tensor(*parts, is_coalesced=header["coalesced"], **options)
    layout = {name: getattr(torch, name) for name in _INDICES}[header["layout"]]
    return torch.sparse_compressed_tensor(*parts, layout=layout, **options)


def _quantized(header: Mapping[str, Any], codes: torch.Tensor, *scaling: Any) -> torch.Tensor:
    dtype = dtype_named(header["dtype"])
    # A byte holds four codes at most. A shape alone must not decide how much memory is taken.
    if torch.Size(header["shape"]).numel() > 4 * codes.numel():
        raise UnsupportedValue("A quantized tensor has a shape that its codes do not fill")
    zeros = torch.zeros(header["shape"], device=codes.device)
    quantize: Any = torch.quantize_per_tensor if len(scaling) == 2 else torch.quantize_per_channel
    tensor: torch.Tensor = quantize(zeros, *scaling, dtype)
    # The copy goes through the storage, as two of these dtypes pack several codes into a byte.
    tensor.untyped_storage().copy_(codes.untyped_storage())
    return tensor
