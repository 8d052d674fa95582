"""A callback for Transformers' Trainer."""

import re
import signal
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, Unpack

from checkpace._core.errors import InputError, needing

with needing("transformers"):
    import transformers
    from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from checkpace._checkpoints.lineage import SettingsFrom, newest_provenance
from checkpace._core.findings import FindingLog
from checkpace._pacing import signals
from checkpace._pacing.settings import TorchOptions, Where
from checkpace._pacing.workers import protect
from checkpace._store.settings import ScriptSettings
from checkpace.integrations import _training_arguments as arguments
from checkpace.integrations._options import Options
from checkpace.integrations._resuming import Start, all_entries
from checkpace.integrations._session import Session
from checkpace.integrations._trainer_saves import TrainerSaves, calling_trainer, resume_true_from

__all__ = ["CheckpaceCallback"]


class CheckpaceCallback(TrainerCallback):
    """Paces the Trainer's own checkpoints in the folder `location`, which is its `output_dir`.

    It takes a Pacer's arguments, and `keep`, `keep_every` and `settings_from` as a Run does.
    `mirror` is a second location, such as `s3://...`.
    Resume with `trainer.train(resume_from_checkpoint=callback.latest())`.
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
        self._running: Session | None = None
        self._limit: int | None = None
        self._owed = self._must_not_train = False
        self._given: ScriptSettings | None = None
        self._saves: TrainerSaves | None = None

    def latest(self) -> str | None:
        """The newest good checkpoint, or None if there is none. Call it on every rank."""
        self._latest = self._options.latest(FindingLog())
        return str(self._latest) if self._latest else None

    def on_init_end(self, args: TrainingArguments, *_: Any, **parts: Any) -> None:
        self._check(args)
        resume_true_from(self._latest_or_true)
        settings_from = self._options.settings_from
        # An optimizer that the script made is here now. The Trainer makes its own later.
        self._given = ScriptSettings(_optimizing(parts), may_reapply=settings_from == "script")
        if settings_from == "checkpoint":
            layouts = [layout for layout in self._options.layouts() if layout]
            if recorded := newest_provenance(all_entries(layouts)):
                arguments.take_recorded(args, recorded.asked)

    def _latest_or_true(self) -> str | bool:
        """Say what `resume_from_checkpoint=True` means. With none of ours, the Trainer chooses."""
        layouts = [layout for layout in self._options.layouts() if layout]
        is_ours = any(entry.status != "incomplete" for entry in all_entries(layouts))
        return (self.latest() if is_ours else None) or True

    def _check(self, args: TrainingArguments) -> None:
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
        self._check(args)
        if self._running:
            # The Trainer tells a callback of no exception.
            self._running.fail(RuntimeError("train() was called again"))
        if self._saves:
            self._saves.remove()
        # Its own rotation counts half-written folders, and deletes before the new one is synced.
        self._limit, args.save_total_limit = args.save_total_limit or self._limit, None
        # Its own handler saves on whichever rank got the signal, even in the middle of a step.
        if getattr(args, "enable_jit_checkpoint", False) and signals.can_handle():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        format_ = f"transformers {transformers.__version__.partition('.')[0]}"
        trainer, folder = calling_trainer()
        given = self._given or ScriptSettings({})
        asked = given.asked | arguments.settings(args, parts, given)
        start = Start(state.global_step, folder, folder != self._latest, asked, True)
        live = {"model": parts["model"], **_optimizing(parts)}
        self._running = session = Session(
            self._options, format_, start, live, given.now, self._limit
        )
        if session.overruled:
            given.reapply(session.overruled)
            arguments.reapply(args, parts, session.overruled, session.recorded)
        self._saves = TrainerSaves(trainer, session, self._after_a_save)
        protect(parts.get("train_dataloader"), signals=session.signals)
        self._owed = False
        self._must_not_train = state.global_step >= state.max_steps or not session.start_training()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._session.step_begins()

    def on_pre_optimizer_step(self, *_: Any, **parts: Any) -> None:
        # Resumed at max_steps or told to stop, the Trainer takes a step before it looks. No
        # callback can prevent that step, so it is made to change no weight, and is not saved.
        for group in parts["optimizer"].param_groups if self._must_not_train else ():
            group["lr"] *= 0

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        session = self._session
        if self._must_not_train:
            state.global_step = session.saved_step
            control.should_save = control.should_evaluate = False
            control.should_training_stop = True
            return
        self._owed |= session.should_save(state.global_step) or control.should_training_stop
        if session.should_stop and not control.should_training_stop:
            # There may be only seconds.
            control.should_save, control.should_evaluate = True, False
        # The Trainer may be about to save this step itself, after its evaluation.
        ends_epoch = control.should_training_stop or (state.epoch or 0) % 1 == 0
        if self._owed and not (ends_epoch and args.save_strategy in ("epoch", "best")):
            control.should_save = True

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        unsaved = self._session.saved_step != state.global_step
        wanted = control.should_save or control.should_training_stop or self._owed
        control.should_save = unsaved and wanted

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        assert self._saves
        self._saves.commit()

    def _after_a_save(self, state: TrainerState, control: TrainerControl) -> None:
        """It follows a save that storage has failed too, which the pacing then answers."""
        self._owed = False
        if self._session.should_stop and state.global_step < state.max_steps:
            self._session.stop()
            control.should_training_stop = True

    def on_log(self, *_: Any, logs: dict[str, Any] | None = None, **__: Any) -> None:
        if self._running and logs:
            self._running.attempt.record(logs)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        session, self._running = self._session, None
        if self._saves:
            self._saves.remove()
        self._saves = None
        session.finish()

    @property
    def _session(self) -> Session:
        assert self._running
        return self._running


def _optimizing(parts: Mapping[str, Any]) -> dict[str, Any]:
    return {"optimizer": parts.get("optimizer"), "scheduler": parts.get("lr_scheduler")}
