"""The fixed workloads as numbers, so that their sizes are known without PyTorch or any memory."""

from dataclasses import dataclass

GPT2_POSITIONS = 1024


@dataclass(frozen=True)
class ModelShape:
    """Gives the dimensions of a decoder-only transformer, in the style of Llama or of GPT-2."""

    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    vocabulary: int
    tokens: int
    """How many tokens a rank trains on in a step."""
    is_llama: bool = True

    @property
    def head_width(self) -> int:
        """Return a head's width, rounded down to an even number as rotary positions need."""
        return self.width // self.heads // 2 * 2

    @property
    def layer_parameters(self) -> int:
        width = self.width
        if self.is_llama:
            attention = 2 * (self.heads + self.kv_heads) * self.head_width * width
            mlp, norms = 3 * self.mlp_width * width, 2 * width
        else:
            # Each of GPT-2's linear layers and norms also has a bias.
            attention = 4 * width * width + 4 * width
            mlp, norms = 2 * self.mlp_width * width + self.mlp_width + width, 4 * width
        return attention + mlp + norms

    @property
    def parameters(self) -> int:
        in_layers = self.layers * self.layer_parameters
        if self.is_llama:
            # Outside the layers are the token table, the output head and the last norm.
            return in_layers + (2 * self.vocabulary + 1) * self.width
        # Outside the layers are the token table, the position table and the last norm.
        return in_layers + (self.vocabulary + GPT2_POSITIONS + 2) * self.width

    @property
    def bytes(self) -> int:
        """Return the size of the state.

        A parameter has its weight and AdamW's two moments in float32. Llama adds a bfloat16 weight.
        """
        return self.parameters * (14 if self.is_llama else 12)

    def training_bytes(self, ranks: int) -> int:
        """Estimate a rank's memory: its share of the state and gradients, and what it gathers."""
        gradients = self.parameters * (6 if self.is_llama else 4)
        gathered = 8 * (self.layer_parameters + self.vocabulary * self.width)
        return (self.bytes + gradients) // ranks + gathered

    @property
    def description(self) -> str:
        kind = "Llama-shaped" if self.is_llama else "GPT-2"
        precision = "bfloat16, with float32 master weights" if self.is_llama else "float32"
        return (
            f"{kind}, {self.layers} layers of width {self.width:,}, with seeded random weights in "
            f"{precision}. AdamW takes a step on {self.tokens:,} random tokens a rank"
        )


# The large ones take their shapes from MLPerf Storage's checkpoint workloads. The last has 150
# layers where theirs has 128, which is what reaches their stated 18 TB.
SHAPES = {
    "tiny": ModelShape(2, 128, 384, 4, 2, 2048, tokens=32),
    "gpt2": ModelShape(12, 768, 3072, 12, 12, 50_257, tokens=64, is_llama=False),
    "llama-8b": ModelShape(32, 4096, 14_336, 32, 8, 128_256, tokens=2048),
    "llama-70b": ModelShape(80, 8192, 28_672, 128, 8, 128_256, tokens=2048),
    "llama-405b": ModelShape(126, 16_384, 53_248, 128, 8, 128_256, tokens=2048),
    "llama-1t": ModelShape(150, 25_872, 98_304, 192, 32, 128_256, tokens=2048),
}
