"""Build GPT-2 or Llama from its shape."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from checkpace._bench.training.shapes import GPT2_POSITIONS, ModelShape


class Decoder(nn.Module):
    """Maps one sequence of tokens to logits."""

    def __init__(self, shape: ModelShape) -> None:
        super().__init__()
        self.shape = shape
        self.tokens = nn.Embedding(shape.vocabulary, shape.width)
        self.positions = None if shape.is_llama else nn.Embedding(GPT2_POSITIONS, shape.width)
        self.layers = nn.ModuleList(_DecoderLayer(shape) for _ in range(shape.layers))
        self.norm = _norm(shape)
        # GPT-2 reads its logits from the table of tokens.
        self.head = nn.Linear(shape.width, shape.vocabulary, bias=False) if shape.is_llama else None

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens)
        if self.positions:
            x = x + self.positions.weight[: len(tokens)]
        for layer in self.layers:
            # Llama recomputes its activations, since those of the large shapes would not fit.
            x = checkpoint(layer, x, use_reentrant=False) if self.shape.is_llama else layer(x)
        output = self.head or self.tokens
        return functional.linear(self.norm(x), output.weight)


class _DecoderLayer(nn.Module):
    """Applies causal attention and then an MLP, each after a norm and with a residual."""

    def __init__(self, shape: ModelShape) -> None:
        super().__init__()
        self.shape, bias = shape, not shape.is_llama
        all_heads = shape.heads + 2 * shape.kv_heads
        self.attention_norm, self.mlp_norm = _norm(shape), _norm(shape)
        self.qkv = nn.Linear(shape.width, all_heads * shape.head_width, bias)
        self.out = nn.Linear(shape.heads * shape.head_width, shape.width, bias)
        self.gate = nn.Linear(shape.width, shape.mlp_width, bias) if shape.is_llama else None
        self.up = nn.Linear(shape.width, shape.mlp_width, bias)
        self.down = nn.Linear(shape.mlp_width, shape.width, bias)

    def forward(self, x: Tensor) -> Tensor:
        shape = self.shape
        heads = self.qkv(self.attention_norm(x)).view(1, len(x), -1, shape.head_width)
        q, k, v = heads.transpose(1, 2).split([shape.heads, shape.kv_heads, shape.kv_heads], 1)
        if shape.is_llama:
            q, k = _rotate(q), _rotate(k)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).reshape(len(x), -1))
        normed = self.mlp_norm(x)
        up = self.up(normed)
        hidden = functional.silu(self.gate(normed)) * up if self.gate else functional.gelu(up)
        return torch.add(x, self.down(hidden))


def _norm(shape: ModelShape) -> nn.Module:
    return nn.RMSNorm(shape.width) if shape.is_llama else nn.LayerNorm(shape.width)


def _rotate(heads: Tensor) -> Tensor:
    """Apply rotary position embeddings."""
    first, second = heads.chunk(2, -1)
    frequencies = 500_000 ** -torch.linspace(0, 1, first.shape[-1], device=heads.device)
    angles = torch.outer(torch.arange(heads.shape[-2], device=heads.device), frequencies)
    cos, sin = angles.cos().to(heads.dtype), angles.sin().to(heads.dtype)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
