"""Let Lightning load the plain data that ordinary scripts put in a checkpoint.

By default PyTorch loads only tensors and built-in values, so a path among the hyperparameters, or a
learning rate that NumPy computed, would make every resume fail.
"""

import argparse
import collections
import dataclasses
import enum
import pathlib
import types
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from lightning.pytorch import Trainer
from torch import serialization

_DTYPES = ("bool", "uint8", "int32", "int64", "float16", "float32", "float64")
_PLAIN_DATA: list[Any] = [
    *(argparse.Namespace, types.SimpleNamespace, pathlib.PosixPath, collections.Counter, range),
    *(np.ndarray, np.dtype, *(type(np.dtype(name)) for name in _DTYPES)),
    # These two functions rebuild a scalar and an array.
    *(np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]),
]


def allowing_plain_data(trainer: Trainer) -> AbstractContextManager[None]:
    """Allow those classes in a block, with the dataclasses and enums of this launch's settings."""
    owners = (trainer.lightning_module, getattr(trainer, "datamodule", None))
    settings = [owner.hparams for owner in owners if owner is not None]
    wanted = {*_PLAIN_DATA, *_classes_in(settings)}
    # The block's end withdraws all that it was given, even what the script had allowed itself.
    return serialization.safe_globals(list(wanted - set(serialization.get_safe_globals())))


def _classes_in(value: Any) -> Iterator[type]:
    is_dataclass = dataclasses.is_dataclass(value) and not isinstance(value, type)
    if is_dataclass or isinstance(value, enum.Enum):
        yield type(value)
    if is_dataclass or isinstance(value, argparse.Namespace | types.SimpleNamespace):
        value = getattr(value, "__dict__", {})
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _classes_in(item)
