"""Run a drill from start to end, in a scratch folder that is removed afterwards."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from checkpace._core import host, scratch
from checkpace._core.documents.drill import DrillInputs, Receipt
from checkpace._core.errors import InputError
from checkpace._core.findings import Finding
from checkpace._core.locations import open_location
from checkpace._core.locations.folder import Folder
from checkpace._core.stopping import stoppable
from checkpace._core.vocabulary import Progress
from checkpace._drill.grace import NoticeRoute
from checkpace._drill.interruptions import count_trials, run_trials
from checkpace._drill.judging.receipt import write_receipt
from checkpace._drill.launch import Launcher
from checkpace._drill.manifests import read_manifest
from checkpace._drill.reference_runs import USUAL_RUNS, run_references


def run_drill(inputs: DrillInputs, progress: Progress | None) -> Receipt:
    """Drill the command. No process or job of it is left afterwards, even on Ctrl-C."""
    pod = read_manifest(inputs.manifest) if inputs.manifest else None
    started_at = datetime.now(UTC)
    unremoved: list[str] = []
    with stoppable(), _scratch_folder(inputs, unremoved) as root:
        _check_quoting(inputs, root)
        launcher = Launcher(inputs, root, progress, stages=USUAL_RUNS + count_trials(inputs))
        reference = run_references(launcher)
        route = NoticeRoute(inputs, reference, pod)
        trials = run_trials(launcher, reference, route.grace_s)
        storage = host.storage(inputs.scratch, open_location(root))
        receipt = write_receipt(inputs, reference, route, trials, started_at, storage)

    findings = list(receipt.findings)
    for place in unremoved:
        message = f"{place} could not be removed. Remove it yourself."
        findings.append(Finding(code="scratch_left", message=message))
    kept = str(root) if inputs.keep_scratch else None
    return receipt.model_copy(update={"findings": tuple(findings), "kept_scratch": kept})


@contextmanager
def _scratch_folder(inputs: DrillInputs, unremoved: list[str]) -> Iterator[Path]:
    name, keep = scratch.new_name(), inputs.keep_scratch
    with scratch.scratch(inputs.scratch, name, unremoved, "--scratch", keep=keep) as place:
        assert isinstance(place, Folder)
        yield place.path


def _check_quoting(inputs: DrillInputs, root: Path) -> None:
    """Refuse a folder that would not survive as one word in a command like `sh -c '... {dir}'`."""
    in_shell_text = any("{dir}" in word and len(word.split()) > 1 for word in inputs.command)
    if in_shell_text and shlex.quote(str(root)) != str(root):
        raise InputError(
            f"{{dir}} stands in a shell's text, which would split or expand {root.parent}. Choose "
            "a folder with a plain name: --scratch DIR"
        )
