"""The engines by name, known without importing them.

An engine has `save(state, folder)`, which returns None or a future, and `load(state, folder)`.
"""

import re
from importlib.util import find_spec
from typing import NamedTuple


class Known(NamedTuple):
    maker: str
    """In this package."""
    module: str
    package: str
    configuration: str


_DCP = "get_state_dict and set_state_dict, with its default file writer and reader"
KNOWN = {
    "checkpace": Known("store:Ours", "torch", "checkpace", "a Store with its defaults"),
    "torch-save": Known(
        "files:TorchSave", "torch", "torch", "torch.save, and torch.load with mmap and weights_only"
    ),
    "safetensors": Known(
        "files:Safetensors", "safetensors", "safetensors", "save_file and load_file"
    ),
    "dcp": Known("dcp:Dcp", "torch", "torch", f"dcp.save and dcp.load on {_DCP}"),
    "dcp-async": Known(
        "dcp:DcpAsync", "torch", "torch", f"dcp.async_save with a reused DefaultStager, on {_DCP}"
    ),
    "tensorizer": Known(
        "files:Tensorizer",
        "tensorizer",
        "tensorizer",
        "write_state_dict, and a TensorDeserializer with its defaults",
    ),
    "orbax": Known(
        "files:Orbax",
        "orbax",
        "orbax-checkpoint",
        "its asynchronous StandardCheckpointer, on NumPy views of the tensors",
    ),
}
OURS = "checkpace"
DEFAULT = (OURS, "torch-save", "dcp-async")


def is_installed(name: str) -> bool:
    return find_spec(KNOWN[name].module) is not None


def spelled(name: str) -> str:
    return re.sub("[_. ]", "-", name.strip().lower())
