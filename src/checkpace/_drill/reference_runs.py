"""Run the command with no interruption, and refuse one that cannot be drilled."""

from contextlib import suppress
from pathlib import Path

import psutil

from checkpace._core import ledger
from checkpace._core.documents.drill import DrillInputs
from checkpace._core.errors import InputError, quote
from checkpace._core.exits import describe_exit
from checkpace._core.wording import counted, format_duration
from checkpace._distributed.environment import world_size_of
from checkpace._drill.judging.losses import measure_noise
from checkpace._drill.launch import Launcher, WatchedLaunch
from checkpace._drill.reference import Reference
from checkpace._drill.watching.folder import large_files
from checkpace._drill.watching.trace import LaunchTrace
from checkpace._drill.watching.watcher import fill_in_dir

USUAL_RUNS = 2
_MORE_RUNS_IF_NOISY = 2
_MIN_STEPS = 4


def run_references(launcher: Launcher) -> Reference:
    """Make two runs, and two more to measure the noise if their losses differ."""
    reference = _run_first(launcher)
    launcher.source = reference.runs[0].source
    _run_again(launcher, reference)
    if measure_noise(reference.runs, reference.steps):
        launcher.stages += _MORE_RUNS_IF_NOISY
        for _ in range(_MORE_RUNS_IF_NOISY):
            _run_again(launcher, reference)
    return reference


def _run_first(launcher: Launcher) -> Reference:
    inputs = launcher.inputs
    launcher.begin_stage("Reference run 1")
    with launcher.workspace("reference-1") as workspace, launcher.launch(workspace, "run") as run:
        is_training = run.wait_until(lambda: run.trace.steps.seen)
        commands, world_size = _inspect(run.job.processes() if is_training else [])
        run.run_to_end()
    trace, folder = run.trace, run.folder
    _check_ending(inputs, trace, is_first=True)
    _check_output(inputs, trace)
    _check_folder(inputs, run)

    status_files = _status_files(run)
    overwritten = folder.overwritten_only_copy(trace.steps.last)
    if overwritten and Path(overwritten).name in status_files:
        overwritten = None
    saved_sizes = [
        file.size
        for path, file in folder.without_logs(trace.steps.last).items()
        if file.begun_step >= 0 and Path(path).name not in status_files
    ]
    return Reference(
        runs=[trace],
        steps=_shown_steps(inputs, trace),
        commands=commands,
        slurm_job=run.job.slurm_record,
        ranks=_count_ranks(run, world_size),
        status_files=status_files,
        overwritten_file=overwritten,
        checkpoint_bytes=_last_checkpoint_bytes(run),
        largest_file_bytes=max(saved_sizes, default=0),
    )


def _run_again(launcher: Launcher, reference: Reference) -> None:
    number = len(reference.runs) + 1
    launcher.begin_stage(f"Reference run {number}")
    with (
        launcher.workspace(f"reference-{number}") as workspace,
        launcher.launch(workspace, "run") as run,
    ):
        run.run_to_end()
    _check_ending(launcher.inputs, run.trace, is_first=False)
    _check_fresh_start(run.trace, reference)
    reference.runs.append(run.trace)


def _inspect(processes: list[psutil.Process]) -> tuple[list[list[str]], int | None]:
    """Return the processes' command lines, oldest first, and their WORLD_SIZE."""
    commands, world_size = [], None
    for process in sorted(processes, key=lambda process: process.pid):
        with suppress(psutil.Error, ValueError):
            commands.append(process.cmdline())
            if size := world_size_of(process.environ()):
                world_size = size
    return commands, world_size


def _count_ranks(run: WatchedLaunch, world_size: int | None) -> int | None:
    """Ask the ledger first, then the processes' environment, then Slurm."""
    if launches := run.trace.records_of(ledger.Launch):
        return launches[0].world_size
    if world_size:
        return world_size
    tasks = run.job.slurm_record.get("NumTasks", "")
    return int(tasks) if tasks.isdigit() else None


def _shown_steps(inputs: DrillInputs, trace: LaunchTrace) -> list[int]:
    steps = sorted(step for step in trace.steps.seen if not inputs.steps or step <= inputs.steps)
    if len(steps) < _MIN_STEPS:
        raise InputError(
            f"The run showed only {counted(len(steps), 'step')}, and a drill needs at "
            f"least {_MIN_STEPS}. Run more steps, or print more of them."
        )
    return steps


def _status_files(run: WatchedLaunch) -> set[str]:
    """Name the files that change all through the run, but are no checkpoint.

    Either they change far more often than the script saves, or they are small and overwritten.
    """
    folder, last_step, saves = run.folder, run.trace.steps.last, len(run.trace.saves)
    frequent = {
        path
        for path, steps in folder.changed_at_steps.items()
        if saves > 0 and len(steps) > 3 * saves + 2 and max(steps) - min(steps) >= last_step / 4
    }
    files = folder.without_logs(last_step)
    large = large_files({path: file for path, file in files.items() if path not in frequent})
    small = {path for path in folder.overwritten(last_step) if path not in large}
    return {Path(path).name for path in frequent | small}


def _last_checkpoint_bytes(run: WatchedLaunch) -> int | None:
    """Add up the files that were begun between the announcements of the last two saves."""
    times = sorted({save.step: save.at for save in run.trace.saves}.values())
    if len(times) < 2:
        return None
    files = run.folder.files.values()
    return sum(file.size for file in files if times[-2] < file.begun_at <= times[-1]) or None


def _check_ending(inputs: DrillInputs, trace: LaunchTrace, *, is_first: bool) -> None:
    if trace.hung:
        reached = f"It was at step {trace.steps.last:,}. " if trace.steps.seen else ""
        raise InputError(
            f"The command did not end within {format_duration(inputs.timeout_s)}. {reached}End "
            f"each run early with --steps N, or raise --timeout. {trace.quote_output()}"
        )
    if trace.status:
        when = "" if is_first else " in a second run"
        raise InputError(
            f"The command {describe_exit(trace.status)} by itself{when}, with no interruption. "
            f"Mend the cause that its last lines name. {trace.quote_output()}"
        )


def _check_output(inputs: DrillInputs, trace: LaunchTrace) -> None:
    where = f"its output or {inputs.log}" if inputs.log else "its output"
    if not trace.steps.seen:
        tried = f"--progress {quote(inputs.progress, 200)}" if inputs.progress else "Every preset"
        raise InputError(
            f"{tried} matches nothing in {where}. Give a pattern for a step's line, like "
            rf"--progress 'step (?P<step>\d+) loss (?P<loss>\S+)'. {trace.quote_output()}"
        )
    if trace.steps.started_over:
        raise InputError(
            f"The steps in {where} start again at {trace.steps.first}, as a count within an epoch "
            f"does. Make --progress match the step of the whole run. {trace.quote_output()}"
        )
    if inputs.saved and not trace.saves and not trace.records:
        raise InputError(
            f"--saved {quote(inputs.saved, 200)} matches nothing in {where}. Mend it, or have the "
            f"script save more often. {trace.quote_output()}"
        )


def _check_folder(inputs: DrillInputs, run: WatchedLaunch) -> None:
    """Refuse a script that ignores `{dir}`, since it may be working on real checkpoints."""
    in_a_bucket = any("://" in word and "{dir}" in word for word in inputs.command)
    if in_a_bucket or inputs.interrupt_command:
        # The drill cannot see a bucket, and may not see the disks of another scheduler's nodes.
        return
    if run.trace.records:
        # checkpace's own writers refuse a location outside the scratch folder.
        return
    files = set(run.folder.files)
    if inputs.log:
        files.discard(fill_in_dir(inputs.log, run.folder.path))
    if not files:
        raise InputError(
            "The run left nothing in {dir}, so a kill could damage checkpoints that it keeps "
            "elsewhere. Have it save there, several times within the run."
        )


def _check_fresh_start(trace: LaunchTrace, reference: Reference) -> None:
    first = trace.steps.first
    if first is None or first > reference.step_at(0.25):
        began = "showed no step" if first is None else f"began at step {first:,}"
        raise InputError(
            f"A second run, in an empty folder, {began}. So the script resumes from outside "
            f"{{dir}}. Have it keep its checkpoints there. {trace.quote_output()}"
        )
