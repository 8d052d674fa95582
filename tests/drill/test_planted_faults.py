"""Real scripts are really killed, and the fault that was planted in each is named."""

import pytest

from tests.drill.forking import drill_forked
from tests.support.drills import FAULTS, drill_script, not_passed

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_a_planted_fault_is_named(tmp_path, fault):
    if fault.script == "looped":
        receipt = drill_forked(tmp_path, fault.script, fault.words, **fault.options)
    else:
        receipt = drill_script(fault.script, fault.words, **fault.options)
    failed = not_passed(receipt)
    assert (receipt.passed, receipt.verdict) == (False, "failed")
    assert fault.says in failed[fault.check]
    assert [name for name in failed if name.startswith("state.")] in ([], [fault.check])


def test_a_run_with_no_fault_falls_back_and_saves_on_a_notice(tmp_path):
    receipt = drill_forked(tmp_path, "looped", "", damage=True, notice="TERM")
    assert not_passed(receipt) == {}


def test_a_run_that_diverges_is_refused_with_its_own_error(tmp_path):
    with pytest.raises(AssertionError, match=r"(?s)status 1 by itself.*DivergedError"):
        drill_forked(tmp_path, "looped", "diverges")
