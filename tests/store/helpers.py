"""States and small tools that several of the Store's test files use."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from tests.support.training import new_state


def steps(location):
    """List the step of each checkpoint's folder, complete or not."""
    return [int(folder.name.split("-")[1]) for folder in sorted(location.glob("step-*"))]


def set_tensor(**fields):
    """Return a change for `forge`, which sets fields of the tensor "a"."""
    return lambda body: body["tensors"]["a"].update(fields)


class Wrapper:
    """An object of the user's own that passes on the state of the parts that it holds."""

    def __init__(self, **parts):
        self.parts, self.total = parts, torch.ones(1)

    def __iter__(self):
        return iter(self.parts)

    def state_dict(self):
        return {name: part.state_dict() for name, part in self.parts.items()} | {"t": self.total}

    def load_state_dict(self, state):
        self.total.zero_().add_(state["t"])
        for name, part in self.parts.items():
            part.load_state_dict(state[name])


def noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def lookalikes():
    """Return pairs of tensors that a sum of bits, by row or by column, would take for equal."""
    base, count = noise(4096, 128), torch.arange(2**20)
    return {
        "rolled by a row of the hash": (base, base.roll(128, 0)),
        "rolled by a word": (base, base.roll(1)),
        "negated": (base, -base),
        "negated doubles": (base.double(), -base.double()),
        "strided mask": (count % 2 == 0, count % 2 == 1),
        "block mask": (count < 2**19, count >= 2**19),
        "halves of an identity": torch.eye(1024).chunk(2, 1),
        "signed zeros": (torch.zeros(2**16), -torch.zeros(2**16)),
    }


def fsdp(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model.body, mesh=mesh)
    return fully_shard(model, mesh=mesh)


class Factored(torch.optim.SGD):
    """Has state of other shapes than its parameter's, as Adafactor, which FSDP2 cannot run."""

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter.ndim == 2:
                state, rows = self.state[parameter], parameter.grad.square().sum(1, keepdim=True)
                state["rows"] = state.get("rows", 1) + rows
                parameter.sub_(0.01 * parameter.grad / state["rows"])


SETUPS = {
    "ddp": {"wrap": DistributedDataParallel},
    "fsdp": {"wrap": fsdp},
    "factored": {"wrap": fsdp, "optimizer": Factored},
}


def launched(setup, seed=0):
    """Build a training state on this rank, and give the rank its own random numbers."""
    state = new_state(seed, **SETUPS[setup])
    torch.manual_seed(100 * seed + dist.get_rank())
    return state
