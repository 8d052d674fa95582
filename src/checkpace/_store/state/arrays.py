"""NumPy arrays, and sparse and quantized tensors, as dense tensors."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from checkpace._store.state.containers import Pieces
from checkpace._store.state.leaves import Unsupported, dtype_name, dtype_named, numpy_description

_ROWS, _COLUMNS = ("crow_indices", "col_indices"), ("ccol_indices", "row_indices")
_INDICES = {
    "sparse_coo": ("_indices",),
    "sparse_csr": _ROWS,
    "sparse_bsr": _ROWS,
    "sparse_csc": _COLUMNS,
    "sparse_bsc": _COLUMNS,
}
TAGS = ("ndarray", "sparse", "quantized")


def split(value: Any) -> Pieces | None:
    if isinstance(value, np.ndarray) and not np.ma.isMaskedArray(value):
        facts = {"$": "ndarray", "dtype": numpy_description(value.dtype), "shape": [*value.shape]}
        data = np.require(value, requirements=["C", "W"]).reshape(-1).view(np.uint8)
        return Pieces(facts, [torch.from_numpy(data)])
    if not isinstance(value, torch.Tensor):
        return None
    if value.is_quantized:
        facts = {"$": "quantized", "dtype": dtype_name(value.dtype), "shape": [*value.shape]}
        if value.qscheme() == torch.per_tensor_affine:
            return Pieces(facts, [value.int_repr(), value.q_scale(), value.q_zero_point()])
        scales, zeros = value.q_per_channel_scales(), value.q_per_channel_zero_points()
        return Pieces(facts, [value.int_repr(), scales, zeros, value.q_per_channel_axis()])
    layout = str(value.layout).removeprefix("torch.")
    if layout not in _INDICES:
        return None
    facts = {"$": "sparse", "layout": layout, "shape": [*value.shape]}
    value = value.detach()
    indices = [getattr(value, name)() for name in _INDICES[layout]]
    if value.is_sparse:
        return Pieces(facts | {"coalesced": value.is_coalesced()}, [*indices, value._values()])
    return Pieces(facts, [*indices, value.values()])


def join(facts: Mapping[str, Any], items: Sequence[Any]) -> Any:
    joins: dict[str, Callable[..., Any]] = {
        "ndarray": _ndarray,
        "sparse": _sparse,
        "quantized": _quantized,
    }
    return joins[facts["$"]](facts, *items)


def adopt(current: Any, new: Any) -> Any:
    """`current` with the contents of `new` where they fit, or else `new`."""
    if type(current) is np.ndarray and isinstance(new, np.ndarray):
        if (current.shape, current.dtype) == (new.shape, new.dtype) and current.flags.writeable:
            current[...] = new
            return current
    elif isinstance(current, torch.Tensor) and isinstance(new, torch.Tensor):
        alike = (current.shape, current.dtype) == (new.shape, new.dtype)
        if alike and current.is_sparse and new.is_sparse:
            return current.copy_(new)
    return new


def _ndarray(facts: Mapping[str, Any], data: torch.Tensor) -> Any:
    # view() refuses a dtype that holds pointers, whatever a file says.
    return data.numpy().view(facts["dtype"]).reshape(facts["shape"])


def _sparse(facts: Mapping[str, Any], *parts: Any) -> torch.Tensor:
    options: dict[str, Any] = {"size": facts["shape"], "check_invariants": True}
    if facts["layout"] == "sparse_coo":
        return torch.sparse_coo_tensor(*parts, is_coalesced=facts["coalesced"], **options)
    layout = {name: getattr(torch, name) for name in _INDICES}[facts["layout"]]
    return torch.sparse_compressed_tensor(*parts, layout=layout, **options)


def _quantized(facts: Mapping[str, Any], codes: torch.Tensor, *scaling: Any) -> torch.Tensor:
    dtype = dtype_named(facts["dtype"])
    # A byte holds four codes at most. A shape alone must not decide how much memory is taken.
    if torch.Size(facts["shape"]).numel() > 4 * codes.numel():
        raise Unsupported("A quantized tensor has a shape that its codes do not fill")
    zeros = torch.zeros(facts["shape"], device=codes.device)
    quantize: Any = torch.quantize_per_tensor if len(scaling) == 2 else torch.quantize_per_channel
    tensor: torch.Tensor = quantize(zeros, *scaling, dtype)
    # Through the storage, as two of these dtypes pack several codes into a byte.
    tensor.untyped_storage().copy_(codes.untyped_storage())
    return tensor
