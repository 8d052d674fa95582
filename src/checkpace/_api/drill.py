import os
import re
import shlex
from collections.abc import Sequence

from checkpace._api.arguments import Path, choice
from checkpace._core import patterns, units
from checkpace._core.documents.drill import DrillInputs, Receipt
from checkpace._core.errors import InputError
from checkpace._core.vocabulary import Progress
from checkpace._drill.drill import run_drill
from checkpace._drill.grace import CLOUD_GRACE_S
from checkpace._drill.jobs import slurm
from checkpace._drill.scripts import expand_scripts
from checkpace._drill.watching.readers import PRESETS
from checkpace._pacing.signals import Signal, read_signals

_MOST_KILLS = 1000


def drill(
    command: str | Sequence[Path],
    *,
    kills: int = 3,
    seed: int = 0,
    steps: int | None = None,
    progress: str | None = None,
    saved: str | None = None,
    log: Path | None = None,
    scratch: Path = ".",
    keep_scratch: bool = False,
    interrupt_command: str | None = None,
    damage: bool = False,
    notice: Signal | None = None,
    grace: units.Duration | None = None,
    manifest: Path | None = None,
    cloud: str | None = None,
    timeout: units.Duration = "1h",
    on_progress: Progress | None = None,
) -> Receipt:
    """Interrupt a training command, relaunch it, and check its recovery.

    The options are the flags of `checkpace drill`, so `progress` is a pattern or a preset, and
    the callback is `on_progress`. `{dir}` in the command becomes a scratch folder. Raises
    `InputError` for bad input, and for a command that fails with no interruption.
    """
    inputs = DrillInputs(
        command=_words(command),
        kills=0 if kills == 0 else units.count(kills, "--kills", most=_MOST_KILLS),
        seed=seed,
        steps=None if steps is None else units.count(steps, "--steps", most=10**12),
        progress=_progress(progress),
        saved=saved and patterns.compiled(saved, "--saved").pattern,
        log=None if log is None else os.fspath(log),
        scratch=os.fspath(scratch),
        keep_scratch=keep_scratch,
        interrupt_command=interrupt_command,
        damage=damage,
        notice=None if notice is None else _signal(notice),
        grace_s=None if grace is None else units.duration(grace, "--grace"),
        manifest=None if manifest is None else os.fspath(manifest),
        cloud=None if cloud is None else choice(cloud, "--cloud", list(CLOUD_GRACE_S)),
        timeout_s=units.duration(timeout, "--timeout"),
    )
    _check(inputs)
    return run_drill(inputs, on_progress)


def _words(command: str | Sequence[Path]) -> tuple[str, ...]:
    try:
        words = shlex.split(command) if isinstance(command, str) else list(map(str, command))
    except ValueError as error:
        raise InputError(f"The command cannot be read ({error}). Mend its quotes.") from None
    if not words:
        raise InputError("The training command is missing. Give it last, after --")
    return tuple(words)


def _progress(given: str | None) -> str | None:
    if given is None:
        return None
    name = given.strip().lower().replace("transformers", "trainer")
    if name in PRESETS:
        return name
    return patterns.of_progress(given, PRESETS).pattern


def _signal(given: Signal) -> str:
    number = int(given) if str(given).isdecimal() else given
    return read_signals([number])[0].name.removeprefix("SIG")


def _check(inputs: DrillInputs) -> None:
    if not any("{dir}" in word for word in inputs.command):
        raise InputError(
            "The command has no {dir}, so it would be killed while it works on your own "
            "checkpoints. Write {dir} where it takes its checkpoint folder, like "
            "--output-dir {dir}, or env OUT={dir} python train.py"
        )
    if "://" in inputs.scratch:
        raise InputError(f"--scratch {inputs.scratch} is not a folder. Give one that the job sees.")
    if not (inputs.kills or inputs.damage or inputs.notice):
        raise InputError("--kills 0 leaves nothing to check. Add --damage or --notice TERM.")
    interrupt = inputs.interrupt_command
    if interrupt is not None and not interrupt.strip():
        raise InputError("--interrupt-command is empty. Give the command that kills the job.")
    if interrupt and inputs.notice and "{signal}" not in interrupt:
        raise InputError(
            "--notice needs {signal} in --interrupt-command, for KILL or its own name."
        )
    if slurm.program(inputs.command) == "sbatch":
        lines = re.findall(r"(?m)^#SBATCH (.*)", expand_scripts(inputs.command))
        options = [*slurm.sbatch_options(inputs.command), *" ".join(lines).split()]
        if any(
            each.startswith(("--array", "-a", "--cluster=", "--clusters", "-M")) for each in options
        ):
            raise InputError("A drill follows one job, on this cluster. Drop --array and -M.")
