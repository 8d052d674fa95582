"""Snapshot and restore with CRIU, and with NVIDIA's cuda-checkpoint where a process holds a GPU."""

import os
import platform
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from checkpace._bench.serving.client import ServingError
from checkpace._bench.serving.systems import RunCommand, System
from checkpace._core.errors import InputError

_CUDA_CHECKPOINT = "cuda-checkpoint"
_RIGHTS_NEEDED = (
    "It needs root, or on Linux 5.9 and later these capabilities: sudo setcap "
    "cap_checkpoint_restore,cap_sys_ptrace+eip on its program. A container needs --privileged."
)


class Criu(System):
    """Suspends and resumes CUDA as NVIDIA's own example does, and so needs no CRIU plugin."""

    gpu_pids: tuple[int, ...] = ()
    """The processes whose CUDA state was suspended for the last snapshot."""

    @property
    def waits_for_restore(self) -> bool:
        return True

    @property
    def needs_foreground(self) -> bool:
        return True

    def before_snapshot(self, pids: Sequence[int], run: RunCommand) -> None:
        self.gpu_pids = tuple(pid for pid in pids if _holds_gpu(pid))
        if self.gpu_pids and not shutil.which(_CUDA_CHECKPOINT):
            raise ServingError(
                "The server holds a GPU, which CRIU cannot save alone. Put NVIDIA's "
                f"{_CUDA_CHECKPOINT} on the PATH; it needs driver 550 or later."
            )
        for pid in self.gpu_pids:
            run([_CUDA_CHECKPOINT, "--toggle", "--pid", str(pid)])

    def after_restore(self, run: RunCommand) -> None:
        for pid in self.gpu_pids:
            # Where CRIU has its CUDA plugin, that may have resumed the process already.
            if "running" not in run([_CUDA_CHECKPOINT, "--get-state", "--pid", str(pid)]):
                run([_CUDA_CHECKPOINT, "--toggle", "--pid", str(pid)])


def _holds_gpu(pid: int) -> bool:
    for descriptor in Path(f"/proc/{pid}/fd").glob("*"):
        with suppress(OSError):
            # /dev/nvidiactl is no sign, since a process that only lists the GPUs opens it too.
            if str(descriptor.readlink()).startswith("/dev/nvidia-uvm"):
                return True
    return False


def find_criu(path: str) -> Criu:
    """Return the system that runs this CRIU program, or raise `InputError` if it cannot work."""
    rights = [] if os.geteuid() == 0 else ["--unprivileged"]
    _check_works(path, rights)
    options = ["--images-dir", "{dir}", "--tcp-established", "--file-locks", *rights]
    return Criu(
        name="criu",
        snapshot=[path, "dump", "--tree", "{pid}", *options],
        restore=[path, "restore", "--restore-detached", *options],
        show_version=[path, "--version"],
    )


def _check_works(path: str, rights: list[str]) -> None:
    program = shutil.which(path)
    if not program:
        raise InputError(
            f"{path} is not a program here. Install CRIU (4.2 or later for Linux 6.16 on), give "
            "its place with --criu PATH, or describe another system with --system FILE."
        )
    try:
        check = subprocess.run(
            [program, "check", *rights], capture_output=True, errors="replace", timeout=120
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise InputError(f"{path} check did not run ({error}). Give a working CRIU.") from None
    if check.returncode:
        output = " | ".join((check.stdout + check.stderr).strip().splitlines()[-3:])
        raise InputError(
            f"CRIU does not work here, on Linux {platform.release()}: {output[:400]} | "
            f"{_RIGHTS_NEEDED}"
        )
