"""The samples stand for what users have stored. Never write one again.

The documents, checkpoints, ledger and mirror are opened beside their own tests.
"""

import json
import random
import shutil
import tomllib

import msgspec
import numpy as np
import torch
from lightning.pytorch import Trainer

from checkpace._audit.claim_schema import ClaimFile
from checkpace._bench.serving.systems import read_system
from checkpace.integrations._lightning import older
from tests.support.samples import SAMPLES, holds
from tests.support.sessions import latest, options, save


def test_a_system_file_opens_whole():
    path = SAMPLES / "system-v1.toml"
    assert holds(msgspec.to_builtins(read_system(str(path))), tomllib.loads(path.read_text()))


def keys(value, path=()):
    if isinstance(value, dict):
        return {path}.union(*(keys(inner, (*path, key)) for key, inner in value.items()))
    if isinstance(value, list | tuple):
        return {path}.union(*(keys(inner, path) for inner in value))
    return {path}


def test_a_claim_file_opens_whole():
    stored = tomllib.loads((SAMPLES / "claim-v1.toml").read_text())
    claim = ClaimFile.model_validate(stored)
    assert keys(claim.model_dump(exclude_unset=True, warnings=False)) == keys(stored)
    assert [row.time.value for row in claim.rows] == [20, 45]


def test_a_trainers_unfinished_save_is_passed_over_and_cleared(tmp_path):
    shutil.copytree(SAMPLES / "unfinished-v1", tmp_path, dirs_exist_ok=True)
    assert latest(options(tmp_path)) == (None, [])
    save(options(tmp_path), 3)
    assert not (tmp_path / "checkpoint-2").exists()


def test_our_entry_in_a_lightning_checkpoint_restores_the_generators():
    """The sample was captured after each generator was seeded with 7."""
    kept = json.loads((SAMPLES / "lightning-v1.json").read_text())["checkpace"]
    older.put_back(Trainer(accelerator="cpu", logger=False), kept)
    assert random.random() == random.Random(7).random()
    assert np.random.rand() == np.random.RandomState(7).rand()  # noqa: NPY002
    assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(7))
