"""Keep what `self.log` has gathered, on which plateau schedulers and early stopping decide."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer
from torchmetrics import Metric

from checkpace.integrations._lightning.patches import Patches

_SUMS = ("value", "cumulated_batch_size")
_LOG_ARGUMENTS = ("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "metric_attribute")


class RunningMetrics:
    """This rank's latest logged values, the epoch's running means, and its torchmetrics."""

    def __init__(self, trainer: Trainer, patches: Patches) -> None:
        self._trainer = trainer
        self._results: Any = trainer.fit_loop.epoch_loop._results
        self._waiting: dict[str, dict[str, Any]] = {}
        """The restored running values that this launch has not logged yet."""
        patches.wrap(self._results, "update_metrics", self._before_a_value_is_logged)

    def capture(self) -> dict[str, Any]:
        running = dict(self._waiting)
        for key, result in self._results.items():
            if result.meta.on_epoch and not result.has_reset:
                running[key] = _describe(result)
        return {
            "latest": dict(self._trainer.callback_metrics),
            "running": running,
            "torchmetrics": {name: _state_of(metric) for name, metric in self._metrics().items()},
        }

    def restore(self, saved: dict[str, Any]) -> None:
        device = self._trainer.strategy.root_device
        latest = {name: value.to(device) for name, value in saved["latest"].items()}
        self._trainer.callback_metrics.update(latest)
        # They wait until they are logged, since Lightning refuses a name that it knows with other
        # arguments, and the script may have changed those.
        self._waiting = dict(saved["running"])
        for name, metric in self._metrics().items():
            if name in saved["torchmetrics"]:
                _load_state(metric, saved["torchmetrics"][name])

    def end_epoch(self, run_hooks: Callable[[], None]) -> None:
        """Run the hooks of an epoch's end, with the values that only an earlier launch logged."""
        unlogged = list(self._waiting)
        for key in unlogged:
            self._log_again(key)
        run_hooks()
        for key in unlogged:
            self._results.pop(key, None)

    def _before_a_value_is_logged(self, update: Callable[..., None], key: str, *args: Any) -> None:
        if key in self._waiting:
            _load_sums(self._results[key], self._waiting.pop(key))
        update(key, *args)

    def _log_again(self, key: str) -> None:
        saved = self._waiting.pop(key)
        arguments = saved["arguments"]
        value = self._metrics().get(arguments["metric_attribute"], saved["sums"].get("value"))
        if value is None:
            return
        strategy = self._trainer.strategy
        self._results.log(value=value, batch_size=1, sync_dist_fn=strategy.reduce, **arguments)
        _load_sums(self._results[key], saved)

    def _metrics(self) -> dict[str, Metric]:
        modules = self._trainer.lightning_module.named_modules()
        return {name: module for name, module in modules if isinstance(module, Metric)}


def _describe(result: Any) -> dict[str, Any]:
    """Give one logged name's sums so far, and the arguments with which it was logged."""
    meta = result.meta
    arguments = {name: getattr(meta, name) for name in _LOG_ARGUMENTS} | {
        "reduce_fx": meta.reduce_fx.__name__,
        "sync_dist": meta.sync.should,
        "rank_zero_only": meta.sync.rank_zero_only,
    }
    sums = {}
    if result.is_tensor:
        sums = {name: getattr(result, name).detach() for name in _SUMS if hasattr(result, name)}
    return {"arguments": arguments, "sums": sums}


def _load_sums(result: Any, saved: dict[str, Any]) -> None:
    for name, value in saved["sums"].items():
        if isinstance(present := getattr(result, name, None), torch.Tensor):
            setattr(result, name, value.to(present.device))


def _state_of(metric: Metric) -> dict[str, Any]:
    """Copy a metric's state, which by default is left out of the module's state_dict."""
    values = {
        name: list(value) if isinstance(value, list) else value.detach().clone()
        for name, value in metric.metric_state.items()
    }
    return {"values": values, "updates": metric.update_count}


def _load_state(metric: Metric, saved: dict[str, Any]) -> None:
    for name in metric.metric_state.keys() & saved["values"].keys():
        value = saved["values"][name]
        if isinstance(value, list):
            setattr(metric, name, [_on_device(item, metric.device) for item in value])
        else:
            setattr(metric, name, value.to(metric.device))
    metric._update_count, metric._computed = saved["updates"], None


def _on_device(value: Any, device: torch.device) -> Any:
    return value.to(device) if isinstance(value, torch.Tensor) else value
