"""Record how far the Trainer's loop has come, which its step alone does not tell."""

import json
import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from transformers import EarlyStoppingCallback

from checkpace.integrations._trainer.attributes import named_callbacks, states_in_trainer_state


@dataclass
class LoopProgress:
    """One rank's place in the Trainer's loop. Checkpoints store these fields by name."""

    epoch: int = 0
    batches: int = 0
    """The batches of this epoch that have been trained on."""
    samples: int = 0
    """The samples in those batches, on all the ranks together."""
    data_ended: bool = False
    """Whether this epoch has no batch left to train on."""
    epoch_ended: bool = False
    """Whether the callbacks have been told of this epoch's end."""
    evaluation_due: bool = False
    """Whether the evaluation of this step, or of this epoch, is still to be run."""
    save_due: bool = False
    """Whether the Trainer meant to save after that evaluation."""
    stopping: bool = False
    """Whether the Trainer or a callback has decided that training is over."""
    stopping_rules: str = ""
    """The script's limits and patience. A relaunch that changes them trains on."""

    global_batch_size: int = 0
    accumulation: int = 0
    batches_per_epoch: int | None = None
    """This is None for a stream that has no length."""
    extra_steps: int = 0
    """How many more steps the run has taken than its present batch size would have."""

    unlogged_loss: float = 0
    last_logged_step: int = 0
    logged_loss: float = 0
    """The sum of the steps' losses, from `first_summed_step` to the last that was logged."""
    first_summed_step: int = 0
    last_step: dict[str, float] = field(default_factory=dict)
    """The last step's gradient norm and learning rate, which an epoch's end logs."""

    def begin_next_epoch(self) -> None:
        self.epoch += 1
        self.batches = self.samples = 0
        self.data_ended = self.epoch_ended = False

    def count_extra_steps(self, step: int) -> None:
        """Compare the run's step with the step that this batching would have come here by."""
        if self.batches_per_epoch:
            batches_left = 0 if self.data_ended else self.batches_per_epoch - self.batches
            step_at_epochs_end = step + math.ceil(batches_left / self.accumulation)
            steps_per_epoch = math.ceil(self.batches_per_epoch / self.accumulation)
            self.extra_steps = step_at_epochs_end - (self.epoch + 1) * steps_per_epoch


def stopping_rules(trainer: Any) -> str:
    """Describe what the script says about when training ends."""
    rules = [trainer.args.max_steps, float(trainer.args.num_train_epochs)]
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, EarlyStoppingCallback):
            rules += [callback.early_stopping_patience, callback.early_stopping_threshold]
    return json.dumps(rules)


def from_trainer_state(trainer: Any, folder: Path, fresh: LoopProgress) -> LoopProgress:
    """Work the progress out for a checkpoint that has only the Trainer's own files."""
    args = trainer.args
    saved = json.loads((folder / "trainer_state.json").read_bytes())
    step, epochs = saved["global_step"], saved.get("epoch") or 0
    progress = replace(fresh, last_logged_step=step, first_summed_step=step)
    progress.stopping = _has_run_out_of_patience(trainer)
    if not step:
        return progress

    # The Trainer counts epochs in fractions. It takes a stream's epoch to be all of its steps.
    progress.epoch = max(math.ceil(epochs) - 1, 0)
    whole_epoch = progress.batches_per_epoch or saved["max_steps"] * progress.accumulation
    progress.batches = round((epochs - progress.epoch) * whole_epoch)
    progress.samples = progress.batches * progress.global_batch_size
    progress.data_ended = progress.batches == progress.batches_per_epoch
    if args.max_steps > 0 or saved["max_steps"] != trainer.state.max_steps:
        progress.count_extra_steps(step)

    # A save by steps comes before the evaluation at an epoch's end.
    was_evaluated = any(
        entry.get("step") == step and any(name.startswith("eval_") for name in entry)
        for entry in saved["log_history"]
    )
    owes_evaluation = args.eval_strategy == "epoch" and not was_evaluated
    is_last_step = progress.data_ended or step >= saved["max_steps"]
    progress.epoch_ended = (is_last_step or progress.stopping) and not owes_evaluation
    return progress


def _has_run_out_of_patience(trainer: Any) -> bool:
    states = states_in_trainer_state(trainer)
    for name, callback in named_callbacks(trainer):
        if isinstance(callback, EarlyStoppingCallback):
            count = states.get(name, {}).get("early_stopping_patience_counter", 0)
            if count and count >= callback.early_stopping_patience:
                return True
    return False
