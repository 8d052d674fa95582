"""Keep the schedulers and gradient scalers that a script uses, but did not put in its Run's state.

They are searched for as the loop begins, so they may be built before or after the Run. A scheduler
is known by the optimizer that it drives. Several of one kind go by their variables' names.
"""

import copy
import gc
import inspect
import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from checkpace._checkpoints.lineage import Lineage, Settings
from checkpace._core.errors import InputError
from checkpace._core.wording import listing
from checkpace._distributed.ranks import Ranks
from checkpace._pacing.process_state import instances_of
from checkpace._store import settings
from checkpace._store.foreign.parts import ForeignCheckpoint
from checkpace._store.parts import things_in
from checkpace._store.state import attributes, holders, plain
from checkpace._store.state.leaves import UnsupportedValue
from checkpace._store.state.modules import is_under

_MAX_NAME_DEPTH = 3
_MAX_NAME_WIDTH = 1000


class LeftOut:
    """Make one right after the restore, and call `resume` as the loop begins."""

    def __init__(
        self, state: Mapping[str, Any], saved: Mapping[str, Any] | None, skip: Collection[str]
    ) -> None:
        self.found: dict[str, Any] = {}
        """Each scheduler and scaler, by a name that is the same on every launch."""
        self._saved, self._skip = saved or {}, skip
        self._known = [settings.unwrapped(thing) for _, thing in things_in(state)]
        self._optimizers = {
            path: thing
            for path, (thing, _) in attributes.owners_in(state).items()
            if isinstance(thing, Optimizer)
        }
        # Building a scheduler sets the learning rate to that of its first step.
        self._restored_groups = {
            path: [copy.deepcopy(_options(group)) for group in optimizer.param_groups]
            for path, optimizer in self._optimizers.items()
        }
        self._launched_at: dict[str, int] = {}
        self._at_launch: dict[str, dict[str, Any]] = {}

    def resume(self, ranks: Ranks, lineage: Lineage, foreign: ForeignCheckpoint | None) -> None:
        """Find them, and load them from the run's checkpoint or from the one that it starts from.

        Every rank calls this together. It refuses a schedule that is not the run's.
        """
        ranks.run_on_all(self._find)
        wanted = {
            name: thing
            for name, thing in self.found.items()
            # A script that has moved its scheduler forward knows where it wants it.
            if settings.steps_taken(thing) == self._launched_at[name]
            and not any(is_under(name, prefix) for prefix in self._skip)
        }
        script, asked = self._script_settings(wanted)
        overruled = ranks.run_on_rank_0(lambda: lineage.ask(asked))

        def load() -> None:
            if foreign:
                self._load_foreign(foreign, wanted)
            else:
                self._load_saved(wanted)
            if lineage.settings_from == "script":
                script.reapply([*overruled, *self._rebased(wanted)])

        ranks.run_on_all(load)

    def _find(self) -> None:
        """Search the process. Raise `InputError` for several that cannot be told apart."""
        kinds = self._search()
        if any(len(things) > 1 for things in kinds.values()):
            # One may have been discarded, as after a search for the learning rate.
            del kinds
            gc.collect()
            kinds = self._search()
        for kind, things in kinds.items():
            for number, thing in enumerate(_in_order(kind, things)):
                self.found[f"{kind}~{number}" if number else kind] = thing
        for name, thing in self.found.items():
            self._at_launch[name] = _values(thing, {})
            self._launched_at[name] = settings.steps_taken(thing)
            if name in self._saved:
                self._launched_at[name] = self._saved[name]["launched_at"]

    def _search(self) -> dict[str, list[Any]]:
        candidates = instances_of(_may_be_left_out)
        if gc.get_freeze_count():
            # The garbage collector does not list what was there at gc.freeze().
            named = [thing for _, thing in _variables() if _may_be_left_out(type(thing))]
            candidates = list({id(thing): thing for thing in candidates + named}.values())
        kinds: dict[str, list[Any]] = defaultdict(list)
        for thing in candidates:
            if isinstance(thing, torch.amp.GradScaler):
                if thing.is_enabled():
                    kinds["GradScaler"].append(thing)
            elif _is_accelerator(type(thing)):
                if thing.gradient_accumulation_steps > 1 and self._is_prepared_by(thing):
                    kinds["Accelerator"].append(_AccumulationCount(thing))
            elif path := self._optimizer_of(thing):
                kinds[f"{path}.{type(thing).__name__}"].append(thing)
        schedulers = [thing for things in kinds.values() for thing in things]
        # A scheduler that steps others saves them too.
        inner = [part for outer in schedulers for part in vars(outer).get("_schedulers", ())]
        covered = set(map(id, self._known + inner))
        left = {
            kind: [thing for thing in things if id(thing) not in covered]
            for kind, things in sorted(kinds.items())
        }
        return {kind: things for kind, things in left.items() if things}

    def _is_prepared_by(self, accelerator: Any) -> bool:
        ours = {id(settings.unwrapped(optimizer)) for optimizer in self._optimizers.values()}
        prepared = getattr(accelerator, "_optimizers", ())
        return any(id(settings.unwrapped(optimizer)) in ours for optimizer in prepared)

    def _optimizer_of(self, thing: Any) -> str | None:
        """Give the path of the optimizer that a scheduler drives, or None if it is no scheduler."""
        members = list(getattr(thing, "__dict__", {}).values())
        if any(isinstance(member, nn.Module) for member in members):
            # It is a trainer.
            return None
        held = {id(settings.unwrapped(item)) for item in members if isinstance(item, Optimizer)}
        for path, optimizer in self._optimizers.items():
            if id(settings.unwrapped(optimizer)) in held:
                return path
        return None

    def _script_settings(
        self, things: Mapping[str, Any]
    ) -> tuple[settings.ScriptSettings, Settings]:
        """Give what the script asks of the schedulers, before a load replaces it."""
        schedulers = {name: thing for name, thing in things.items() if _has_settings(thing)}
        driven = {path: self._optimizers[path] for path in self._driven_by(schedulers)}
        script = settings.ScriptSettings(driven | schedulers, may_reapply=True)
        prefixes = tuple(f"{name}." for name in schedulers)
        asked = {name: value for name, value in script.asked.items() if name.startswith(prefixes)}
        if schedulers:
            asked["the scheduler outside the state"] = json.dumps(", ".join(schedulers))
        return script, asked

    def _driven_by(self, things: Mapping[str, Any]) -> list[str]:
        return [path for thing in things.values() if (path := self._optimizer_of(thing))]

    def _load_saved(self, things: Mapping[str, Any]) -> None:
        loaded = {name: thing for name, thing in things.items() if name in self._saved}
        for name, thing in loaded.items():
            _load(thing, self._saved[name]["values"], self._saved[name]["tensors"])
        self._put_rates_back(loaded)

    def _load_foreign(self, foreign: ForeignCheckpoint, things: Mapping[str, Any]) -> None:
        loaded = {
            name: thing
            for name, thing in things.items()
            if holders.is_stateful(thing) and not settings.steps_taken(thing)
            # A new optimizer begins its schedule anew.
            if not any(foreign.leaves_out(path) for path in self._driven_by({name: thing}))
        }
        try:
            foreign.load(loaded)
        except InputError as error:
            raise InputError(
                f"The script uses {listing(loaded)}, which {foreign.path} gives no clear state "
                "for. Put that in the Run's state, and name its entry, or None, in start_keys."
            ) from error
        self._put_rates_back(loaded)

    def _rebased(self, things: Mapping[str, Any]) -> list[str]:
        """Name the rates that the script has overruled, which its schedules must follow."""
        return [
            settings.group_setting(path, number, "lr")
            for name, thing in things.items()
            for path in self._driven_by({name: thing})
            for number, (group, base) in enumerate(
                zip(
                    self._optimizers[path].param_groups,
                    getattr(thing, "base_lrs", ()),
                    strict=False,
                )
            )
            if group.get("initial_lr", base) != base
        ]

    def _put_rates_back(self, loaded: Mapping[str, Any]) -> None:
        """Undo what building these schedulers did to their optimizers after the restore."""
        for path in self._driven_by(loaded):
            groups = self._optimizers[path].param_groups
            for group, restored in zip(groups, self._restored_groups[path], strict=False):
                for key, value in restored.items():
                    settings.assign(group, key, value)

    def state(self) -> dict[str, Any]:
        """Give their present state, as plain values and tensors."""
        state = {}
        for name, thing in self.found.items():
            table: dict[str, Tensor] = {}
            values = _values(thing, table)
            if not _has_settings(thing):
                # Its settings are not compared with the run's, so they stay the script's.
                then = self._at_launch[name]
                values = {k: v for k, v in values.items() if then.get(k) != v or k in table}
            state[name] = {
                "launched_at": self._launched_at[name],
                "values": values,
                "tensors": table,
            }
        return state


class _AccumulationCount:
    """Gives a state_dict to the count by which `accelerator.accumulate` knows when to update."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def state_dict(self) -> dict[str, int]:
        return {"step": self._accelerator.step}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._accelerator.step = state["step"]


def _is_accelerator(kind: type) -> bool:
    return any(base.__module__ == "accelerate.accelerator" for base in kind.__mro__) and hasattr(
        kind, "accumulate"
    )


def _options(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if isinstance(value, float | tuple | Tensor)}


def _has_settings(thing: Any) -> bool:
    """Tell a library's scheduler, whose settings are compared, from another object that steps."""
    return settings.is_scheduler(thing) and _is_named_a_scheduler(type(thing))


def _is_named_a_scheduler(kind: type) -> bool:
    return any("Scheduler" in base.__name__ for base in kind.__mro__)


def _may_be_left_out(kind: type) -> bool:
    """Tell whether a class is a scaler, or may be a scheduler: PyTorch's, timm's or the user's."""
    if issubclass(kind, LRScheduler | torch.amp.GradScaler) or _is_accelerator(kind):
        return True
    if not any("step" in vars(base) for base in kind.__mro__):
        return False
    if _is_named_a_scheduler(kind):
        return not attributes.is_wrapper(kind)
    return attributes.is_helper(kind)


def _values(thing: Any, table: dict[str, Tensor]) -> dict[str, Any]:
    """Encode what can be kept of an object. The rest, such as functions, is the script's."""
    values = {}
    for key, value in _state_of(thing).items():
        if attributes.is_of_this_process(key, value):
            continue
        with suppress(UnsupportedValue):
            values[key] = plain.encode(value, str(key), plain.adding_to(table))
    return values


def _state_of(thing: Any) -> dict[str, Any]:
    return dict(thing.state_dict() if holders.is_stateful(thing) else vars(thing))


def _load(thing: Any, values: Mapping[str, Any], table: Mapping[str, Tensor]) -> None:
    state = _state_of(thing)
    for key, node in values.items():
        state[key] = plain.decode(
            node, state.get(key), lambda n, _: table[n["key"]], in_place=False
        )
    if holders.is_stateful(thing):
        thing.load_state_dict(state)
    else:
        vars(thing).update(state)


def _in_order(kind: str, things: list[Any]) -> list[Any]:
    """Put several of one kind in an order that a relaunch will find again."""
    if len(things) == 1:
        return things
    names = {id(thing): name for name, thing in reversed(list(_variables()))}
    # A scaler that has been used, and that the script cannot reach, is left from an earlier loop.
    things = [t for t in things if id(t) in names or getattr(t, "_scale", None) is None]
    if all(id(thing) in names for thing in things):
        return sorted(things, key=lambda thing: names[id(thing)])
    by_settings = {json.dumps(_values(thing, {}), default=str): thing for thing in things}
    if len(by_settings) < len(things):
        raise InputError(
            f"This process has {len(things)} of {kind} that are not in the Run's state, and a "
            "resume could not tell them apart. Put each that training uses in the state, under a "
            "name of its own."
        )
    return [by_settings[text] for text in sorted(by_settings)]


def _variables() -> Iterator[tuple[str, Any]]:
    """Yield what the calling code can reach by name, beginning with the innermost function."""
    seen: set[int] = set()

    def walk(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
        if id(value) in seen:
            return
        seen.add(id(value))
        yield name, value
        members: Any = {}
        if type(value) is dict:
            members = value
        elif type(value) in (list, tuple) and len(value) <= _MAX_NAME_WIDTH:
            members = dict(enumerate(value))
        elif type(value) is FunctionType:
            with suppress(ValueError):
                cells = [cell.cell_contents for cell in value.__closure__ or ()]
                members = dict(zip(value.__code__.co_freevars, cells, strict=True))
        elif attributes.is_helper(type(value)):
            members = getattr(value, "__dict__", {})
        if depth < _MAX_NAME_DEPTH and len(members) <= _MAX_NAME_WIDTH:
            for key, member in list(members.items()):
                yield from walk(f"{name}.{key}", member, depth + 1)

    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if not frame.f_globals.get("__name__", "").startswith("checkpace."):
            for name, value in sorted({**frame.f_globals, **frame.f_locals}.items()):
                yield from walk(name, value, 0)
