"""torchrun --standalone --nproc-per-node 2 examples/lightning_model_parallel.py, with FSDP2."""

import os

import lightning
import tiny
import tiny_torch
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from checkpace.integrations.lightning import CheckpaceCallback


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = tiny_torch.LanguageModel()

    def configure_model(self):
        fully_shard(self.model.block, mesh=self.device_mesh["data_parallel"])
        fully_shard(self.model, mesh=self.device_mesh["data_parallel"])

    def training_step(self, tokens):
        return self.model(tokens)

    def train_dataloader(self):
        data = torch.tensor(tiny.sentences())
        return DataLoader(data, 8, shuffle=True, num_workers=flags.workers)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


flags = tiny.flags("runs/model_parallel")
ranks = int(os.environ["WORLD_SIZE"])
lightning.seed_everything(0, workers=True)
module = Module()

callback = CheckpaceCallback(flags.folder, every=flags.every, mirror=flags.mirror)
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=ranks,
    strategy=ModelParallelStrategy(data_parallel_size=ranks, tensor_parallel_size=1),
    max_steps=flags.steps,
    callbacks=[callback],
    enable_checkpointing=False,
    enable_progress_bar=False,
    logger=False,
)
trainer.fit(module, ckpt_path=callback.latest())

weights = [weight.detach().full_tensor().numpy() for weight in module.parameters()]
if trainer.is_global_zero:
    print("weights", tiny.digest(weights))
trainer.strategy.barrier()
