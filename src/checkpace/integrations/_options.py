"""The arguments that the two trainers' callbacks share."""

from typing import NamedTuple

from checkpace._core import drilling, units
from checkpace._core.errors import InputError
from checkpace._core.findings import FindingLog
from checkpace._core.locations import open_location
from checkpace._core.locations.folder import Folder
from checkpace._pacing.settings import TorchOptions, Where, read_settings
from checkpace.integrations._shelf import Shelf


class Options(NamedTuple):
    """Only what the user typed, since a launcher may pickle a callback before it runs."""

    location: Where
    keep: int | None
    mirror: Where | None
    exit_on_notice: bool
    pacing: TorchOptions

    def checked(self) -> "Options":
        if self.pacing.get("reduce"):
            raise InputError("A trainer's ranks agree over torch.distributed. Leave reduce out.")
        if self.keep is not None:
            units.count(self.keep, "keep")
        shelf = self.shelf(FindingLog())
        if shelf.mirror and shelf.mirror.url == shelf.local.url:
            raise InputError("mirror is the checkpoints' own folder. Give another, or none.")
        for each in filter(None, (shelf.local, shelf.mirror)):
            drilling.keep_to_scratch(each.url)
        # Beside the copy that outlives the machine.
        ledger = f"{(shelf.mirror or shelf.local).url}/ledger"
        pacing: TorchOptions = {"ledger": ledger, **self.pacing}
        read_settings(pacing)
        return self._replace(location=shelf.local.path, pacing=pacing)

    def shelf(self, findings: FindingLog) -> Shelf:
        if not isinstance(local := open_location(self.location), Folder):
            raise InputError(f"The trainer writes to a folder. Give one, and mirror={local.url!r}.")
        options = self.pacing.get("storage_options")
        mirror = None if self.mirror is None else open_location(self.mirror, options)
        return Shelf(local, mirror, findings)
