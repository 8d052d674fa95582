import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from checkpace._api.survey import survey
from checkpace._checkpoints import decisions
from checkpace._checkpoints.folders import TRAINER_PREFIX, Folders
from checkpace._checkpoints.layout import Layout
from checkpace._checkpoints.markers import COMPLETE
from checkpace._checkpoints.order import read_step
from checkpace._core.documents.checkpoints import CheckpointInputs, Checkpoints
from checkpace._core.errors import InputError, SaveError
from checkpace._core.findings import Finding
from checkpace._core.locations import open_location
from checkpace._core.locations.base import Location, described
from checkpace._core.locations.folder import Folder
from checkpace._core.vocabulary import Progress
from checkpace._store import names
from checkpace._store.catalog import Catalog, find_store, is_checkpoint
from checkpace.integrations._orbax_folders import OrbaxFolders

_RETRY_S = 10


def checkpoints(
    location: str | os.PathLike[str],
    *,
    verify: bool = False,
    step: int | None = None,
    export: str | os.PathLike[str] | None = None,
    part: str | None = None,
    rollback: int | None = None,
    pin: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
    on_progress: Progress | None = None,
) -> Checkpoints:
    """The checkpoints of a Run, a Store or an adapter. To look is safe beside a running job.

    `verify` reads every byte against its checksum. `export` writes the model named `part`, from
    the newest checkpoint or that of `step`, as one safetensors file. `rollback` makes the next
    launch go on from that step, and stops a job that is still running. `pin` keeps that step for
    good. Raises `InputError` for a location that cannot be read.
    """
    # With a folder, the options are its mirror's.
    in_bucket = "://" in str(location) or (rollback is None and pin is None)
    place = open_location(location, storage_options if in_bucket else None, _RETRY_S)
    if isinstance(place, Folder) and not place.path.is_dir():
        raise InputError(
            f"{location}: there is no such folder. Give the one that the run saves in."
        )
    if part is not None and export is None:
        raise InputError("--part chooses the model to export. Give --export FILE too.")
    if export is not None:
        _check_target(export)
    step, rollback, pin = (None if n is None else read_step(n) for n in (step, rollback, pin))
    try:
        layout = _layout_of(find_store(place, storage_options if in_bucket else None))
        mirror: str | None = None
        findings: list[Finding] = []
        if rollback is not None or pin is not None:
            mirror, findings = _decide(layout, rollback, pin, storage_options)
        inputs = CheckpointInputs(
            location=layout.location.url,
            verify=verify,
            step=step,
            export=None if export is None else os.fspath(export),
            part=part,
            rollback=rollback,
            pin=pin,
            mirror=mirror,
        )
        document = survey(layout, inputs, on_progress)
    except OSError as error:
        raise InputError(f"{described(error)}. Check the place, and your access to it.") from None
    return document.model_copy(update={"findings": (*findings, *document.findings)})


def _layout_of(location: Location) -> Layout:
    if COMPLETE in location.entries().files:
        raise InputError(
            f"{location.url} is one of a trainer's checkpoints. Give the folder above."
        )
    layouts = [Catalog(location), Folders(location, TRAINER_PREFIX), OrbaxFolders(location)]
    return next((layout for layout in layouts if layout.names()), layouts[0])


def _decide(
    layout: Layout, rollback: int | None, pin: int | None, options: Mapping[str, Any] | None
) -> tuple[str | None, list[Finding]]:
    """Roll back or pin, here and in the mirror. It returns the mirror, if that was reached."""
    url = layout.location.url
    if is_checkpoint(layout.location.entries().files):
        raise InputError(f"{url} is one checkpoint, not a folder of them. Give the folder above.")
    layouts, findings = [layout], []
    saved_in, mirror = (isinstance(layout, Folders) and layout.mirrored()) or (None, None)
    if mirror and saved_in == url:
        place = open_location(mirror, options if "://" in mirror else None, _RETRY_S)
        layouts.append(Folders(place, in_place=True))
    elif mirror and mirror != url:
        # A copy of a run's folder must not roll back the original's mirror.
        findings.append(
            Finding(
                code="mirror_unchanged",
                message=f"These checkpoints were saved in {saved_in}, so its mirror was left "
                f"alone until a launch from this folder. If the next launch is on another "
                f"machine, run the same command on {mirror}.",
            )
        )
    try:
        if pin is not None:
            decisions.pin(layouts, pin)
        if rollback is not None:
            decisions.roll_back(layouts, rollback)
    except SaveError:
        raise InputError(f"A job was launched on {url} just now. Run this again.") from None
    return (mirror if len(layouts) > 1 else None), findings


def _check_target(export: str | os.PathLike[str]) -> None:
    target = Path(export).resolve()
    if "://" in str(export) or not target.parent.is_dir():
        raise InputError(f"--export {export} is not in a local folder that exists. Make it first.")
    if target.exists() and not target.is_file():
        raise InputError(f"--export {export} is not a file. Name one, like model.safetensors.")
    if names.OWN_FILE.fullmatch(target.name):
        raise InputError(f"--export {export} has a name that checkpoints use. Choose another.")
