"""Fine-tune a LoRA adapter with TRL: python examples/with_trl.py, or under torchrun."""

import tiny
import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer

from checkpace.integrations.transformers import CheckpaceCallback

flags = tiny.flags("runs/trl")
torch.manual_seed(0)
# A real script would load these two with from_pretrained.
words = WordLevel({str(token): token for token in range(tiny.VOCABULARY)}, unk_token="0")
tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), eos_token="0", pad_token="0")
model = LlamaForCausalLM(
    LlamaConfig(
        vocab_size=tiny.VOCABULARY,
        hidden_size=tiny.WIDTH,
        intermediate_size=tiny.WIDTH,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
)
arguments = SFTConfig(
    flags.folder,
    max_steps=flags.steps,
    learning_rate=0.01,
    gradient_accumulation_steps=2,
    save_strategy="no",
    logging_steps=50,
    dataloader_num_workers=flags.workers,
    disable_tqdm=True,
    use_cpu=True,
    bf16=False,
)

callback = CheckpaceCallback(flags.folder, every=flags.every, mirror=flags.mirror)
trainer = SFTTrainer(
    model,
    arguments,
    train_dataset=Dataset.from_dict({"input_ids": tiny.sentences()}),
    processing_class=tokenizer,
    peft_config=LoraConfig(r=4, lora_dropout=0.1, task_type="CAUSAL_LM"),
    callbacks=[callback],
)
trainer.train(resume_from_checkpoint=callback.latest())

if trainer.is_world_process_zero():
    print("weights", tiny.digest(weight.detach().numpy() for weight in trainer.model.parameters()))
