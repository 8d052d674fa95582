"""A PyTorch script that uses checkpace, in which faults can be planted."""

import sys
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import checkpace

folder, *faults = sys.argv[1:]
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Dropout(0.2), torch.nn.Linear(16, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)
data = torch.randn(50, 4)
state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train(batch):
    time.sleep(0.01)
    loss = (model(batch) - batch.sum(1, keepdim=True)).pow(2).mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()
    return loss


def with_a_run():
    """A part can be left out of the state, or be skipped in the restore."""
    given = {name: each for name, each in state.items() if f"no_{name}" not in faults}
    skip = [name for name in (*given, "rng") if name in faults]
    # An order that depends on what is in the folder is another one after a resume.
    rows = data.roll(int(Path(folder, "checkpoints").exists() and "data" in faults), 0)
    place = "elsewhere" if "elsewhere" in faults else folder
    with checkpace.Run(place, given, every="1h", skip=skip) as run:
        for _, batch in run.batches(DataLoader(rows, 4, shuffle=True), steps=48):
            run.record(loss=train(batch))


def with_a_pacer():
    """It saves for itself, and has to shield its own workers."""
    path = Path(folder, "last.pt")
    saved = torch.load(path) if path.exists() else {"step": 0, "rng": torch.get_rng_state()}
    for name in state.keys() & saved.keys() - set(faults):
        state[name].load_state_dict(saved[name])
    order = [row % 50 for row in range(4 * saved["step"], 4 * 48)]
    loader = DataLoader(data, 4, sampler=order, num_workers=1)
    batches = iter(loader if "workers" in faults else checkpace.protect(loader))
    torch.set_rng_state(saved["rng"])
    with checkpace.Pacer(every="1h") as pacer:
        pacer.restored(saved["step"] or None)
        for step, batch in enumerate(batches, saved["step"] + 1):
            pacer.record(loss=train(batch))
            if pacer.should_save(step):
                with pacer.saving(step):
                    time.sleep(0.1)
                    parts = {name: each.state_dict() for name, each in state.items()}
                    torch.save({**parts, "step": step, "rng": torch.get_rng_state()}, f"{path}.new")
                    Path(f"{path}.new").rename(path)
            if pacer.should_stop:
                break


with_a_pacer() if "pacer" in faults else with_a_run()
