"""python examples/with_accelerate.py, or under torchrun. Kill it and run it again."""

import tiny
import tiny_torch
import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils.data import DataLoader

import checkpace

flags = tiny.flags("runs/accelerate")
accelerator = Accelerator(cpu=not torch.cuda.is_available(), gradient_accumulation_steps=3)
set_seed(0, device_specific=True)
model = tiny_torch.LanguageModel()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.998)
loader = DataLoader(torch.tensor(tiny.sentences()), 8, shuffle=True, num_workers=flags.workers)
model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)

state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
with checkpace.Run(flags.folder, state, every=flags.every) as run:
    for step, tokens in run.batches(loader, steps=flags.steps):
        with accelerator.accumulate(model):
            loss = model(tokens)
            accelerator.backward(loss)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        run.record(loss=loss)
        if step % 50 == 0:
            accelerator.print(f"step {step} loss {loss.item():.4f}", flush=True)

weights = (weight.detach().cpu().numpy() for weight in model.parameters())
accelerator.print("weights", tiny.digest(weights))
accelerator.end_training()
