"""List and verify the checkpoints that a trainer's callback has marked."""

from xxhash import xxh3_64

from checkpace._core.documents.checkpoints import Checkpoint, CheckpointInputs, Checkpoints
from checkpace._core.errors import InputError, RestoreError
from checkpace._core.findings import Finding
from checkpace._core.locations.base import Location
from checkpace._core.vocabulary import CheckpointStatus, Progress
from checkpace._core.wording import listing
from checkpace.integrations import _markers as markers
from checkpace.integrations import _mirror as mirroring
from checkpace.integrations._markers import COMPLETE, INCOMPLETE, Marker, folder_of


def marked_steps(location: Location) -> list[int]:
    """Lowest first."""
    if COMPLETE in location.entries().files:
        raise InputError(
            f"{location.url} is one of a trainer's checkpoints. Give the folder above."
        )
    return [
        step
        for step in reversed(markers.steps_in(location))
        if not {COMPLETE, INCOMPLETE}.isdisjoint(location.entries(folder_of(step)).files)
    ]


def survey(
    location: Location, steps: list[int], inputs: CheckpointInputs, progress: Progress | None
) -> Checkpoints:
    if inputs.step is not None and inputs.step not in steps:
        raise InputError(
            f"{location.url} has no checkpoint of step {inputs.step}. "
            f"It has: {listing(map(str, reversed(steps)))}."
        )
    if inputs.export:
        raise InputError(
            f"{location.url} holds a trainer's checkpoints, which need no export. Load a step's "
            "folder with that trainer, as in from_pretrained or load_from_checkpoint."
        )
    found = [
        _inspected(location, step, inputs.verify, progress)
        for step in steps
        if inputs.step in (None, step)
    ]
    findings = (
        Finding(
            code="checkpoint_damaged",
            message=f"Step {each.step}: {each.problem}. A resume falls back past it. Check the "
            "storage, or copy the file back from a backup.",
        )
        for each in found
        if each.status == "damaged"
    )
    return Checkpoints(inputs=inputs, checkpoints=tuple(found), findings=tuple(findings))


def _inspected(
    location: Location, step: int, verify: bool, progress: Progress | None
) -> Checkpoint:
    def record(status: CheckpointStatus, size: int = 0, problem: str | None = None) -> Checkpoint:
        folder = folder_of(step)
        return Checkpoint(step=step, bytes=size, status=status, folder=folder, problem=problem)

    try:
        marker = markers.read(location, COMPLETE, step)
    except RestoreError as error:
        return record("newer", problem=str(error).rstrip("."))
    if marker is None:
        return record("incomplete")
    size, problem = sum(marker.files.values()), markers.problem(location, marker, step)
    if verify and not problem:
        problem = _mismatch(location, marker, step, progress)
    if not problem:
        hashed = marker.files.keys() <= marker.xxh3.keys()
        return record("verified" if verify and hashed else "complete", size)
    # A running job may have pruned it meanwhile.
    pruned = markers.read(location, COMPLETE, step) is None
    return record("incomplete") if pruned else record("damaged", size, problem)


def _mismatch(
    location: Location, marker: Marker, step: int, progress: Progress | None
) -> str | None:
    done, total = 0, sum(marker.files.values())
    for name in (each for each in marker.files if each in marker.xxh3):
        digest = xxh3_64()
        try:
            for data in mirroring.parts(location, f"{folder_of(step)}/{name}", marker.files[name]):
                digest.update(data)
                if progress:
                    progress(f"step {step}", done := done + len(data), total)
        except FileNotFoundError:
            return f"{name} is missing"
        if digest.hexdigest() != marker.xxh3[name]:
            return f"{name} does not match its checksum"
    return None
