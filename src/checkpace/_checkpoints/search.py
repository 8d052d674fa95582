"""The order in which a resume tries checkpoints, and what it says of those that it passes over."""

from collections.abc import Iterator, Sequence

from checkpace._checkpoints import marks
from checkpace._checkpoints.marks import Marks
from checkpace._checkpoints.order import Name
from checkpace._core.findings import Finding


class Search:
    """One search for the newest good checkpoint, or for the checkpoint of `step`."""

    def __init__(self, url: str, known: Marks, step: int | None = None) -> None:
        self.damaged: list[str] = []
        """What is wrong with each checkpoint that failed to verify."""
        self._url, self._rollbacks, self._step = url, known.rollbacks(), step
        self._diverged: list[int] = []
        self._abandoned: list[int] = []

    def candidates(self, names: Sequence[Name]) -> Iterator[Name]:
        """Yield the next one to try each time that the last has failed. They come newest first."""
        abandoned = [name for name in names if marks.is_rolled_back(name.order, self._rollbacks)]
        waiting = [name for name in names if not marks.is_rolled_back(name.order, self._rollbacks)]
        if self._step is not None:
            yield from (name for name in (*waiting, *abandoned) if name.step == self._step)
            return
        self._abandoned = [name.step for name in abandoned]
        while waiting:
            yield (name := waiting.pop(0))
            if not (self.damaged or self._diverged):
                continue
            # An older one at a later step is from a line that the run left: the last resort.
            waiting.sort(key=lambda other: other.step > name.step)

    def passes_over(self, name: Name, diverged: str | None) -> bool:
        """Tell whether to go on past a checkpoint. One that diverged is restored only by name."""
        if diverged and self._step is None:
            self._diverged.append(name.step)
            return True
        return False

    def failure(self) -> str | None:
        """Say why nothing could be restored, or return None if there is nothing to restore."""
        if self.damaged:
            which = "" if self._step is None else f" of step {self._step}"
            return (
                f"No checkpoint{which} in {self._url} verifies ({'; '.join(self.damaged)}). "
                "Repair one, or move them away to start afresh."
            )
        if self._diverged:
            return (
                f"{self._url} has no good checkpoint: training had diverged by step "
                f"{min(self._diverged)}. Start again in a new folder."
            )
        if self._abandoned:
            return (
                f"Every checkpoint in {self._url} has been rolled back. Choose one with: checkpace "
                f"checkpoints {self._url} --rollback STEP"
            )
        return None

    def findings(self, restored: str) -> Iterator[Finding]:
        """Say what was passed over on the way to `restored`, which is like "step 12"."""
        if self.damaged:
            yield Finding(
                code="fell_back",
                message=f"Fell back to {restored}, as what is newer does not verify "
                f"({'; '.join(self.damaged)}). The work since then is lost. Check the storage "
                f"with: checkpace checkpoints {self._url} --verify",
            )
        if self._diverged:
            yield Finding(
                code="diverged",
                message=f"Training had diverged by step {min(self._diverged)}, so it goes on from "
                f"{restored}. If nothing has changed it may diverge again. To go further back: "
                f"checkpace checkpoints {self._url} --rollback STEP",
            )
