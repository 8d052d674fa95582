import pytest

import checkpace
from tests.support.training import stamped


@pytest.fixture
def location(tmp_path):
    return tmp_path / "checkpoints"


@pytest.fixture
def round_trip(location):
    """Save one state, and restore it into another through a second Store."""

    def run(saved, into, **options):
        with checkpace.Store(location) as store:
            store.save(7, saved)
        with checkpace.Store(location, read_only=True) as store:
            assert store.restore(into, **options) == 7
        return into

    return run


@pytest.fixture
def three(location):
    """A location with the steps 1, 2 and 3."""
    with checkpace.Store(location) as store:
        for step in (1, 2, 3):
            store.save(step, stamped(step))
    return location
