"""CRIU, with NVIDIA's cuda-checkpoint for the processes that hold a GPU."""

import os
import platform
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from checkpace._bench.serving.client import Failure
from checkpace._bench.serving.systems import Runner, System
from checkpace._core.errors import InputError

_CUDA = "cuda-checkpoint"
_NEEDS = (
    "It needs root, or on Linux 5.9 and later these capabilities: sudo setcap "
    "cap_checkpoint_restore,cap_sys_ptrace+eip on its program. A container needs --privileged."
)


class Criu(System):
    """The toggles follow NVIDIA's own example, and so need no CRIU plugin."""

    suspended: tuple[int, ...] = ()

    @property
    def waits_for_restore(self) -> bool:
        return True

    @property
    def needs_foreground(self) -> bool:
        return True

    def before_snapshot(self, pids: Sequence[int], run: Runner) -> None:
        self.suspended = tuple(filter(holds_gpu, pids))
        if self.suspended and not shutil.which(_CUDA):
            raise Failure(
                f"The server holds a GPU, which CRIU cannot save alone. Put NVIDIA's {_CUDA} on "
                "the PATH; it needs driver 550 or later."
            )
        for pid in self.suspended:
            run([_CUDA, "--toggle", "--pid", str(pid)])

    def after_restore(self, run: Runner) -> None:
        for pid in self.suspended:
            # Where CRIU has its CUDA plugin, that may have resumed it already.
            if "running" not in run([_CUDA, "--get-state", "--pid", str(pid)]):
                run([_CUDA, "--toggle", "--pid", str(pid)])


def holds_gpu(pid: int) -> bool:
    for descriptor in Path(f"/proc/{pid}/fd").glob("*"):
        with suppress(OSError):
            # Not /dev/nvidiactl, which a process that only asks about the GPUs has open too.
            if str(descriptor.readlink()).startswith("/dev/nvidia-uvm"):
                return True
    return False


def criu(path: str) -> Criu:
    if not (program := shutil.which(path)):
        raise InputError(
            f"{path} is not a program here. Install CRIU (4.2 or later for Linux 6.16 on), give "
            "its place with --criu PATH, or describe another system with --system FILE."
        )
    rights = ["--unprivileged"] * (os.geteuid() != 0)
    try:
        check = subprocess.run(
            [program, "check", *rights], capture_output=True, errors="replace", timeout=120
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise InputError(f"{path} check did not run ({error}). Give a working CRIU.") from None
    if check.returncode:
        said = " | ".join((check.stdout + check.stderr).strip().splitlines()[-3:])
        raise InputError(
            f"CRIU does not work here, on Linux {platform.release()}: {said[:400]} | {_NEEDS}"
        )
    both = ["--images-dir", "{dir}", "--tcp-established", "--file-locks", *rights]
    return Criu(
        name="criu",
        snapshot=[path, "dump", "--tree", "{pid}", *both],
        restore=[path, "restore", "--restore-detached", *both],
        show_version=[path, "--version"],
    )
