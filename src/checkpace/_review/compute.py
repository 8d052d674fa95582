"""Count the GPUs that a run held, and compute its model FLOPs utilization (MFU)."""

from collections.abc import Iterator, Sequence

from checkpace._core.documents.review import Loss, ReviewInputs
from checkpace._core.errors import InputError
from checkpace._core.findings import Finding
from checkpace._core.vocabulary import HOUR
from checkpace._review.accounting import LOSSES, TimeAccount
from checkpace._runlogs.timeline import Timeline


def gpus_of(accounts: Sequence[TimeAccount], last_gpus: int | None) -> list[int]:
    """Return each attempt's GPUs, or zeros if none is known.

    If the user gave the last attempt's GPUs, the others are in proportion to their recorded sizes.
    """
    recorded = [account.attempt.size for account in accounts]
    latest = next(filter(None, recorded), 0)
    sizes = []
    for size in recorded:
        # An attempt that recorded no size is taken to be like the one before it.
        latest = size or latest
        sizes.append(latest)
    if not last_gpus:
        return sizes
    if not latest:
        return [last_gpus] * len(sizes)
    return [max(round(last_gpus * size / latest), 1) for size in sizes]


def gpu_hours_lost(
    accounts: Sequence[TimeAccount], gpus: Sequence[int]
) -> dict[Loss, float] | None:
    if not all(gpus):
        return None
    sized = list(zip(accounts, gpus, strict=True))
    return {
        loss: sum(account.losses_s[loss] * size for account, size in sized) / HOUR
        for loss in LOSSES
    }


def _steps_kept(account: TimeAccount) -> float:
    attempt = account.attempt
    return max(min(account.kept_step, attempt.last_step or 0) - (attempt.restored or 0), 0)


def mfu(
    accounts: Sequence[TimeAccount], gpus: Sequence[int], inputs: ReviewInputs, timeline: Timeline
) -> tuple[float | None, float | None]:
    """Divide the kept steps' FLOPs by the GPUs' peak: in productive time, and in all the time."""
    if not (inputs.step_flops and inputs.peak_flops):
        return None, None
    if not (all(gpus) and timeline.has_steps):
        lack = "its GPUs. Add --gpus N" if timeline.has_steps else "steps. Add a column of them"
        raise InputError(f"{timeline.name}: MFU needs {lack}.")
    needed_s = sum(map(_steps_kept, accounts)) * inputs.step_flops / inputs.peak_flops
    sized = list(zip(accounts, gpus, strict=True))
    productive_s = sum(account.productive_s * size for account, size in sized)
    wall_s = sum(account.wall_s * size for account, size in sized)
    return needed_s / productive_s if productive_s else None, needed_s / wall_s


def above_peak(share: float | None) -> Iterator[Finding]:
    if share and share > 1:
        yield Finding(
            code="mfu_above_peak",
            message=f"An MFU of {share:.0%} cannot be. --step-flops is for one step of the whole "
            "job, and --peak-flops for one GPU. Check them, and --gpus.",
        )
