"""What the ledger says about this process, its metrics and its errors."""

import math
import os
import socket
import time
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from checkpace._core.ledger import Failure, Launch, Metrics
from checkpace._core.version import __version__
from checkpace._pacing.settings import Settings


def launch(settings: Settings, world_size: int | None, format_: str) -> Launch:
    return Launch(
        written_by=f"checkpace {__version__}",
        pacing=settings.pacing,
        world_size=world_size,
        format=format_,
        host=socket.gethostname(),
        job_id=os.environ.get("CHECKPACE_JOB_ID") or os.environ.get("SLURM_JOB_ID"),
        restart_count=os.environ.get("SLURM_RESTART_COUNT"),
        process_start_s=_process_start(),
        deadline_s=settings.deadline_s,
    )


def _process_start() -> float | None:
    """A restore's time counts from here, imports included."""
    try:
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
    except OSError:
        return None
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")


def failure(error: BaseException, step: int | None, *, in_save: bool) -> Failure:
    trace = "".join(traceback.format_exception(error))
    return Failure(step, in_save, type(error).__name__, _text(error)[:2000], _text(trace)[-8000:])


def metrics(recorded: Mapping[str, Any]) -> Metrics:
    return {_text(name): _metric(value) for name, value in recorded.items()}


def _metric(value: Any) -> float | str:
    """Text for what JSON has no number for, such as a loss of NaN."""
    try:
        number = math.nan if isinstance(value, str) else float(value)
    except Exception:
        return _text(value)[:200]
    if math.isfinite(number):
        return number
    return _text(value)[:200] if isinstance(value, str) else repr(number)


def _text(value: object) -> str:
    return str(value).encode(errors="backslashreplace").decode()
