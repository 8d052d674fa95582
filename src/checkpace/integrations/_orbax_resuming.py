"""Which checkpoint a JAX script goes on from, and whether it belongs to that checkpoint's run.

The script owns its loop, and may restore a checkpoint only to look at it. So nothing is decided
until it offers a step to save.
"""

from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from checkpace._checkpoints import latest
from checkpace._checkpoints.layout import Damaged, Entry, Provenance
from checkpace._checkpoints.lineage import Lineage, OtherRun, Settings
from checkpace._checkpoints.marks import Marks
from checkpace._checkpoints.order import Name
from checkpace._checkpoints.search import Search
from checkpace._core.errors import RestoreError
from checkpace._core.findings import Finding
from checkpace._core.locations.base import described
from checkpace._core.wording import listing
from checkpace.integrations._orbax_folders import OrbaxFolders


def find_latest(
    layout: OrbaxFolders, find: Callable[[Finding], None]
) -> Name | RestoreError | None:
    """Verify the newest good checkpoint. An error is returned, as a restore by name may work."""
    try:
        return latest.latest(layout, None, find)
    except RestoreError as error:
        return error


def find_step(layout: OrbaxFolders, step: int, verified: Name | None) -> tuple[Name, Provenance]:
    """Find the checkpoint of a step, and verify it unless it is `verified`."""
    url = layout.location.url
    try:
        search, names = Search(url, Marks.read(layout.location), step), layout.names()
        for name in search.candidates(names):
            if not (marker := layout.marker(name)):
                continue
            try:
                if name != verified:
                    layout.verify(name)
            except Damaged as error:
                if layout.was_committed(name):
                    layout.note_damage(name, damaged=True)
                    search.damaged.append(f"{url}/{name.folder}: {error}")
                continue
            layout.note_damage(name, damaged=False)
            return name, marker.provenance
        steps = sorted({name.step for name in names if layout.was_committed(name)}, reverse=True)
    except OSError as error:
        raise RestoreError(f"Could not read step {step}: {described(error)}.") from error
    if failure := search.failure():
        raise RestoreError(failure)
    # Orbax raises this type too.
    raise FileNotFoundError(
        f"{url} has no checkpoint of step {step}. It has: {listing(map(str, steps)) or 'none'}."
    )


def good_names(entries: list[Entry]) -> dict[int, Name]:
    """Give the newest good checkpoint of each step."""
    return {entry.name.step: entry.name for entry in reversed(entries) if entry.is_good}


def listing_of(layout: OrbaxFolders) -> object:
    """Give something that changes when a checkpoint is committed, pruned or rolled back."""
    with suppress(OSError):
        return layout.names(), Marks.read(layout.location).rollbacks()
    return object()


def comparable(shapes: Settings, recorded: Provenance) -> Settings:
    """Leave out the arrays that grow as the run goes on, such as a buffer."""
    return {name: shape for name, shape in shapes.items() if name not in recorded.drifted}


def join_run(lineage: Lineage, step: int, recorded: Provenance, shapes: Settings) -> None:
    """Put the lineage on the run of a checkpoint, or raise `OtherRun`."""
    if shapes and recorded.asked and not shapes.keys() & recorded.asked.keys():
        now, was = (min(names).removeprefix("the shape of ") for names in (shapes, recorded.asked))
        lineage.compare(
            {"the first weight": now}, replace(recorded, asked={"the first weight": was})
        )
    lineage.resume(step, recorded)
    lineage.ask(comparable(shapes, recorded))


def refuse_fresh_start(layout: OrbaxFolders, step: int) -> None:
    """Raise `OtherRun` if the folder has checkpoints, which a resume could take for this run's."""
    if committed := [entry for entry in layout.entries() if entry.status != "incomplete"]:
        raise OtherRun(
            f"Training is at step {step} without having resumed, but {layout.location.url} has a "
            f"checkpoint of step {committed[0].name.step}. Nothing there was changed. Restore "
            "policy.latest() and count on from it, or give a new folder."
        )
