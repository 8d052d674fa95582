"""python examples/with_transformers.py, or under torchrun."""

import tiny
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from checkpace.integrations.transformers import CheckpaceCallback

flags = tiny.flags("runs/transformers")
torch.manual_seed(0)
shape = {"vocab_size": tiny.VOCABULARY, "n_embd": tiny.WIDTH, "n_layer": 1, "n_head": 2}
model = GPT2LMHeadModel(GPT2Config(**shape, bos_token_id=0, eos_token_id=0))
arguments = TrainingArguments(
    flags.folder,
    max_steps=flags.steps,
    learning_rate=0.01,
    save_strategy="no",
    logging_steps=50,
    dataloader_num_workers=flags.workers,
    disable_tqdm=True,
    use_cpu=True,
)
data = [{"input_ids": tokens, "labels": tokens} for tokens in tiny.sentences()]

callback = CheckpaceCallback(flags.folder, every=flags.every, mirror=flags.mirror)
trainer = Trainer(model, arguments, train_dataset=data, callbacks=[callback])
trainer.train(resume_from_checkpoint=callback.latest())

if trainer.is_world_process_zero():
    print("weights", tiny.digest(weight.detach().numpy() for weight in model.parameters()))
