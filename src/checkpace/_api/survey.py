"""List, verify and export a location's checkpoints, whoever wrote them. Nothing is changed."""

from dataclasses import replace
from pathlib import Path

from checkpace._checkpoints.layout import ByteProgress, Damaged, Entry, Layout
from checkpace._core.documents.checkpoints import (
    Checkpoint,
    CheckpointInputs,
    Checkpoints,
    Exported,
)
from checkpace._core.errors import InputError, needing
from checkpace._core.findings import Finding
from checkpace._core.locations.base import Location
from checkpace._core.vocabulary import Progress
from checkpace._core.wording import listing
from checkpace._store.catalog import Catalog
from checkpace._store.reader import CheckpointReader


def survey(layout: Layout, inputs: CheckpointInputs, progress: Progress | None) -> Checkpoints:
    location, entries = layout.location, layout.entries()
    if isinstance(layout, Catalog):
        # A folder that is left with only the user's own files is no checkpoint.
        entries = [entry for entry in entries if entry.bytes or layout.own_files(entry.name)]
    if inputs.step is not None:
        steps = sorted({entry.name.step for entry in entries}, reverse=True)
        if inputs.step not in steps:
            raise InputError(
                f"{location.url} has no checkpoint of step {inputs.step}. "
                f"It has: {listing(map(str, steps)) or 'none'}."
            )
        entries = [entry for entry in entries if entry.name.step == inputs.step]
    if inputs.verify:
        entries = [_verified(layout, entry, progress) for entry in entries]
    exported = _export(layout, entries, inputs, progress) if inputs.export else None
    findings = _findings(entries, exported) if entries else _nothing_found(location)
    return Checkpoints(
        inputs=inputs,
        checkpoints=tuple(map(_record, reversed(entries))),
        exported=exported,
        findings=tuple(findings),
    )


def _reporter(progress: Progress | None, entry: Entry) -> ByteProgress:
    name = f"step {entry.name.step}"
    return lambda done, total: progress(name, done, total) if progress else None


def _verified(layout: Layout, entry: Entry, progress: Progress | None) -> Entry:
    if entry.provenance is None:
        return entry
    try:
        is_hashed = layout.verify(entry.name, _reporter(progress, entry))
    except Damaged as error:
        return _failed(layout, entry, error)
    if entry.provenance.diverged:
        return replace(entry, status="diverged", problem=entry.provenance.diverged)
    if entry.rolled_back:
        return replace(entry, status="rolled_back", problem=None)
    return replace(entry, status="verified" if is_hashed else "complete", problem=None)


def _failed(layout: Layout, entry: Entry, error: Damaged) -> Entry:
    # A running job may have pruned it meanwhile.
    if not layout.was_committed(entry.name):
        return replace(entry, status="incomplete")
    return replace(entry, status="damaged", problem=str(error))


def _export(
    catalog: Layout, entries: list[Entry], inputs: CheckpointInputs, progress: Progress | None
) -> Exported:
    """From the newest whose model verifies. `entries` are updated with what is found damaged."""
    if not isinstance(catalog, Catalog):
        raise InputError(
            f"{catalog.location.url} holds a framework's checkpoints, which need no export. Load a "
            "step's folder with that framework, as in from_pretrained or load_from_checkpoint."
        )
    with needing("torch"):
        from checkpace._store.export import export

    target = Path(str(inputs.export)).resolve()
    for index, entry in enumerate(entries):
        if entry.status == "newer":
            raise InputError(f"Step {entry.name.step} cannot be exported. {entry.problem}.")
        by_name_only = entry.status in ("diverged", "rolled_back")
        if entry.provenance and (inputs.step is not None or not by_name_only):
            source = CheckpointReader([catalog.location], entry.name)
            try:
                return export(source, inputs.part, target, _reporter(progress, entry))
            except Damaged as error:
                entries[index] = _failed(catalog, entry, error)
    problems = "; ".join(
        f"step {each.name.step}: {each.problem or each.status}" for each in entries
    )
    raise InputError(
        f"{catalog.location.url} has no checkpoint that can be exported "
        f"({problems or 'it holds none'}). Check the location."
    )


def _record(entry: Entry) -> Checkpoint:
    return Checkpoint(
        step=entry.name.step,
        bytes=entry.bytes,
        status=entry.status,
        folder=entry.name.folder,
        saved_at=entry.saved_at,
        world_size=entry.world_size,
        parts=entry.parts,
        problem=entry.problem,
        pinned=entry.pinned,
        milestone=entry.milestone,
    )


def _findings(entries: list[Entry], exported: Exported | None) -> list[Finding]:
    found = [
        Finding(
            code="checkpoint_damaged",
            message=f"Step {each.name.step}: {each.problem}. A restore falls back past it. "
            "Check the storage, or copy the file back from a backup.",
        )
        for each in entries
        if each.status == "damaged"
    ]
    if exported and exported.left_out:
        found.append(
            Finding(
                code="not_exported",
                message=f"safetensors holds only dense tensors, so the file lacks "
                f"{listing(exported.left_out)}. Restore the model to get all of it.",
            )
        )
    return found


def _nothing_found(location: Location) -> list[Finding]:
    if not (folders := sorted(location.entries().folders)):
        return []
    return [
        Finding(
            code="other_folders",
            message=f"{location.url} holds the folders {listing(folders)}, which are not named as "
            "checkpace's checkpoints are. If they are inside one, give that folder.",
        )
    ]
