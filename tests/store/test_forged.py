"""Records whose checksums are right, and whose contents no save would write."""

import json
from fractions import Fraction

import numpy as np
import pytest
import torch
from xxhash import xxh3_64_hexdigest

import checkpace
from checkpace import InputError, RestoreError
from tests.store.helpers import set_tensor
from tests.support.training import folder_of, forge


def saved(location, state, change=lambda record: None):
    with checkpace.Store(location) as store:
        store.save(1, state)
    path = folder_of(location, 1) / "rank-00000.json"
    change(record := json.loads(path.read_text()))
    path.write_bytes(data := json.dumps(record).encode())
    listed = {"bytes": len(data), "xxh3": [xxh3_64_hexdigest(data)]}
    forge(path.parent, lambda body: body["files"][-1].update(listed))


def set_part(**fields):
    return lambda record: record["state"]["part"].update(fields)


@pytest.mark.filterwarnings("ignore:.*quantize")
@pytest.mark.parametrize(
    ("make", "fields", "problem"),
    [
        (lambda: np.float64(0.1), {"value": ["O", "QUFBQUFBQUE="]}, "has the NumPy dtype object"),
        (lambda: Fraction(1, 3), {"value": ["1e999999999"]}, "Could not restore step 1"),
        (
            lambda: torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8),
            {"shape": [10**6]},
            "a shape that its codes do not fill",
        ),
    ],
    ids=["pointer", "vast number", "vast shape"],
)
def test_a_restore_refuses(location, make, fields, problem):
    saved(location, {"part": make()}, set_part(**fields))
    with checkpace.Store(location) as store, pytest.raises(RestoreError, match=problem):
        store.restore({"part": None})


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"$": "module"}, "a key for each item"),
        ({"keys": ["a", "b"]}, "a key for each item"),
        ({"items": 1}, "Expected `array`"),
        ({"items": [{}]}, "missing required field"),
        ({"items": [{"$": "tensor", "key": "other"}]}, "lacks the tensor 'other'"),
    ],
)
def test_an_export_refuses(location, tmp_path, fields, problem):
    saved(location, {"part": {"a": torch.ones(2)}}, set_part(**fields))
    with pytest.raises(InputError, match=problem):
        checkpace.checkpoints(location, export=tmp_path / "out")


def test_an_export_checks_a_dtypes_size(location, tmp_path):
    saved(location, {"a": (weight := torch.ones(2)), "model": {"weight": weight}})
    forge(folder_of(location, 1), set_tensor(dtype="float64"))
    with pytest.raises(InputError, match="a size that no float64 has"):
        checkpace.checkpoints(location, export=tmp_path / "out")


@pytest.mark.parametrize("names", [["__metadata__"], [1, "1"]])
def test_an_export_loses_no_tensor_to_its_name(location, tmp_path, names):
    saved(location, {"model": {name: torch.ones(2) for name in names}})
    with pytest.raises(InputError, match="would stand for two things"):
        checkpace.checkpoints(location, export=tmp_path / "out")
