"""The examples' model and loader in PyTorch."""

import os

import torch
import torch.distributed as dist
from tiny import LENGTH, VOCABULARY, WIDTH, sentences
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.place = nn.Parameter(torch.zeros(LENGTH - 1, WIDTH))
        self.block = nn.TransformerEncoderLayer(WIDTH, 2, 64, dropout=0.1, batch_first=True)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        """The loss of predicting each next token."""
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH - 1)
        hidden = self.block(self.embed(tokens[:, :-1]) + self.place, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).transpose(1, 2), tokens[:, 1:])


def join_the_ranks():
    """Under torchrun. Returns this process's rank."""
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    return int(os.environ.get("RANK", 0))


def loader(workers):
    data = torch.tensor(sentences())
    sampler = DistributedSampler(data) if dist.is_initialized() else None
    return DataLoader(data, 8, shuffle=not sampler, sampler=sampler, num_workers=workers)
