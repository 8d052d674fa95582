"""A digest of each part of a state on this rank, with which a drill compares two launches."""

import ctypes
from collections.abc import Mapping
from typing import Any

import msgspec
import torch
from xxhash import xxh3_64

from checkpace._store.state import tensors
from checkpace._store.state.capture import Capture


def digests(state: Mapping[str, Any], data_position: object) -> dict[str, str]:
    with torch.no_grad():
        capture = Capture(state)
    nodes = capture.state | {"checkpace.rng": capture.rng, "checkpace.data": data_position}
    found = {name: xxh3_64(msgspec.json.encode(node)) for name, node in nodes.items()}
    for key, tensor in capture.tensors.items():
        data = tensors.bits(tensors.local(tensor)).contiguous().cpu()
        if data.nbytes:
            memory = (ctypes.c_char * data.nbytes).from_address(data.data_ptr())
            found[capture.parts[key]].update(memoryview(memory))
    return {name: digest.hexdigest() for name, digest in found.items()}
