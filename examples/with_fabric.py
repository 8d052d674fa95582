"""python examples/with_fabric.py, or under torchrun. Kill it and run it again."""

import os

import lightning
import tiny
import tiny_torch
import torch
from torch.utils.data import DataLoader

import checkpace

flags = tiny.flags("runs/fabric")
fabric = lightning.Fabric(accelerator="cpu", devices=int(os.environ.get("WORLD_SIZE", 1)))
fabric.launch()
fabric.seed_everything(0, workers=True)

model = tiny_torch.LanguageModel()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
model, optimizer = fabric.setup(model, optimizer)
data = torch.tensor(tiny.sentences())
loader = fabric.setup_dataloaders(DataLoader(data, 8, shuffle=True, num_workers=flags.workers))

state = {"model": model, "optimizer": optimizer}
with checkpace.Run(flags.folder, state, every=flags.every) as run:
    for step, tokens in run.batches(loader, steps=flags.steps):
        loss = model(tokens)
        fabric.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        run.record(loss=loss)
        if step % 50 == 0:
            fabric.print(f"step {step} loss {loss.item():.4f}", flush=True)

fabric.print("weights", tiny.digest(weight.detach().numpy() for weight in model.parameters()))
fabric.barrier()
