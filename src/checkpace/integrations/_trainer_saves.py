"""Put the Trainer's own saves under a session.

A callback hears of a save only once it is over, too late to keep another job out of its folder or
to survive a full disk. So while it trains, the Trainer is given a subclass that wraps its private
`_save_checkpoint`, both outside and inside whatever the user's own subclass adds to it.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from pathlib import Path
from types import FrameType
from typing import Any

import transformers
from transformers import Trainer, TrainerControl, TrainerState

from checkpace._core.errors import InputError
from checkpace.integrations._saving import TrainerSave
from checkpace.integrations._session import Session
from checkpace.integrations._write_errors import errors_deferred, storage_error_in

_HOOKS = ("_save_checkpoint", "_get_output_dir", "_push_from_checkpoint")


def _trainers_frame(variable: str) -> FrameType | None:
    """Find the nearest caller that is a Trainer's method, and has this variable."""
    frame = inspect.currentframe()
    while frame and not (
        isinstance(frame.f_locals.get("self"), Trainer) and variable in frame.f_locals
    ):
        frame = frame.f_back
    return frame


def resume_true_from(latest: Callable[[], str | bool]) -> None:
    """Make the Trainer that is being built take `latest()` for `resume_from_checkpoint=True`.

    By itself it takes the folder with the highest step, be that damaged, diverged or rolled back.
    """
    if not (frame := _trainers_frame("args")):
        return
    trainer = frame.f_locals["self"]

    def train(*args: Any, **kwargs: Any) -> Any:
        if args and args[0] is True:
            args = (latest(), *args[1:])
        elif kwargs.get("resume_from_checkpoint") is True:
            kwargs["resume_from_checkpoint"] = latest()
        return type(trainer).train(trainer, *args, **kwargs)

    trainer.train = train


def calling_trainer() -> tuple[Any, Path | None]:
    """Find the Trainer that is calling a callback, and the folder that it resumed from."""
    frame = _trainers_frame("resume_from_checkpoint")
    if not frame or not all(hasattr(Trainer, hook) for hook in _HOOKS):
        raise InputError(
            f"The callback cannot take charge of this trainer's saves, on Transformers "
            f"{transformers.__version__}. Use a subclass of its Trainer, or upgrade checkpace."
        )
    resumed = frame.f_locals["resume_from_checkpoint"]
    return frame.f_locals["self"], Path(resumed).resolve() if resumed else None


class TrainerSaves:
    """`after` is called once each save has been committed, or has failed."""

    def __init__(
        self,
        trainer: Any,
        session: Session,
        after: Callable[[TrainerState, TrainerControl], None],
    ) -> None:
        self._trainer, self._session, self._after = trainer, session, after
        self._class = type(trainer)
        self._open = ExitStack()
        self._save: TrainerSave | None = None
        self._private: Path | None = None
        """The folder that the stock Trainer is writing to just now."""
        trainer.__class__ = self._subclass()

    def remove(self) -> None:
        self._trainer.__class__ = self._class

    def commit(self) -> None:
        """End the save, with what the callbacks before ours have added to its folder."""
        if self._save:
            self._save.spare, self._save = self._best(), None
            self._open.close()
            self._after(self._trainer.state, self._trainer.control)

    def _subclass(self) -> type:
        saves = self

        class Inside(Trainer):
            def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
                stock = super()._save_checkpoint
                saves._write(lambda: stock(*args, **kwargs))

        own: Any = Inside if self._class is Trainer else self._class
        bases: Any = (own,) if own is Inside else (own, Inside)

        class Outside(*bases):  # type: ignore[misc]
            def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
                whole = super()._save_checkpoint
                saves._begin(lambda: whole(*args, **kwargs))

            def _get_output_dir(self, *args: Any, **kwargs: Any) -> Any:
                if saves._private:
                    return str(saves._private.parent)
                return super()._get_output_dir(*args, **kwargs)

            def _push_from_checkpoint(self, folder: str) -> None:
                # The upload outlasts the private folder, so it waits for the move.
                if not saves._private:
                    super()._push_from_checkpoint(folder)

        Outside.__name__, Outside.__qualname__ = self._class.__name__, self._class.__qualname__
        Outside.__module__ = self._class.__module__
        return Outside

    def _begin(self, save_checkpoint: Callable[[], None]) -> None:
        step = self._trainer.state.global_step
        with ExitStack() as stack:
            self._save = save = stack.enter_context(self._session.saving(step, self._best()))
            try:
                if not save.error:
                    save_checkpoint()
            except Exception as error:
                # A subclass that adds files finds no folder for them after a failure.
                if not (save.error and storage_error_in(error)):
                    self._save = None
                    raise
            self._open = stack.pop_all()
        if save.error:
            self._skip_on_save()

    def _write(self, stock_save: Callable[[], None]) -> None:
        trainer, save = self._trainer, self._save
        assert save
        sharded = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled
        state, best_before = trainer.state, trainer.state.best_model_checkpoint

        def save_to(folder: Path) -> None:
            self._private = folder
            try:
                # A barrier may follow the model's save.
                with nullcontext() if sharded else errors_deferred(trainer, "save_model"):
                    stock_save()
            finally:
                self._private = None
            if state.best_model_checkpoint == str(folder):
                # It has found this one the best, and named it by the private folder.
                state.best_model_checkpoint = str(Path(trainer.args.output_dir, save.name.folder))
                if trainer.args.should_save:
                    state.save_to_json(str(folder / "trainer_state.json"))

        save.write(save_to, sharded=sharded)
        if save.error:
            state.best_model_checkpoint = best_before
        elif trainer.args.push_to_hub:
            trainer._push_from_checkpoint(str(save.folder))

    def _best(self) -> list[str]:
        best = self._trainer.state.best_model_checkpoint
        return [Path(best).name] if best else []

    def _skip_on_save(self) -> None:
        """End a failed save without telling the callbacks of a checkpoint that is not there."""
        handler = self._trainer.callback_handler

        def on_save(args: Any, state: TrainerState, control: TrainerControl) -> TrainerControl:
            del handler.on_save
            control.should_save = False
            self.commit()
            return control

        handler.on_save = on_save
