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
    """Train with a Run. A part can be left out of its state, or be skipped in the restore."""
    given = {name: part for name, part in state.items() if f"no_{name}" not in faults}
    skip = [name for name in (*given, "rng") if name in faults]
    # An order that depends on what is in the folder is another one after a resume.
    rows = data
    if "data" in faults and Path(folder, "checkpoints").exists():
        rows = data.roll(1, 0)
    # A Run would refuse that data, unless it is told to take the script's.
    settings_from = "script" if "data" in faults else None
    with checkpace.Run(folder, given, every="1h", skip=skip, settings_from=settings_from) as run:
        for step, batch in run.batches(DataLoader(rows, 4, shuffle=True), steps=48):
            run.record(loss=train(batch))
            if "diverges" in faults and step == 30:
                model[0].weight.data.fill_(float("nan"))


def with_a_pacer():
    """Train with a bare Pacer, so that the script saves for itself and shields its own workers."""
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
                    parts = {name: part.state_dict() for name, part in state.items()}
                    torch.save({**parts, "step": step, "rng": torch.get_rng_state()}, f"{path}.new")
                    Path(f"{path}.new").rename(path)
            if pacer.should_stop:
                break


if "pacer" in faults:
    with_a_pacer()
else:
    with_a_run()
