"""What earlier attempts measured, from their ledger."""

from contextlib import suppress

from checkpace._core import ledger
from checkpace._core.errors import InputError
from checkpace._core.ledger import Cost, Launch
from checkpace._core.locations.base import Location

_MOST_FILES = 50


def recall(location: Location, now: Launch, most: int) -> tuple[list[Cost], bool]:
    """The last costs of launches like this one, oldest first, and whether pacing is the same."""
    costs: list[Cost] = []
    same_pacing, budget = False, _MOST_FILES
    # A ledger that cannot be read is only a lost head start.
    with suppress(OSError, InputError):
        for files in reversed(ledger.writers(location)):
            launch = next((r for r in ledger.read(location, files[0]) if type(r) is Launch), None)
            if launch and (launch.world_size, launch.format) != (now.world_size, now.format):
                break
            for file in reversed(files):
                if len(costs) >= most or (budget := budget - 1) < 0:
                    return costs[-most:], same_pacing
                found = [each for each in ledger.read(location, file) if type(each) is Cost]
                if found and not costs:
                    same_pacing = launch is not None and launch.pacing == now.pacing
                costs = found + costs
    return costs[-most:], same_pacing
