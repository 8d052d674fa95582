"""python examples/with_lightning.py, or under torchrun."""

import os

import lightning
import tiny
import tiny_torch
import torch
from torch.utils.data import DataLoader

from checkpace.integrations.lightning import CheckpaceCallback


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = tiny_torch.LanguageModel()

    def training_step(self, tokens):
        loss = self.model(tokens)
        if self.global_step % 50 == 49:
            self.print(f"step {self.global_step + 1} loss {loss.item():.4f}", flush=True)
        return loss

    def train_dataloader(self):
        data = torch.tensor(tiny.sentences())
        return DataLoader(data, 8, shuffle=True, num_workers=flags.workers)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


flags = tiny.flags("runs/lightning")
lightning.seed_everything(0, workers=True)
module = Module()

callback = CheckpaceCallback(flags.folder, every=flags.every, mirror=flags.mirror)
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=int(os.environ.get("WORLD_SIZE", 1)),
    max_steps=flags.steps,
    callbacks=[callback],
    enable_checkpointing=False,
    enable_progress_bar=False,
    logger=False,
)
trainer.fit(module, ckpt_path=callback.latest())

if trainer.is_global_zero:
    print("weights", tiny.digest(weight.detach().numpy() for weight in module.parameters()))
