"""Stored runs resume in their place. The samples stand for users' folders. Never rewrite them."""

import json
import shutil

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from checkpace import Run
from tests.support.loaders import prepared, shuffled_rows
from tests.support.samples import SAMPLES

VERSION_1_LOADERS = {
    "sampler": lambda: DataLoader(range(22), 2, sampler=DistributedSampler(range(22), 1, 0)),
    "stream": lambda: StatefulDataLoader(shuffled_rows(), 2),
    "accelerate": lambda: prepared(
        DataLoader(range(22), 2, shuffle=True), use_stateful_dataloader=True
    ),
}


def batches_until(folder, name, steps):
    torch.manual_seed(0)
    loader = VERSION_1_LOADERS[name]()
    with Run(folder, {}, every="1h") as run:
        return [repr(batch) for _, batch in run.batches(loader, steps=steps)]


@pytest.mark.parametrize("name", VERSION_1_LOADERS)
def test_version_1_resumes_in_its_second_epoch(tmp_path, name):
    """Each sample was stopped at step 16."""
    shutil.copytree(SAMPLES / "loaders-v1" / name, tmp_path / "checkpoints")
    expected = batches_until(tmp_path / "whole", name, 30)
    assert batches_until(tmp_path, name, 17) + batches_until(tmp_path, name, 30) == expected[16:]


def train(folder, steps):
    """Train on whole numbers and halves alone, which every machine adds alike."""
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    loader = DataLoader(torch.arange(12.0).unsqueeze(1), 2, shuffle=True)
    state = {"model": model, "optimizer": optimizer, "losses": []}
    with Run(folder, state, every="1h", keep=1) as run:
        first = run.step
        for _, batch in run.batches(loader, steps=steps):
            loss = model(batch + torch.randint(4, ())).sum()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            run.record(loss=loss)
            state["losses"].append(loss.item())
    return first, state["losses"], model.weight.item(), run.findings


def test_version_2_resumes_exactly(tmp_path):
    """The sample was stopped at step 6, and again at step 9."""
    shutil.copytree(SAMPLES / "run-v2", tmp_path / "run")
    assert train(tmp_path / "run", 14) == (9, *train(tmp_path / "whole", 14)[1:3], [])
    files = (tmp_path / "run/ledger").iterdir()
    records = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    verdicts = {record["step"]: record["verdict"] for record in records if "verdict" in record}
    assert verdicts == {6: "plausible", 9: "plausible"}
