"""A few of the soak's power cuts."""

import pytest

from benchmarks import power_cuts
from tests.support.services import require


@pytest.mark.slow
@pytest.mark.thorough
def test_no_writer_loses_a_checkpoint_unless_fsync_is_off():
    require(not power_cuts.obstacle(), power_cuts.obstacle())
    synced, control = power_cuts.measure(cuts=8, control_cuts=4)
    assert list(synced) == list(control) == ["Store", "Run", "Trainer", "Lightning"]
    for writer, counts in synced.items():
        assert counts.keys() == {"cuts", "saves"}, writer
        assert any(control[writer][fault] for fault in power_cuts.FAULTS), writer
