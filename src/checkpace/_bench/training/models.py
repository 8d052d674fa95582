"""GPT-2 and Llama, built from a shape."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from checkpace._bench.training.shapes import GPT2_POSITIONS, Shape


class Decoder(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.tokens = nn.Embedding(shape.vocabulary, shape.width)
        self.positions = None if shape.llama else nn.Embedding(GPT2_POSITIONS, shape.width)
        self.layers = nn.ModuleList(_Layer(shape) for _ in range(shape.layers))
        self.norm = _norm(shape)
        # GPT-2 reads its logits from the table of tokens.
        self.head = nn.Linear(shape.width, shape.vocabulary, bias=False) if shape.llama else None

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens)
        if self.positions:
            x = x + self.positions.weight[: len(tokens)]
        for layer in self.layers:
            # The large shapes' activations would not fit otherwise.
            x = checkpoint(layer, x, use_reentrant=False) if self.shape.llama else layer(x)
        return functional.linear(self.norm(x), (self.head or self.tokens).weight)


class _Layer(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape, bias = shape, not shape.llama
        all_heads = shape.heads + 2 * shape.kv_heads
        self.attention_norm, self.mlp_norm = _norm(shape), _norm(shape)
        self.qkv = nn.Linear(shape.width, all_heads * shape.head_width, bias)
        self.out = nn.Linear(shape.heads * shape.head_width, shape.width, bias)
        self.gate = nn.Linear(shape.width, shape.inner, bias) if shape.llama else None
        self.up = nn.Linear(shape.width, shape.inner, bias)
        self.down = nn.Linear(shape.inner, shape.width, bias)

    def forward(self, x: Tensor) -> Tensor:
        shape = self.shape
        heads = self.qkv(self.attention_norm(x)).view(1, len(x), -1, shape.head_width)
        q, k, v = heads.transpose(1, 2).split([shape.heads, shape.kv_heads, shape.kv_heads], 1)
        if shape.llama:
            q, k = _turned(q), _turned(k)
        seen = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(seen.transpose(1, 2).reshape(len(x), -1))
        up = self.up(normed := self.mlp_norm(x))
        inner = functional.silu(self.gate(normed)) * up if self.gate else functional.gelu(up)
        return torch.add(x, self.down(inner))


def _norm(shape: Shape) -> nn.Module:
    return nn.RMSNorm(shape.width) if shape.llama else nn.LayerNorm(shape.width)


def _turned(heads: Tensor) -> Tensor:
    """Rotary positions."""
    first, second = heads.chunk(2, -1)
    speeds = 500_000 ** -torch.linspace(0, 1, first.shape[-1], device=heads.device)
    angles = torch.outer(torch.arange(heads.shape[-2], device=heads.device), speeds)
    cos, sin = angles.cos().to(heads.dtype), angles.sin().to(heads.dtype)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
