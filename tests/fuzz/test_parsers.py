"""A short seeded campaign for each parser. `python -m benchmarks fuzz` runs long ones."""

import pytest

from tests.fuzz import campaign

pytest.importorskip("atheris", reason="Atheris is built for Linux on x86-64 only")


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("group", campaign.groups())
def test_each_input_is_read_or_refused(group, tmp_path):
    # Each report takes Matplotlib about a second.
    flags = [campaign.UNGUIDED, "-seed=1", f"-runs={25 if group == 'reports' else 150}"]
    tallies = campaign.launch(tmp_path, campaign.names(group), *flags)
    faults = [fault for tally in tallies.values() for fault in tally.faults]
    assert not faults, "\n".join(faults)
    # Checksums refuse nearly every change to some targets' seeds.
    assert all(tally.tried for tally in tallies.values()), tallies
    assert any(tally.read for tally in tallies.values()), tallies


@pytest.mark.slow
@pytest.mark.thorough
def test_planted_faults_are_caught(tmp_path):
    chosen = [f"tests.fuzz.planted.{name}" for name in ("crash", "hang", "allocation", "refusal")]
    caps = ["-timeout=3", "-rss_limit_mb=250"]
    crash, hang, allocation, refusal = campaign.launch(tmp_path, chosen, "-runs=9", *caps).values()
    assert crash.failed == crash.tried > 1
    assert len(crash.faults) == 1
    assert "KeyError" in crash.faults[0]
    assert (hang.failed, allocation.failed) == (1, 1)
    assert "timeout after" in hang.faults[0]
    assert "out-of-memory" in allocation.faults[0]
    assert refusal.refused == refusal.tried > 1
