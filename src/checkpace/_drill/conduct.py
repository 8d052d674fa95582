"""A drill from start to end, in a scratch folder that goes with it."""

import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from itertools import count
from pathlib import Path

from checkpace._core import host, scratch
from checkpace._core.documents.drill import DrillInputs, Receipt
from checkpace._core.errors import InputError
from checkpace._core.findings import Finding
from checkpace._core.locations import open_location
from checkpace._core.locations.folder import Folder
from checkpace._core.stopping import stoppable
from checkpace._core.vocabulary import Progress
from checkpace._drill import manifests, receipt, uninterrupted
from checkpace._drill.chain import Chain
from checkpace._drill.judging import losses, resume
from checkpace._drill.launch import Setup
from checkpace._drill.reference import Reference
from checkpace._drill.trials import TRIES, Trial, Trials

_MORE_IF_NOISY = 2


def conduct(inputs: DrillInputs, progress: Progress | None) -> Receipt:
    pod = manifests.read(inputs.manifest) if inputs.manifest else None
    started_at, left = datetime.now(UTC), list[str]()
    with stoppable(), _scratch(inputs, left) as root:
        _check_quoting(inputs, root)
        drill = _Drill(inputs, root, progress)
        reference = drill.reference()
        chain = Chain(inputs, reference, pod)
        trials = list(drill.trials(reference, chain.grace_s))
        storage = host.storage(inputs.scratch, open_location(root))
        found = receipt.write(inputs, reference, chain, trials, started_at, storage)
    unremoved = (
        Finding(code="scratch_left", message=f"{each} could not be removed. Remove it yourself.")
        for each in left
    )
    kept = str(root) if inputs.keep_scratch else None
    return found.model_copy(
        update={"findings": (*found.findings, *unremoved), "kept_scratch": kept}
    )


@contextmanager
def _scratch(inputs: DrillInputs, left: list[str]) -> Iterator[Path]:
    name, keep = scratch.new_name(), inputs.keep_scratch
    with scratch.scratch(inputs.scratch, name, left, "--scratch", keep=keep) as place:
        assert isinstance(place, Folder)
        yield place.path


def _check_quoting(inputs: DrillInputs, root: Path) -> None:
    in_a_script = any("{dir}" in word and len(word.split()) > 1 for word in inputs.command)
    if in_a_script and shlex.quote(str(root)) != str(root):
        raise InputError(
            f"{{dir}} stands in a shell's text, which would split or expand {root.parent}. Choose "
            "a folder with a plain name: --scratch DIR"
        )


class _Drill:
    def __init__(self, inputs: DrillInputs, root: Path, progress: Progress | None) -> None:
        self._inputs, self._root, self._progress = inputs, root, progress
        self._setup = Setup(inputs)
        self._notices = max(inputs.kills, 1) if inputs.notice else 0
        self._done, self._total = count(), 2 + inputs.kills + inputs.damage + self._notices

    def reference(self) -> Reference:
        found = Reference()
        for number in range(1, 3 + _MORE_IF_NOISY):
            if number == 3:
                if not losses.noise(found.runs, found.grid):
                    break
                self._total += _MORE_IF_NOISY
            self._report(f"Reference run {number}")
            with self._place(f"reference-{number}") as place:
                uninterrupted.run(self._setup, place, found)
        return found

    def trials(self, reference: Reference, grace_s: float) -> Iterator[Trial]:
        trials, kills = Trials(self._setup, reference, grace_s), self._inputs.kills
        for number in range(kills):
            self._report(f"Kill {number + 1} of {kills}")
            yield self._tried(f"kill-{number + 1}", partial(trials.kill, number), reference)
        if self._inputs.damage:
            self._report("Damage")
            yield self._tried("damage", lambda place, _: trials.damage(place), reference)
        for number in range(self._notices):
            self._report(f"Notice {number + 1} of {self._notices}")
            yield self._tried(f"notice-{number + 1}", lambda p, _: trials.notice(p), reference)

    def _tried(self, name: str, trial: Callable[[Path, int], Trial], reference: Reference) -> Trial:
        """Again if the run ended first, or a kill just missed its save and nothing went wrong."""
        best = None
        for retry in range(TRIES):
            with self._place(name + f"-{retry + 1}" * bool(retry)) as place:
                found = trial(place, retry)
            best = found if found.second or best is None else best
            missed = found.aimed and not resume.was_in_save(found, reference)
            if found.second and not (missed and resume.judge(found, reference).verdict == "passed"):
                break
        assert best
        return best

    @contextmanager
    def _place(self, name: str) -> Iterator[Path]:
        """Only one trial's checkpoints take up space at a time."""
        yield self._root / name
        if not self._inputs.keep_scratch:
            with suppress(OSError):
                scratch.remove(open_location(self._root), name)

    def _report(self, stage: str) -> None:
        if self._progress:
            self._progress(stage, next(self._done), self._total)
