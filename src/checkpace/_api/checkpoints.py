import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from checkpace._core.documents.checkpoints import CheckpointInputs, Checkpoints
from checkpace._core.errors import InputError
from checkpace._core.locations import open_location
from checkpace._core.locations.base import described
from checkpace._core.locations.folder import Folder
from checkpace._core.vocabulary import Progress
from checkpace._store import names
from checkpace._store.catalog import Catalog
from checkpace._store.survey import survey
from checkpace.integrations import _survey as trainers


def checkpoints(
    location: str | os.PathLike[str],
    *,
    verify: bool = False,
    step: int | None = None,
    export: str | os.PathLike[str] | None = None,
    part: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    on_progress: Progress | None = None,
) -> Checkpoints:
    """The checkpoints of a `Store` or a trainer's callback. It is safe beside a running job.

    `verify` reads every byte against its checksum. `export` writes the model named `part`, from
    the newest checkpoint or that of `step`, as one safetensors file. Raises `InputError` for a
    location that cannot be read.
    """
    place = open_location(location, storage_options, retry_s=10)
    if isinstance(place, Folder) and not place.path.is_dir():
        raise InputError(f"{location}: there is no such folder. Give the location of a Store.")
    if part is not None and export is None:
        raise InputError("--part chooses the model to export. Give --export FILE too.")
    if export is not None:
        _check_target(export)
    inputs = CheckpointInputs(
        location=place.url,
        verify=verify,
        step=None if step is None else names.read_step(step),
        export=None if export is None else os.fspath(export),
        part=part,
    )
    try:
        if not Catalog(place).names() and (steps := trainers.marked_steps(place)):
            return trainers.survey(place, steps, inputs, on_progress)
        return survey(place, inputs, on_progress)
    except OSError as error:
        raise InputError(f"{described(error)}. Check the place, and your access to it.") from None


def _check_target(export: str | os.PathLike[str]) -> None:
    target = Path(export).resolve()
    if "://" in str(export) or not target.parent.is_dir():
        raise InputError(f"--export {export} is not in a local folder that exists. Make it first.")
    if target.exists() and not target.is_file():
        raise InputError(f"--export {export} is not a file. Name one, like model.safetensors.")
    if names.OWN_FILE.fullmatch(target.name):
        raise InputError(f"--export {export} has a name that checkpoints use. Choose another.")
