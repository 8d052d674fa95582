"""A callback for Transformers' Trainer."""

import re
import signal
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Unpack

from checkpace._core.errors import InputError, needing

with needing("transformers"):
    import transformers
    from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from checkpace._core.findings import FindingLog
from checkpace._pacing import signals
from checkpace._pacing.settings import TorchOptions, Where
from checkpace._pacing.workers import protect
from checkpace.integrations._options import Options
from checkpace.integrations._session import Session

__all__ = ["CheckpaceCallback"]


class CheckpaceCallback(TrainerCallback):
    """Paces the Trainer's own checkpoints in the folder `location`, which is its `output_dir`.

    It takes a Pacer's arguments. `mirror` is a second location, such as `s3://...`.
    Resume with `trainer.train(resume_from_checkpoint=callback.latest())`.
    """

    def __init__(
        self,
        location: Where,
        *,
        keep: int | None = None,
        mirror: Where | None = None,
        exit_on_notice: bool = True,
        **options: Unpack[TorchOptions],
    ) -> None:
        self._options = Options(location, keep, mirror, exit_on_notice, options).checked()
        self._running: Session | None = None
        self._limit: int | None = None
        self._owed = self._was_finished = False
        self._saving: ExitStack | None = None

    def latest(self) -> str | None:
        """The newest complete checkpoint, or None if there is none. Call it on every rank."""
        path = self._options.shelf(FindingLog()).latest()
        return str(path) if path else None

    def on_init_end(self, args: TrainingArguments, *_: Any, **__: Any) -> None:
        if Path(args.output_dir or "").expanduser().resolve() != self._options.location:
            raise InputError(
                f"The callback was given {self._options.location}, and the Trainer writes to "
                f"{args.output_dir}. Give both the same folder."
            )
        if args.save_only_model:
            raise InputError("A checkpoint of the model alone cannot resume. Drop save_only_model.")
        # The extra asks for a newer one, but many install Transformers by themselves.
        if args.save_strategy == "best" and re.match(r"4\.|5\.[0-3]\.", transformers.__version__):
            raise InputError(
                f"Transformers {transformers.__version__} does not say which checkpoint is the "
                'best with save_strategy="best", so that one could be deleted. Install 5.4 or '
                'later, or use save_strategy="epoch".'
            )

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, *_: Any, **parts: Any
    ) -> None:
        self.on_init_end(args)
        if self._running:
            # The Trainer tells a callback of no exception.
            self._running.fail(RuntimeError("train() was called again"))
        # Its own rotation counts half-written folders, and deletes before the new one is synced.
        self._limit, args.save_total_limit = args.save_total_limit or self._limit, None
        # Its own handler saves on whichever rank got the signal, even in the middle of a step.
        if getattr(args, "enable_jit_checkpoint", False) and signals.can_handle():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        format_ = f"transformers {transformers.__version__.partition('.')[0]}"
        self._saving, self._owed = None, False
        self._was_finished = state.global_step >= state.max_steps
        self._running = Session(self._options, format_, state.global_step, self._limit)
        protect(parts.get("train_dataloader"), signals=self._running.signals)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._session.step_begins()

    def on_pre_optimizer_step(self, *_: Any, **parts: Any) -> None:
        # Resumed at max_steps, the Trainer takes one more step before it looks. No callback can
        # prevent that step, so it is made to change no weight, and is not saved.
        for group in parts["optimizer"].param_groups if self._was_finished else ():
            group["lr"] *= 0

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        session = self._session
        if self._was_finished:
            state.global_step = session.saved_step
            control.should_save = control.should_evaluate = False
            return
        self._owed |= session.should_save(state.global_step) or control.should_training_stop
        if session.should_stop and not control.should_training_stop:
            # There may be only seconds.
            control.should_save, control.should_evaluate = True, False
        # The Trainer may be about to save this step itself, after its evaluation.
        ends_epoch = control.should_training_stop or (state.epoch or 0) % 1 == 0
        if self._owed and not (ends_epoch and args.save_strategy in ("epoch", "best")):
            control.should_save = True
        self._before_a_save(state, control)

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        unsaved = self._session.saved_step != state.global_step
        wanted = control.should_save or control.should_training_stop or self._owed
        control.should_save = unsaved and wanted
        self._before_a_save(state, control)

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        # With the strategy "best", the Trainer decides after this, and ours stays owed.
        if self._running and control.should_save and args.save_strategy != "best":
            self._open(state)

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        saving = self._saving or self._open(state, written=True)
        self._saving, self._owed = None, False
        saving.close()
        if self._session.should_stop and state.global_step < state.max_steps:
            self._session.stop()
            control.should_training_stop = True

    def on_log(self, *_: Any, logs: dict[str, Any] | None = None, **__: Any) -> None:
        if self._running and logs:
            self._running.attempt.record(logs)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        session, self._running = self._session, None
        session.finish()

    @property
    def _session(self) -> Session:
        assert self._running
        return self._running

    def _before_a_save(self, state: TrainerState, control: TrainerControl) -> None:
        """An evaluation comes first, and is no part of the save's cost."""
        if control.should_save and not control.should_evaluate:
            self._open(state)

    def _open(self, state: TrainerState, *, written: bool = False) -> ExitStack:
        def best() -> int | None:
            step = re.search(r"checkpoint-([0-9]+)/?$", state.best_model_checkpoint or "")
            return int(step[1]) if step else None

        if not self._saving:
            self._saving = ExitStack()
            self._saving.enter_context(
                self._session.saving(state.global_step, best, written=written)
            )
        return self._saving
