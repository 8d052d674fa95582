"""python examples/plain_loop.py, or under torchrun for DDP. Kill it and run it again."""

import tiny
import tiny_torch
import torch
import torch.distributed as dist

import checkpace

flags = tiny.flags("runs/plain")
rank = tiny_torch.join_the_ranks()
torch.manual_seed(rank)
model = tiny_torch.LanguageModel()
if dist.is_initialized():
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.998)

state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
with checkpace.Run(flags.folder, state, every=flags.every) as run:
    for step, tokens in run.batches(tiny_torch.loader(flags.workers), steps=flags.steps):
        loss = model(tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        run.record(loss=loss)
        if rank == 0 and step % 50 == 0:
            print(f"step {step} loss {loss.item():.4f}", flush=True)

if rank == 0:
    print("weights", tiny.digest(weight.detach().numpy() for weight in model.parameters()))
if dist.is_initialized():
    dist.destroy_process_group()
