"""The examples' models under a stock Trainer or Lightning, with our callback only if asked."""

import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
import tiny

folder, *choices = sys.argv[1:]
torch.manual_seed(0)


def with_transformers():
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
    from transformers.trainer_utils import get_last_checkpoint

    shape = {"vocab_size": tiny.VOCABULARY, "n_embd": tiny.WIDTH, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**shape, bos_token_id=0, eos_token_id=0))
    arguments = TrainingArguments(
        folder,
        max_steps=150,
        learning_rate=0.01,
        save_strategy="no" if "callback" in choices else "steps",
        save_steps=15,
        logging_steps=10,
        disable_tqdm="no_bar" in choices,
        use_cpu=True,
    )
    data = [{"input_ids": tokens, "labels": tokens} for tokens in tiny.sentences()]
    trainer, latest = Trainer(model, arguments, train_dataset=data), get_last_checkpoint(folder)
    if "callback" in choices:
        from checkpace.integrations.transformers import CheckpaceCallback

        callback = CheckpaceCallback(folder, every="15 steps")
        trainer.add_callback(callback)
        latest = callback.latest()
    trainer.train(latest)


def with_lightning():
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint, TQDMProgressBar

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.line = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            loss = (self.line(batch) - 30 * batch).pow(2).mean()
            self.log("train_loss", loss, prog_bar=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.1)

    callbacks = [ModelCheckpoint(folder, save_last=True)]
    if "tqdm" in choices:
        callbacks.append(TQDMProgressBar())
    trainer = lightning.Trainer(max_epochs=8, callbacks=callbacks, logger=False)
    last = Path(folder, "last.ckpt")
    loader = torch.utils.data.DataLoader(torch.rand(20, 1))
    trainer.fit(Module(), loader, ckpt_path=last if last.exists() else None)


if "lightning" in choices:
    with_lightning()
else:
    with_transformers()
