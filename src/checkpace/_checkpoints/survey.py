"""Know a location's checkpoints at each save, without asking after every one of them again."""

from dataclasses import replace

from checkpace._checkpoints.layout import Entry, Layout

NEWEST = 4
"""So many of the newest are always inspected, since pruning relies on their being whole."""
IN_TURN = 4
"""So many of the others are too: those that have gone the longest without."""


class Survey:
    """Remembers the checkpoints that were found whole, for the one writer that may change them.

    The location is listed each time, so new and deleted folders, pins and rollbacks are seen at
    once. Only the loss of a file inside an older checkpoint is seen late, when its turn comes.
    """

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._whole: dict[str, Entry] = {}
        """By folder, from the longest ago that each was inspected."""

    def entries(self) -> list[Entry]:
        """Do as `Layout.entries` does."""
        newest = sorted(entry.name for entry in self._whole.values())[-NEWEST:]
        older = [entry for entry in self._whole.values() if entry.name not in newest]
        trusted = {entry.name.folder: entry for entry in older[IN_TURN:]}
        found = self._layout.entries(trusted=trusted)
        if any(entry.name.folder in trusted for entry in _first_good(found)):
            # The newer ones were damaged or rolled back, so a restore would now take this one.
            trusted = {}
            found = self._layout.entries()
        listed = {entry.name.folder for entry in found}
        self._whole = {folder: entry for folder, entry in trusted.items() if folder in listed}
        for entry in found:
            if entry.status in ("complete", "diverged", "rolled_back"):
                # Those last two are told from the provenance and the marks each time.
                whole = replace(entry, status="complete", problem=None)
                self._whole.setdefault(entry.name.folder, whole)
        return found

    def forget(self, folder: str) -> None:
        """Note that the writer is about to change a folder."""
        self._whole.pop(folder, None)


def _first_good(entries: list[Entry]) -> list[Entry]:
    """Pick the checkpoint that a restore would take, and the one that it would fall back to."""
    return [entry for entry in entries if entry.is_good][:2]
