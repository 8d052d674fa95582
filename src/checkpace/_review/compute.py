"""The GPUs that a run held, and its model FLOPs utilization (MFU)."""

from collections.abc import Iterator, Sequence

from checkpace._core.documents.review import ReviewInputs
from checkpace._core.errors import InputError
from checkpace._core.findings import Finding
from checkpace._review.accounting import Spent
from checkpace._runlogs.timeline import Timeline


def gpus_of(spent: Sequence[Spent], given: int | None) -> list[int]:
    """For each attempt, or 0. `given` is the last one's, and the others' go by their sizes."""
    known = [size for each in spent if (size := each.attempt.size)]
    sizes, size = [], known[0] if known else 0
    for each in spent:
        sizes.append(size := each.attempt.size or size)
    if not given:
        return sizes
    return [max(round(given * each / size), 1) if size else given for each in sizes]


def _kept_steps(spent: Spent) -> float:
    attempt = spent.attempt
    return max(min(spent.kept, attempt.last_step or 0) - (attempt.restored or 0), 0)


def mfu(
    spent: Sequence[Spent], gpus: Sequence[int], inputs: ReviewInputs, timeline: Timeline
) -> tuple[float | None, float | None]:
    """The kept steps' FLOPs over what the GPUs could do: in productive time, and in all of it."""
    if not (inputs.step_flops and inputs.peak_flops):
        return None, None
    if not (all(gpus) and timeline.has_steps):
        lack = "its GPUs. Add --gpus N" if timeline.has_steps else "steps. Add a column of them"
        raise InputError(f"{timeline.name}: MFU needs {lack}.")
    needed_s = sum(map(_kept_steps, spent)) * inputs.step_flops / inputs.peak_flops
    productive_s = sum(each.productive_s * n for each, n in zip(spent, gpus, strict=True))
    wall_s = sum(each.wall_s * n for each, n in zip(spent, gpus, strict=True))
    return needed_s / productive_s if productive_s else None, needed_s / wall_s


def above_peak(share: float | None) -> Iterator[Finding]:
    if share and share > 1:
        yield Finding(
            code="mfu_above_peak",
            message=f"An MFU of {share:.0%} cannot be. --step-flops is for one step of the whole "
            "job, and --peak-flops for one GPU. Check them, and --gpus.",
        )
