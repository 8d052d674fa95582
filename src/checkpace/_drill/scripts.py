"""What the command and its shell scripts say, read as text and never run."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from checkpace._core.documents.drill import DrillInputs

_LARGEST_BYTES = 2**20
_DEFAULT_LEAD_S = 60


class SlurmSignal(NamedTuple):
    shell_only: bool
    name: str
    lead_s: int


def text(command: tuple[str, ...] | list[str], *, depth: int = 2) -> str:
    """The command, and then the shell scripts that it names and that they name, less comments."""
    found = [" ".join(command)]
    for word in dict.fromkeys(" ".join(command).split()) if depth else ():
        if (script := _script(word)) and "python" not in script.partition("\n")[0]:
            lines = re.sub(r"(?m)^[ \t]*#(?!SBATCH).*", "", script)
            found.append(text([lines], depth=depth - 1))
    return "\n".join(found)


def _script(word: str) -> str:
    """Empty for a word that names none which this user can read."""
    with suppress(OSError):
        if is_script(word) or (word.endswith(".sh") and Path(word).is_file()):
            with Path(word).open(errors="replace") as file:
                return file.read(_LARGEST_BYTES)
    return ""


def is_script(word: str) -> bool:
    with suppress(OSError, ValueError):
        if Path(word).is_file():
            with Path(word).open("rb") as file:
                return file.read(2) == b"#!"
    return False


def has(word: str, script: str) -> bool:
    return bool(re.search(rf"(?<![\w.-]){word}\s", script))


def slurm_signal(script: str) -> SlurmSignal | None:
    """From `--signal=[B:]SIG[@seconds]`. The command line comes first, and wins."""
    found = re.search(r"--signal[= ]([RB]+:)?(?:SIG)?(\w+)(?:@([0-9]{1,9}))?", script)
    if not found:
        return None
    return SlurmSignal("B" in (found[1] or ""), found[2].upper(), int(found[3] or _DEFAULT_LEAD_S))


def whom_slurm_signals(inputs: DrillInputs) -> list[str]:
    """The flags with which scancel reaches the processes that a real notice would."""
    script = text(inputs.command)
    if (asked := slurm_signal(script)) and asked.name == inputs.notice:
        return ["--batch"] if asked.shell_only else []
    return [] if has("srun", script) else ["--full"]
