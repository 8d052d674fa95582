"""Write one model of a checkpoint for other programs, with no running state.

`models` finds the model in the ranks' records, and writes it as one safetensors file. For a
Transformers or PEFT model, `pretrained` writes a folder for `from_pretrained` instead. It does so
from the configuration that `state.pretrained` recorded at the save.
"""
