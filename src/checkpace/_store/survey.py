"""List, verify and export a location's checkpoints. The location is not changed."""

from collections.abc import Callable
from pathlib import Path

from checkpace._core.documents.checkpoints import (
    Checkpoint,
    CheckpointInputs,
    Checkpoints,
    Exported,
)
from checkpace._core.errors import InputError, needing
from checkpace._core.findings import Finding
from checkpace._core.locations.base import Location
from checkpace._core.parallel import in_parallel
from checkpace._core.vocabulary import Progress
from checkpace._core.wording import listing
from checkpace._store.catalog import Catalog, Entry
from checkpace._store.manifest import Damaged
from checkpace._store.source import Source


def survey(location: Location, inputs: CheckpointInputs, progress: Progress | None) -> Checkpoints:
    catalog = Catalog(location)
    entries = in_parallel(catalog.inspect, catalog.names(), location.read_threads)
    # A folder that is left with only the user's own files is no checkpoint.
    entries = [each for each in entries if each.bytes or catalog.own_files(each.name)]
    if inputs.step is not None:
        steps = sorted({each.name.step for each in entries}, reverse=True)
        if inputs.step not in steps:
            raise InputError(
                f"{location.url} has no checkpoint of step {inputs.step}. "
                f"It has: {listing(map(str, steps)) or 'none'}."
            )
        entries = [each for each in entries if each.name.step == inputs.step]
    if inputs.verify:
        entries = [_verified(catalog, each, progress) for each in entries]
    exported = _export(catalog, entries, inputs, progress) if inputs.export else None
    findings = _findings(entries, exported) if entries else _nothing_found(location)
    return Checkpoints(
        inputs=inputs,
        checkpoints=tuple(map(_record, reversed(entries))),
        exported=exported,
        findings=tuple(findings),
    )


def _reporter(progress: Progress | None, entry: Entry) -> Callable[[int, int], None]:
    name = f"step {entry.name.step}"
    return lambda done, total: progress(name, done, total) if progress else None


def _verified(catalog: Catalog, entry: Entry, progress: Progress | None) -> Entry:
    if entry.summary is None:
        return entry
    try:
        Source([catalog.location], entry.name).verify(_reporter(progress, entry))
    except Damaged as error:
        return _failed(catalog, entry, error)
    return entry._replace(status="verified", problem=None)


def _failed(catalog: Catalog, entry: Entry, error: Damaged) -> Entry:
    # A running job may have pruned it meanwhile.
    if not catalog.was_committed(entry.name):
        return entry._replace(status="incomplete")
    return entry._replace(status="damaged", problem=str(error))


def _export(
    catalog: Catalog, entries: list[Entry], inputs: CheckpointInputs, progress: Progress | None
) -> Exported:
    """From the newest whose model verifies. `entries` are updated with what is found damaged."""
    with needing("torch"):
        from checkpace._store.export import export

    target = Path(str(inputs.export)).resolve()
    for index, entry in enumerate(entries):
        if entry.status == "newer":
            raise InputError(f"Step {entry.name.step} cannot be exported. {entry.problem}.")
        if entry.summary:
            source = Source([catalog.location], entry.name)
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
    known = entry.summary._asdict() if entry.summary else {"step": entry.name.step}
    return Checkpoint(
        **known,
        bytes=entry.bytes,
        status=entry.status,
        folder=entry.name.folder,
        problem=entry.problem,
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
