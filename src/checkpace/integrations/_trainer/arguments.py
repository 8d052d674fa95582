"""The settings that a script gives the Trainer, for the optimizer and schedule that it makes."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from checkpace._checkpoints.lineage import Settings, setting
from checkpace._store.settings import ScriptSettings, data_settings, shape_settings

_OF_THE_OPTIMIZER = (
    "optim",
    "optim_args",
    "learning_rate",
    "weight_decay",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
)
# The schedule's length is not among them. The Trainer always takes the script's, and more steps
# are ordinary.
_OF_THE_SCHEDULE = ("lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps")


def settings(args: Any, parts: Mapping[str, Any], given: ScriptSettings) -> Settings:
    """Give the arguments that count, the model's shape and the data's length.

    `given` has the optimizer and the scheduler that the script made itself, if it made any.
    """
    names: tuple[str, ...] = _OF_THE_SCHEDULE
    if not given.asked:
        names += _OF_THE_OPTIMIZER
    written = {name: _setting(args, name) for name in names}
    return (
        {name: text for name, text in written.items() if text is not None}
        | (given.kinds() if given.asked else {})
        | shape_settings({"model": parts["model"]}, args.world_size)
        | data_settings(parts.get("train_dataloader"), args.world_size, is_whole=True)
    )


def _setting(args: Any, name: str) -> str | None:
    """Write an argument so that a new default in Transformers, to the same effect, is no change."""
    value = getattr(args, name, None)
    if name == "optim":
        value = str(getattr(value, "value", value)).removesuffix("_fused")
    return setting(None if value == {} else value)


def take_recorded(args: Any, recorded: Settings) -> None:
    """Give the arguments the run's values, before the Trainer builds anything from them."""
    for name in (*_OF_THE_OPTIMIZER, *_OF_THE_SCHEDULE):
        if name in recorded and recorded[name] != _setting(args, name):
            now, value = getattr(args, name, None), json.loads(recorded[name])
            # Some are members of an enum, and a whole rate was written as an integer.
            if isinstance(now, str | float) and value is not None:
                value = type(now)(value)
            setattr(args, name, value)


def reapply(
    args: Any, parts: Mapping[str, Any], names: Collection[str], recorded: Settings
) -> None:
    """Give the restored optimizer and schedule the script's values for these arguments."""
    groups = parts["optimizer"].param_groups
    scheduler = getattr(parts["lr_scheduler"], "scheduler", parts["lr_scheduler"])
    if "learning_rate" in names:
        # By ratio, since a subclass may give its groups different rates.
        was = json.loads(recorded["learning_rate"])

        def scaled(rate: float) -> float:
            return float(args.learning_rate * (rate / was if was else 1))

        for group in groups:
            group.update({key: scaled(group[key]) for key in ("lr", "initial_lr") if key in group})
        if hasattr(scheduler, "base_lrs"):
            scheduler.base_lrs = [scaled(rate) for rate in scheduler.base_lrs]
    if "weight_decay" in names:
        # The Trainer puts the parameters that decay in its first group.
        for group in [group for group in groups if group.get("weight_decay")] or groups[:1]:
            group["weight_decay"] = args.weight_decay
    for group in groups:
        if "betas" in group and ("adam_beta1" in names or "adam_beta2" in names):
            group["betas"] = (args.adam_beta1, args.adam_beta2, *group["betas"][2:])
        if "eps" in group and "adam_epsilon" in names:
            group["eps"] = args.adam_epsilon
    _set_scheduled_rates(scheduler, groups)


def fit_schedule_to_length(trainer: Any) -> None:
    """Make the Trainer's own schedule end at `state.max_steps`, which it was not built for."""
    live = trainer.lr_scheduler
    scheduler = getattr(live, "scheduler", live)
    if not (getattr(trainer, "_created_lr_scheduler", False) and hasattr(scheduler, "lr_lambdas")):
        return
    trainer.lr_scheduler = None
    try:
        rebuilt = trainer.create_scheduler(trainer.state.max_steps, scheduler.optimizer)
    finally:
        trainer.lr_scheduler = live
    scheduler.lr_lambdas = rebuilt.lr_lambdas
    _set_scheduled_rates(scheduler, scheduler.optimizer.param_groups)


def _set_scheduled_rates(scheduler: Any, groups: list[dict[str, Any]]) -> None:
    if functions := getattr(scheduler, "lr_lambdas", None):
        for group, base, function in zip(groups, scheduler.base_lrs, functions, strict=False):
            group["lr"] = base * function(scheduler.last_epoch)
        scheduler._last_lr = [group["lr"] for group in groups]
