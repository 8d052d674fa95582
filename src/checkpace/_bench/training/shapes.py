"""The fixed workloads, as numbers. Their sizes are known without PyTorch, and before building."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    inner: int
    heads: int
    kv_heads: int
    vocabulary: int
    tokens: int
    """For each rank and step."""
    llama: bool = True

    @property
    def head_width(self) -> int:
        return self.width // self.heads // 2 * 2

    @property
    def layer_parameters(self) -> int:
        if self.llama:
            attention = 2 * (self.heads + self.kv_heads) * self.head_width
            return self.width * (attention + 3 * self.inner + 2)
        return self.width * (4 * self.width + 2 * self.inner + 9) + self.inner

    @property
    def parameters(self) -> int:
        rows = 2 * self.vocabulary + 1 if self.llama else self.vocabulary + GPT2_POSITIONS + 2
        return self.layers * self.layer_parameters + rows * self.width

    @property
    def bytes(self) -> int:
        """AdamW's two moments and a weight in float32, and for Llama that in bfloat16 too."""
        return self.parameters * (14 if self.llama else 12)

    def training_bytes(self, ranks: int) -> int:
        """On one rank: its share of the state and the gradients, and the layers that it gathers."""
        gradients = self.parameters * (6 if self.llama else 4)
        gathered = 8 * (self.layer_parameters + self.vocabulary * self.width)
        return (self.bytes + gradients) // ranks + gathered

    @property
    def description(self) -> str:
        kind = "Llama-shaped" if self.llama else "GPT-2"
        precision = "bfloat16, with float32 master weights" if self.llama else "float32"
        return (
            f"{kind}, {self.layers} layers of width {self.width:,}, with seeded random weights in "
            f"{precision}. AdamW takes a step on {self.tokens:,} random tokens a rank"
        )


GPT2_POSITIONS = 1024

# The large ones take their shapes from MLPerf Storage's checkpoint workloads. The last has 150
# layers where theirs has 128, which is what reaches their stated 18 TB.
SHAPES = {
    "tiny": Shape(2, 128, 384, 4, 2, 2048, tokens=32),
    "gpt2": Shape(12, 768, 3072, 12, 12, 50_257, tokens=64, llama=False),
    "llama-8b": Shape(32, 4096, 14_336, 32, 8, 128_256, tokens=2048),
    "llama-70b": Shape(80, 8192, 28_672, 128, 8, 128_256, tokens=2048),
    "llama-405b": Shape(126, 16_384, 53_248, 128, 8, 128_256, tokens=2048),
    "llama-1t": Shape(150, 25_872, 98_304, 192, 32, 128_256, tokens=2048),
}
