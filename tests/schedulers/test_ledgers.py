"""A run's ledger, read as a log of jobs."""

import pytest

from tests.support import runs
from tests.support.logs import attempts, codes, read
from tests.support.runs import HOUR, Life


@pytest.fixture
def ledger(tmp_path):
    """Three attempts, which fall silent, crash and finish. Their lengths put them in that order."""
    lives = [Life(HOUR, "killed"), Life(2 * HOUR, "crash"), Life(3 * HOUR, "finished")]
    return runs.ledger(runs.play(lives), tmp_path / "ledger")


def ends(ledger, **options):
    return [row[0] for row in sorted(attempts(ledger, **options), key=lambda row: row[1])]


def test_each_ending_has_its_cause(ledger):
    assert ends(ledger) == ["hardware", "crash", "completed"]
    assert ends(ledger, where="state=silent") == ["hardware"]


@pytest.mark.parametrize(
    "treat", [["silent=preemption", "crash=censored"], ["NODE_LOST=preemption", "FAILED=censored"]]
)
def test_an_ending_is_treated_by_its_own_name_or_a_schedulers(ledger, treat):
    assert ends(ledger, treat=treat) == ["preemption", "censored", "completed"]
    assert "treat_unused" not in codes(read(ledger, treat=treat))
