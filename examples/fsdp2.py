"""torchrun --standalone --nproc-per-node 2 examples/fsdp2.py, with gradient accumulation."""

import tiny
import tiny_torch
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import checkpace

flags = tiny.flags("runs/fsdp2")
rank = tiny_torch.join_the_ranks()
torch.manual_seed(0)
model = tiny_torch.LanguageModel()
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
fully_shard(model.block, mesh=mesh)
fully_shard(model, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
torch.manual_seed(rank)

loader = tiny_torch.loader(flags.workers)
with checkpace.Run(
    flags.folder, {"model": model, "optimizer": optimizer}, every=flags.every
) as run:
    for step, batches in run.batches(loader, steps=flags.steps, accumulate=2):
        for tokens in batches:
            loss = model(tokens)
            (loss / len(batches)).backward()
        optimizer.step()
        optimizer.zero_grad()
        run.record(loss=loss)
        if rank == 0 and step % 50 == 0:
            print(f"step {step} loss {loss.item():.4f}", flush=True)

weights = [weight.detach().full_tensor().numpy() for weight in model.parameters()]
if rank == 0:
    print("weights", tiny.digest(weights))
dist.barrier()
dist.destroy_process_group()
