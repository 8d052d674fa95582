"""Make the reference runs, and refuse a command that cannot be drilled."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from checkpace._core import ledger
from checkpace._core.endings import ending
from checkpace._core.errors import InputError, quote
from checkpace._core.wording import counted, span
from checkpace._drill.launch import Launch, Setup, launched
from checkpace._drill.reference import Reference
from checkpace._drill.watching.folder import large
from checkpace._drill.watching.trace import Trace

_FEWEST_STEPS = 4


def run(setup: Setup, place: Path, reference: Reference) -> None:
    """One more run. Raises InputError if the first cannot serve a drill."""
    with launched(setup, place, "run") as launch:
        if launch.until(lambda: launch.trace.steps.seen) and not reference.runs:
            _note_processes(launch.job.processes(), reference)
        launch.finish()
    trace = launch.trace
    _check_end(setup, trace, again=bool(reference.runs))
    if reference.runs:
        _check_same_start(trace, reference)
    else:
        _check_first(setup, launch)
        _note_first(setup, launch, reference)
    reference.runs.append(trace)


def _note_processes(processes: Sequence[psutil.Process], reference: Reference) -> None:
    for each in sorted(processes, key=lambda each: each.pid):
        with suppress(psutil.Error, ValueError):
            reference.commands.append(each.cmdline())
            if size := int(each.environ().get("WORLD_SIZE", 0)):
                reference.ranks = size


def _note_first(setup: Setup, launch: Launch, reference: Reference) -> None:
    trace, folder = launch.trace, launch.folder
    setup.source = trace.source
    reference.grid = sorted(s for s in trace.steps.seen if s <= (setup.inputs.steps or s))
    if len(reference.grid) < _FEWEST_STEPS:
        raise InputError(
            f"The run showed only {counted(len(reference.grid), 'step')}, and a drill needs at "
            f"least {_FEWEST_STEPS}. Run more steps, or print more of them."
        )
    last = trace.steps.last
    reference.chatter = {Path(each).name for each in _chatter(launch)}
    if (only := folder.only_copy(last)) and Path(only).name not in reference.chatter:
        reference.only_copy = only
    files = folder.without_logs(last).items()
    sizes_written = [
        e.size for p, e in files if e.begun >= 0 and Path(p).name not in reference.chatter
    ]
    reference.bulk_bytes = max(sizes_written, default=0)
    reference.bytes = _newest_bytes(launch)
    reference.slurm = getattr(launch.job, "facts", {})
    sizes = [each.world_size for each in trace.all(ledger.Launch)]
    tasks = reference.slurm.get("NumTasks", "")
    reference.ranks = next(
        iter(sizes), reference.ranks or (int(tasks) if tasks.isdigit() else None)
    )


def _chatter(launch: Launch) -> set[str]:
    """The files that change all through the run: more often than it saves, or else small."""
    folder, last, saves = launch.folder, launch.trace.steps.last, len(launch.trace.saves)
    lasting = {p: s for p, s in folder.changes.items() if max(s) - min(s) >= last / 4}
    busy = {path for path, steps in lasting.items() if saves and len(steps) > 3 * saves + 2}
    bulk = large({p: each for p, each in folder.without_logs(last).items() if p not in busy})
    return busy | (set(folder.overwritten(last)) - set(bulk))


def _newest_bytes(launch: Launch) -> int | None:
    """Of the files that were begun between the last two saves that were announced."""
    times = sorted({each.step: each.at for each in launch.trace.saves}.values())
    if len(times) < 2:
        return None
    files = launch.folder.files.values()
    return sum(each.size for each in files if times[-2] < each.begun_at <= times[-1]) or None


def _check_end(setup: Setup, trace: Trace, *, again: bool) -> None:
    if trace.hung:
        reached = f"It was at step {trace.steps.last:,}. " * bool(trace.steps.seen)
        raise InputError(
            f"The command did not end within {span(setup.inputs.timeout_s)}. {reached}End each run "
            f"early with --steps N, or raise --timeout. {trace.output}"
        )
    if trace.status:
        raise InputError(
            f"The command {ending(trace.status)} by itself{' in a second run' * again}, with no "
            f"interruption. Mend the cause that its last lines name. {trace.output}"
        )


def _check_same_start(trace: Trace, reference: Reference) -> None:
    first = trace.steps.first
    if first is None or first > reference.at(0.25):
        began = "showed no step" if first is None else f"began at step {first:,}"
        raise InputError(
            f"A second run, in an empty folder, {began}. So the script resumes from outside "
            f"{{dir}}. Have it keep its checkpoints there. {trace.output}"
        )


def _check_first(setup: Setup, launch: Launch) -> None:
    inputs, trace = setup.inputs, launch.trace
    where = f"its output or {inputs.log}" if inputs.log else "its output"
    if not trace.steps.seen:
        tried = f"--progress {quote(inputs.progress, 200)}" if inputs.progress else "Every preset"
        raise InputError(
            f"{tried} matches nothing in {where}. Give a pattern for a step's line, like "
            rf"--progress 'step (?P<step>\d+) loss (?P<loss>\S+)'. {trace.output}"
        )
    if trace.steps.started_over:
        raise InputError(
            f"The steps in {where} start again at {trace.steps.first}, as a count within an epoch "
            "does. Make --progress match the step of the whole run. " + trace.output
        )
    if inputs.saved and not trace.saves and not trace.records:
        raise InputError(
            f"--saved {quote(inputs.saved, 200)} matches nothing in {where}. Mend it, or have the "
            f"script save more often. {trace.output}"
        )
    elsewhere = inputs.interrupt_command or any("://" in w and "{dir}" in w for w in inputs.command)
    log = inputs.log and inputs.log.replace("{dir}", str(launch.folder.path))
    if not (elsewhere or trace.records or launch.folder.files.keys() - {log}):
        raise InputError(
            "The run left nothing in {dir}, so a kill could damage checkpoints that it keeps "
            "elsewhere. Have it save there, several times within the run."
        )
