"""A callback for Lightning's Trainer."""

import os
import signal
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from checkpace._core.errors import needing

with needing("lightning"):
    import lightning
    from lightning.fabric.utilities.seed import pl_worker_init_function
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.plugins import AsyncCheckpointIO
    from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
    from torch.utils.data import DataLoader

from checkpace._checkpoints.lineage import Settings, SettingsFrom
from checkpace._core.findings import FindingLog
from checkpace._pacing import signals
from checkpace._pacing.settings import TorchOptions, Where, read_settings
from checkpace._pacing.workers import protect
from checkpace._store.settings import ScriptSettings, data_settings
from checkpace.integrations import _lightning_resume as resume
from checkpace.integrations._options import Options
from checkpace.integrations._resuming import Start
from checkpace.integrations._session import Session
from checkpace.integrations._write_errors import errors_deferred

__all__ = ["CheckpaceCallback"]
_FILE = "checkpoint.ckpt"
_SHARDED = (DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy)


class CheckpaceCallback(Callback):
    """Saves Lightning's own checkpoints in the folder `location`, paced.

    It takes a Pacer's arguments, and `keep`, `keep_every` and `settings_from` as a Run does.
    `mirror` is a second location, such as `s3://...`.
    Resume with `trainer.fit(model, ckpt_path=callback.latest())`.
    """

    def __init__(
        self,
        location: Where,
        *,
        keep: int | None = None,
        keep_every: str | timedelta | None = None,
        mirror: Where | None = None,
        exit_on_notice: bool = True,
        settings_from: SettingsFrom | None = None,
        **options: Unpack[TorchOptions],
    ) -> None:
        self._options = Options(
            location, keep, mirror, exit_on_notice, options, keep_every, settings_from
        ).checked()
        self._latest: Path | None = None
        self._session: Session | None = None
        self._script: ScriptSettings | None = None
        self._handlers: dict[int, Any] = {}
        self._step, self._owed = 0, False
        self._loaded: dict[str, Any] = {}
        self._to_save: dict[str, Any] = {}

    def latest(self) -> str | None:
        """The newest good checkpoint, or None if there is none. Call it on every rank."""
        self._latest = self._options.latest(FindingLog())
        return str(self._latest / _FILE) if self._latest else None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._loaded = {}

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._loaded = checkpoint.get(resume.KEY, {})

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # Only in our own saves: another may come on one rank alone, where a gather would hang.
        if self._to_save:
            checkpoint[resume.KEY] = self._to_save

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning restores the optimizers after this.
        reapply = self._options.settings_from == "script"
        self._script = ScriptSettings(_optimizing(trainer), may_reapply=reapply)
        # Lightning sets its handlers, and starts the loader's workers, before on_train_start.
        numbers = read_settings(self._options.pacing).signals
        self._handlers = {number: signal.getsignal(number) for number in numbers}
        process = partial(_prepared, trainer.strategy.process_dataloader, trainer, numbers)
        vars(trainer.strategy)["process_dataloader"] = process
        # A callback's hooks come before the module's, which may draw numbers or change state.
        _follow(trainer, "on_run_start", self._after_train_start)
        _follow(trainer, "on_advance_end", self._after_epoch)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Its own handlers save, or even start a collective, in the middle of a step.
        for number, handler in self._handlers.items() if signals.can_handle() else ():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        self._step = trainer.global_step
        format_ = f"lightning {lightning.__version__.partition('.')[0]}"
        script = self._script
        assert script
        folder = Path(trainer.ckpt_path).resolve().parent if trainer.ckpt_path else None
        asked = script.asked | script.kinds() | _data_settings(trainer)
        start = Start(self._step, folder, folder != self._latest, asked)
        state = {"model": pl_module, **_optimizing(trainer)}
        self._session = session = Session(self._options, format_, start, state, script.now)
        if session.overruled:
            script.reapply(session.overruled)
        if not session.start_training():
            _stop_before_any_step(trainer)

    def _after_train_start(self, trainer: Trainer) -> None:
        loaded, self._loaded = self._loaded, {}
        resume.put_back(trainer, loaded)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._session:
            self._session.step_begins(batch)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # While gradients accumulate, the step stands still and a save would lose them.
        if not (session := self._session) or trainer.global_step == self._step:
            return
        self._step = trainer.global_step
        if isinstance(outputs, Mapping) and "loss" in outputs:
            session.attempt.record({"loss": outputs["loss"]})
        self._owed |= session.should_save(self._step)
        if not trainer.is_last_batch:
            self._settle(trainer, session, done=self._step == trainer.max_steps)
        elif session.should_stop and not _is_done(trainer, trainer.current_epoch + 1):
            # The save waits for the epoch's end, and there may be only seconds.
            trainer.limit_val_batches = 0

    def _after_epoch(self, trainer: Trainer) -> None:
        """From a save on its last batch, a stateful loader resumes into an empty epoch."""
        if self._session:
            self._settle(trainer, self._session, done=_is_done(trainer, trainer.current_epoch))

    def _settle(self, trainer: Trainer, session: Session, *, done: bool) -> None:
        if self._owed:
            self._owed = False
            self._save(trainer, session)
            if session.should_stop and not done:
                session.stop()
                trainer.should_stop = True

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if session := self._session:
            if session.saved_step != trainer.global_step:
                self._save(trainer, session)
            session.finish()
        self._leave(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A fit with no steps left never reaches on_train_end."""
        self._leave(trainer)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if session := self._session:
            session.fail(exception)
            if session.should_stop and isinstance(exception, SystemExit):
                # Or its teardown would let a repeated signal change the exit status.
                trainer._signal_connector._original_handlers.clear()
        self._leave(trainer)

    def _leave(self, trainer: Trainer) -> None:
        self._session, self._script, self._handlers = None, None, {}
        vars(trainer.strategy).pop("process_dataloader", None)
        for name in ("on_run_start", "on_advance_end"):
            vars(trainer.fit_loop).pop(name, None)

    def _save(self, trainer: Trainer, session: Session) -> None:
        with session.saving(trainer.global_step) as save:
            self._to_save = resume.capture(session.ranks, between_epochs=trainer.is_last_batch)
            try:
                sharded = isinstance(trainer.strategy, _SHARDED)
                save.write(partial(_write, trainer, sharded=sharded), sharded=sharded)
            finally:
                self._to_save = {}


def _write(trainer: Trainer, folder: Path, *, sharded: bool) -> None:
    try:
        # Only rank 0 writes, and if it fails it must still meet the others at Lightning's barrier.
        with nullcontext() if sharded else errors_deferred(trainer.strategy, "save_checkpoint"):
            trainer.save_checkpoint(folder / _FILE, weights_only=False)
        _wait_for_async_io(trainer)
    except OSError as error:
        # Lightning writes a temporary file and then moves it. Each retry would leave one behind.
        if error.filename2 != str(folder / _FILE):
            raise
        Path(error.filename).unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, error.filename2) from None


def _optimizing(trainer: Trainer) -> dict[str, Any]:
    """Name the optimizers and their schedulers, as a state does."""
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    return {
        f"{kind}{number or ''}": part
        for kind, parts in (("optimizer", trainer.optimizers), ("scheduler", schedulers))
        for number, part in enumerate(parts)
    }


def _data_settings(trainer: Trainer) -> Settings:
    # Loaders that are made anew for each epoch may well change their length.
    if getattr(trainer, "reload_dataloaders_every_n_epochs", 0):
        return {}
    loader = trainer.train_dataloader
    return data_settings(loader, trainer.world_size) if isinstance(loader, DataLoader) else {}


def _stop_before_any_step(trainer: Trainer) -> None:
    trainer.should_stop = True
    # Lightning would otherwise train on until it had met these.
    trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None


def _is_done(trainer: Trainer, epochs: int) -> bool:
    """At the end of that many epochs."""
    return trainer.global_step == trainer.max_steps or epochs == trainer.max_epochs


def _follow(trainer: Trainer, name: str, then: Callable[[Trainer], None]) -> None:
    """Run `then` after a method of the fit loop."""
    first = getattr(trainer.fit_loop, name)

    def both() -> None:
        first()
        then(trainer)

    vars(trainer.fit_loop)[name] = both


def _wait_for_async_io(trainer: Trainer) -> None:
    """AsyncCheckpointIO returns before it has written, and its teardown is its only wait."""
    plugin = trainer.strategy.checkpoint_io
    if isinstance(plugin, AsyncCheckpointIO):
        plugin.teardown()


def _prepared(process: Any, trainer: Trainer, numbers: Any, loader: Any) -> Any:
    loader = process(loader)
    resume.set_epoch(trainer, loader)
    # Lightning seeds only the workers that have no function of their own, as ours would be.
    if os.environ.get("PL_SEED_WORKERS") == "1" and not getattr(loader, "worker_init_fn", True):
        loader.worker_init_fn = partial(pl_worker_init_function, rank=trainer.global_rank)
    return protect(loader, signals=numbers)
