"""Benchmark a workload and an engine of your own:

checkpace bench --workload examples/own_bench.py:many_tensors --engine examples/own_bench.py:Plain
"""

from pathlib import Path

import torch


def many_tensors():
    """2,500 parameters of 4 kB under AdamW, which makes 10,000 small tensors."""
    torch.manual_seed(0)
    model = torch.nn.ParameterList(torch.randn(32, 32) for _ in range(2500))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step():
        torch.stack(list(model)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return {"model": model, "optimizer": optimizer}, step


class Plain:
    """Saves each part of the state to a file of its own."""

    configuration = f"torch.save {torch.__version__} of each part's state_dict, with no mmap"

    def save(self, state, folder):
        """Write into `folder`. An asynchronous engine would return a future here."""
        for name, part in state.items():
            torch.save(part.state_dict(), Path(folder, name))

    def load(self, state, folder):
        for name, part in state.items():
            part.load_state_dict(torch.load(Path(folder, name), weights_only=True))
