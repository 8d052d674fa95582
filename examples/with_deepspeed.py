"""Train with DeepSpeed ZeRO: torchrun --nproc-per-node=2 examples/with_deepspeed.py"""

import os

import deepspeed
import tiny
import torch
from accelerate import DistributedType, PartialState
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from checkpace.integrations.transformers import CheckpaceCallback

on_cpu = not torch.cuda.is_available()
if on_cpu:
    # None of this is needed on GPUs. On a CPU, DeepSpeed would compile an optional operation, and
    # Accelerate would take each rank to be alone.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo")
    PartialState(cpu=True).distributed_type = DistributedType.DEEPSPEED

flags = tiny.flags("runs/deepspeed")
arguments = TrainingArguments(
    flags.folder,
    deepspeed={
        "zero_optimization": {
            "stage": int(os.environ.get("ZERO_STAGE", 2)),
            "reduce_bucket_size": 100_000,
        },
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
    },
    accelerator_config={"use_configured_state": on_cpu},
    max_steps=flags.steps,
    learning_rate=0.01,
    gradient_accumulation_steps=2,
    save_strategy="no",
    logging_steps=50,
    dataloader_num_workers=flags.workers,
    disable_tqdm=True,
)
torch.manual_seed(0)
shape = {"vocab_size": tiny.VOCABULARY, "n_embd": tiny.WIDTH, "n_layer": 1, "n_head": 2}
model = GPT2LMHeadModel(GPT2Config(**shape, bos_token_id=0, eos_token_id=0))
data = [{"input_ids": tokens, "labels": tokens} for tokens in tiny.sentences()]

callback = CheckpaceCallback(flags.folder, every=flags.every, mirror=flags.mirror)
trainer = Trainer(model, arguments, train_dataset=data, callbacks=[callback])
trainer.train(resume_from_checkpoint=callback.latest())

# At stage 3 each rank holds only a part of every weight.
with deepspeed.zero.GatheredParameters(list(model.parameters())):
    if trainer.is_world_process_zero():
        print(
            "weights", tiny.digest(weight.detach().cpu().numpy() for weight in model.parameters())
        )
