"""Let a notice end an evaluation, so that the state from before it can be saved in time."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from transformers import Trainer

from checkpace._pacing.signals import Interrupted
from checkpace._run.data.random_states import get_rng_states, set_rng_states
from checkpace.integrations._session import Session
from checkpace.integrations._trainer.attributes import fingerprint
from checkpace.integrations._trainer.hooks import is_in_gathering_loop, wrapped

_LONGEST_WAIT_S = 10
"""A notice may wait this long for a batch of an evaluation. The shortest grace is 30 s."""
_FIRST_TIME_RISK_S = 60
_WORK_PER_SAVE = 10
_SAMPLED_VALUES = 16


class Evaluations:
    """Watches one Trainer's evaluations, and learns whether a notice can end them promptly."""

    def __init__(self, trainer: Any, session: Session) -> None:
        self._trainer, self._session = trainer, session
        self._longest_wait_s: float | None = None
        """The last evaluation's longest stretch that a notice could not have ended."""
        self._last_look = 0.0
        self._weights: Any = None
        """A sample of the weights from before the evaluation, or None once it has others."""
        self._has_checked_weights = False

    def needs_save_first(self, unsaved_s: float) -> bool:
        """Tell, on every rank together, whether a notice might have to wait too long in it."""
        trainer = self._trainer
        if self._longest_wait_s is None:
            # Nothing says yet how long the script's own code will take.
            has_own_code = trainer.compute_metrics or any(
                "on_evaluate" in vars(kind) or "evaluate" in vars(kind)
                for kind in (*type(trainer).__mro__, *map(type, trainer.callback_handler.callbacks))
                if not kind.__module__.startswith("transformers.")
            )
            is_risky = bool(has_own_code) and unsaved_s > _FIRST_TIME_RISK_S
        else:
            is_risky = self._longest_wait_s > _LONGEST_WAIT_S
        save_s = self._session.attempt.saves.last_blocked_s or 0
        is_needed = is_risky and unsaved_s > _WORK_PER_SAVE * save_s
        return self._session.ranks.gather_and_broadcast(lambda: is_needed, any)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Raise `Interrupted` on every rank after a notice, and undo what the block has drawn."""
        trainer, session = self._trainer, self._session
        random_states, logged = get_rng_states(), len(trainer.state.log_history)
        self._weights, self._has_checked_weights = self._sample_weights(), False
        self._longest_wait_s, self._last_look = 0, time.monotonic()
        try:
            with ExitStack() as stack:
                handler = trainer.callback_handler
                stack.enter_context(wrapped(handler, "on_prediction_step", self._after_a_batch))
                # Ranks that are stopped at any moment could be left in different collectives.
                if session.ranks.size == 1 and session.saved_step == trainer.state.global_step:
                    stack.enter_context(session.attempt.interruptible())
                elif session.ranks.size == 1 and _has_stock_loop(trainer):
                    stack.enter_context(wrapped(trainer, "evaluation_loop", self._at_any_moment))
                yield
        except Interrupted:
            set_rng_states(random_states)
            # Of several datasets, the first may have been logged already.
            del trainer.state.log_history[logged:]
            raise
        self._note_wait()

    def _at_any_moment(self, evaluation_loop: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Let a notice end a long batch too, or the computing of the metrics."""
        if self._has_other_weights():
            return evaluation_loop(*args, **kwargs)
        self._note_wait()
        with self._session.attempt.interruptible():
            output = evaluation_loop(*args, **kwargs)
        self._last_look = time.monotonic()
        return output

    def _after_a_batch(self, tell_callbacks: Callable[..., Any], *arguments: Any) -> Any:
        control = tell_callbacks(*arguments)
        session = self._session
        # A loop of the script's own may give the ranks different numbers of batches.
        if self._weights is None or (session.ranks.size > 1 and not is_in_gathering_loop()):
            return control
        has_notice = session.attempt.decider.agree_between_steps(is_busy=False, is_saved=False)
        if (has_notice or not self._has_checked_weights) and self._has_other_weights():
            return control
        if has_notice:
            raise Interrupted
        self._note_wait()
        return control

    def _has_other_weights(self) -> bool:
        """Tell whether the script has swapped other weights in, which must not be saved."""
        differs = self._sample_weights() != self._weights
        self._has_checked_weights = True
        if self._session.ranks.gather_and_broadcast(lambda: differs, any):
            self._weights = None
        return self._weights is None

    def _sample_weights(self) -> Any:
        weights = [weight for weight in self._trainer.model.parameters() if weight.requires_grad]
        # At DeepSpeed's stage 3, a weight is whole only while it is in use. This rank's part stays.
        parts = [getattr(weight, "ds_tensor", weight) for weight in weights]
        return fingerprint(parts, _SAMPLED_VALUES)

    def _note_wait(self) -> None:
        now = time.monotonic()
        self._longest_wait_s = max(self._longest_wait_s or 0, now - self._last_look)
        self._last_look = now


def _has_stock_loop(trainer: Any) -> bool:
    return type(trainer).evaluation_loop is Trainer.evaluation_loop
