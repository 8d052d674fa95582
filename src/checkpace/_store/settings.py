"""What a script asks of its optimizers, schedules and data, and how to put that back."""

import copy
import json
import warnings
from collections.abc import Collection, Iterator, Mapping, Sized
from contextlib import suppress
from typing import Any, NamedTuple, cast

from torch import Size, Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils.data import IterableDataset
from xxhash import xxh3_64_hexdigest

from checkpace._checkpoints.lineage import Settings, setting
from checkpace._core.wording import counted
from checkpace._store.parts import things_in
from checkpace._store.state import holders, modules

_NOT_OF_A_GROUP = {"params", "param_names", "initial_lr", "foreach", "fused", "capturable"}
"""These say how an update is computed, or repeat another setting."""
_NOT_OF_A_SCHEDULE = {"optimizer", "last_epoch", "base_lrs", "verbose"}
_PRIVATE_SETTINGS = ("_milestones", "_schedule_phases")
_SCHEDULERS = "the kind of scheduler"


class _OptimizerDict(NamedTuple):
    """An optimizer's state_dict, which a script put in the state in the optimizer's place."""

    state: Mapping[str, Any]
    name: str

    @property
    def param_groups(self) -> Any:
        return self.state[self.name]["param_groups"]


class ScriptSettings:
    """The optimizers and schedulers of a state, with the values that they had when it was made.

    A schedule that is a function, as a LambdaLR's is, stays the script's after any restore.
    """

    def __init__(self, state: Mapping[str, Any], *, may_reapply: bool = False) -> None:
        self._optimizers: dict[str, Optimizer] = {}
        self._schedulers: dict[str, Any] = {}
        things = things_in(state)
        for path, thing in things:
            if is_scheduler(thing):
                self._schedulers[path] = unwrapped(thing)
        for path, thing in sorted(things, key=lambda pair: not isinstance(pair[1], Optimizer)):
            if path not in self._schedulers:
                self._add_optimizers(path, thing)
        for name, part in state.items():
            if isinstance(part, Mapping) and isinstance(part.get("param_groups"), list):
                self._optimizers[name] = cast(Optimizer, _OptimizerDict(state, name))
        self.asked = self.now()
        # A restore changes these objects in place.
        self._groups: dict[str, list[dict[str, Any]]] = {}
        self._schedules: dict[str, Any] = {}
        if may_reapply:
            for path, optimizer in self._optimizers.items():
                self._groups[path] = [copy.deepcopy(_own(g)) for g in optimizer.param_groups]
            for path, scheduler in self._schedulers.items():
                self._schedules[path] = copy.deepcopy(scheduler.state_dict())

    def now(self) -> Settings:
        """Give each setting's present value."""
        found: dict[str, Any] = {}
        for path, optimizer in self._optimizers.items():
            for number, group in enumerate(optimizer.param_groups):
                for key, value in _own(group).items():
                    found[group_setting(path, number, key)] = value
        for path, scheduler in self._schedulers.items():
            found |= _schedule_settings(path, scheduler)
        written = {name: setting(value) for name, value in found.items()}
        return {name: text for name, text in written.items() if text is not None}

    def overruled(self) -> list[str]:
        """Name the settings that a load has replaced. A plateau's count of bad epochs is none."""
        counting = tuple(f"{n}." for n, s in self._schedulers.items() if not _can_be_replayed(s))
        return [
            name
            for name, value in self.now().items()
            if self.asked.get(name, value) != value and not name.startswith(counting)
        ]

    def kinds(self) -> Settings:
        """Name the classes, for a trainer that would load any state into any of them."""
        return {
            what: json.dumps(", ".join(type(unwrapped(part)).__name__ for part in parts) or "none")
            for what, parts in (
                ("the kind of optimizer", self._optimizers.values()),
                (_SCHEDULERS, self._schedulers.values()),
            )
        }

    def reapply(self, names: Collection[str]) -> None:
        """Give these settings the script's values again, after a restore has replaced them."""
        for path, optimizer in self._optimizers.items():
            driving = {
                name: scheduler
                for name, scheduler in self._schedulers.items()
                if unwrapped(scheduler.optimizer) is unwrapped(optimizer)
            }
            groups = list(zip(optimizer.param_groups, self._groups[path], strict=False))
            moved = _SCHEDULERS in names
            for number, (group, asked) in enumerate(groups):
                for key, value in asked.items():
                    if group_setting(path, number, key) in names:
                        moved = True
                        _set(group, key, value)
            for name, scheduler in driving.items():
                for key, value in self._schedules[name].items():
                    if any(n.startswith(f"{name}.{key}.") or n == f"{name}.{key}" for n in names):
                        moved = True
                        if not _can_be_replayed(scheduler):
                            setattr(scheduler, key, value)
            replayed = {name: s for name, s in driving.items() if _can_be_replayed(s)}
            if moved and replayed:
                self._replay(replayed)
            elif _SCHEDULERS in names:
                for group, asked in groups:
                    assign(group, "lr", asked["lr"])

    def _replay(self, schedulers: Mapping[str, LRScheduler]) -> None:
        """Take the script's schedules from their start to the restored step."""
        nested = {id(s) for outer in schedulers.values() for s in getattr(outer, "_schedulers", ())}
        steps = {name: steps_taken(s) for name, s in schedulers.items() if id(s) not in nested}
        for name in steps:
            schedulers[name].load_state_dict(copy.deepcopy(self._schedules[name]))
            steps[name] -= steps_taken(schedulers[name])
        for scheduler in schedulers.values():
            # The rate at a schedule's start need not be its base, as under a warm-up.
            first = scheduler.get_last_lr()
            for group, rate in zip(scheduler.optimizer.param_groups, first, strict=False):
                assign(group, "lr", rate)
        with warnings.catch_warnings():
            # PyTorch warns of a scheduler that steps before its optimizer has.
            warnings.simplefilter("ignore")
            for step in range(max(steps.values())):
                for name, count in steps.items():
                    if step < count:
                        schedulers[name].step()

    def _add_optimizers(self, path: str, thing: Any) -> None:
        for held in holders.held_by(thing):
            known = (unwrapped(optimizer) for optimizer in self._optimizers.values())
            if isinstance(held, Optimizer) and all(unwrapped(held) is not k for k in known):
                name = f"{path}~{len(self._optimizers)}" if path in self._optimizers else path
                self._optimizers[name] = held
                if held is thing:
                    # What an optimizer wraps, such as one rank's shard of it, follows it.
                    return


def _own(group: Mapping[str, Any]) -> dict[str, Any]:
    """Pick a group's settings. Under a schedule, the rate that counts is the base."""
    own = {key: value for key, value in group.items() if key not in _NOT_OF_A_GROUP}
    return own | {"lr": group["initial_lr"]} if "initial_lr" in group else own


def group_setting(path: str, number: int, key: str) -> str:
    return f"{path}[{number}].{key}" if number else f"{path}.{key}"


def _set(group: dict[str, Any], key: str, value: Any) -> None:
    if key == "lr" and group.get("initial_lr"):
        assign(group, "lr", group["lr"] * value / group["initial_lr"])
        key = "initial_lr"
    assign(group, key, value)


def assign(group: dict[str, Any], key: str, value: Any) -> None:
    """Set an option of an optimizer's group."""
    if isinstance(group.get(key), Tensor):
        # A captured graph or a compiled step reads this very tensor.
        group[key].fill_(float(value))
    else:
        group[key] = value


def is_scheduler(thing: Any) -> bool:
    """Tell a scheduler, whichever library's, from an object that holds the whole state."""
    thing = unwrapped(thing)
    if isinstance(thing, LRScheduler):
        return True
    if isinstance(thing, Optimizer) or not isinstance(getattr(thing, "optimizer", None), Optimizer):
        return False
    holds_a_model = any(isinstance(held, nn.Module) for held in holders.held_by(thing))
    return holders.is_stateful(thing) and hasattr(thing, "step") and not holds_a_model


def unwrapped(thing: Any) -> Any:
    """Give the optimizer or the scheduler inside a wrapper, such as Accelerate's."""
    inner = getattr(thing, "__dict__", {})
    if isinstance(thing, Optimizer) and isinstance(inner.get("optimizer"), Optimizer):
        return unwrapped(inner["optimizer"])
    if isinstance(inner.get("scheduler"), LRScheduler) and "model" not in inner:
        return inner["scheduler"]
    return thing


def _schedule_settings(path: str, scheduler: Any) -> dict[str, Any]:
    found = {
        f"{path}.{key}": value
        for key, value in vars(scheduler).items()
        if key in _PRIVATE_SETTINGS or not (key.startswith("_") or key in _NOT_OF_A_SCHEDULE)
    }
    for number, inner in enumerate(getattr(scheduler, "_schedulers", ())):
        found |= _schedule_settings(f"{path}._schedulers.{number}", inner)
    return found


def _can_be_replayed(scheduler: Any) -> bool:
    return isinstance(scheduler, LRScheduler) and not isinstance(scheduler, ReduceLROnPlateau)


def steps_taken(scheduler: Any) -> int:
    """Give the number of times that a scheduler has stepped."""
    # A ChainedScheduler leaves the counting to those inside it.
    return int(getattr(scheduler, "last_epoch", None) or 0) or max(
        map(steps_taken, getattr(scheduler, "_schedulers", ())), default=0
    )


def data_settings(loader: Any, world_size: int, *, is_whole: bool = False) -> Settings:
    """Give the number of samples behind a loader, if that is known whatever the batch size.

    `is_whole` says that every rank is given all the data, and the trainer shares it out.
    """
    data = getattr(loader, "dataset", loader)
    if isinstance(data, IterableDataset):
        # Accelerate wraps a stream, and one that makes its own batches counts those.
        data = vars(data).get("dataset", data)
        if getattr(loader, "batch_size", None) is None:
            return {}
    # A stream's __len__ may be there only to raise.
    with suppress(TypeError, NotImplementedError):
        if isinstance(data, Sized):
            samplers = (getattr(loader, "sampler", None), getattr(loader, "batch_sampler", None))
            shared_out = is_whole or any(hasattr(sampler, "num_replicas") for sampler in samplers)
            # Otherwise it may be one rank's share, which changes with the number of ranks.
            ranks = "" if shared_out or world_size == 1 else f" on one of {world_size} ranks"
            return {f"the data's length{ranks}": str(len(data))}
    return {}


def shape_settings(state: Mapping[str, Any], world_size: int) -> Settings:
    """Sum up the names and shapes of a state's parameters, or else of its tensors."""
    shapes = sorted(_shapes(state))
    if not shapes:
        return {}
    values = sum(size for _, _, size in shapes)
    checksum = xxh3_64_hexdigest(repr(shapes).encode())[:8]
    # A sharded parameter's shape may depend on the number of ranks.
    ranks = "" if world_size == 1 else f" on {world_size} ranks"
    summary = f"{counted(values, 'value')} in {counted(len(shapes), 'tensor')} (layout {checksum})"
    return {f"the shape of the weights{ranks}": f'"{summary}"'}


def _shapes(state: Mapping[str, Any]) -> Iterator[tuple[str, tuple[int, ...], int]]:
    things = things_in(state)
    named: list[tuple[str, Tensor]] = []
    for path, thing in things:
        if isinstance(thing, nn.Module):
            plain = modules.plain_names(thing)
            named += [(f"{path}.{plain(name)}", p) for name, p in thing.named_parameters()]
    for name, tensor in named or [pair for pair in things if isinstance(pair[1], Tensor)]:
        if not (nn.parameter.is_lazy(tensor) or tensor.is_nested):
            # DeepSpeed's stage 3 empties a parameter whenever it is not in use.
            shape = Size(getattr(tensor, "ds_shape", tensor.shape))
            yield name, tuple(shape), shape.numel()
