"""Let a notice end a long stretch in which no step ends, such as an evaluation.

The loop cannot vote meanwhile, so a thread votes for it. Once the ranks have agreed on a notice,
that thread signals the main one, whose handler raises `Interrupted` wherever it happens to be.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from checkpace._pacing.decider import Decider
from checkpace._pacing.signals import Interrupted, SignalHandlers

_POLL_S = 0.2
_PATIENCE_S = 2


@contextmanager
def interruptible(decider: Decider, handlers: SignalHandlers) -> Iterator[None]:
    """Run a block on every rank, and raise `Interrupted` on all of them if a notice comes."""
    done = threading.Event()

    def vote() -> None:
        # If another rank has died, the loop will meet that itself.
        with suppress(RuntimeError):
            while decider.agree_between_steps(is_busy=not done.wait(_POLL_S)):
                if decider.should_stop:
                    handlers.interrupt()
                    return

    thread = threading.Thread(target=vote, name="checkpace-votes", daemon=True)
    try:
        with handlers.allowing_interrupt():
            thread.start()
            yield
    except BaseException as error:
        done.set()
        thread.join(_PATIENCE_S)
        # A rank that was interrupted first has left the others' collective, which then fails.
        if decider.should_stop and isinstance(error, Exception):
            raise Interrupted from error
        raise
    done.set()
    thread.join()
    if decider.should_stop:
        raise Interrupted
