"""Live drills whose results hang on milliseconds, so that they need the machine to themselves."""

import shlex

import pytest

import checkpace
from tests.support.drills import NOTICE, SAVED, codes, not_passed, script, toy

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("saved", [SAVED, "saved", None])
def test_a_sound_script_passes(saved):
    receipt = toy(kills=2, saved=saved, damage=True, notice="sigterm", grace="5s")
    assert not_passed(receipt) == {}
    assert [check.name for check in receipt.checks] == [
        "resume",
        "losses",
        "damage",
        "notice",
        "notice_budget",
    ]
    in_save, other, damage, *notices = receipt.recoveries
    assert in_save.in_save
    for kill in (in_save, other):
        assert (kill.first_step % 7, kill.lost_steps) == (1, kill.at_step - kill.first_step + 1)
        assert kill.at_step >= 20
    assert 7 <= damage.lost_steps <= 14
    # A save writes two files, which take 0.02 s each.
    assert all(notice.lost_steps == 0 and notice.notice_s > 0.04 for notice in notices)
    assert receipt.saves.added_s.median == pytest.approx(0.04, abs=0.03)
    assert (receipt.notices.share, receipt.notices.low) == (1, pytest.approx(0.342, abs=0.001))
    assert codes(receipt) - {"storage_in_memory"} == (set() if saved else {"saves_not_seen"})


def test_a_status_file_and_a_banner_are_taken_for_no_save_and_no_step():
    assert not_passed(toy("shows_first banner history --show 4")) == {}


def test_a_shell_in_the_way_is_foreseen_and_then_seen():
    command = ["sh", "-c", shlex.join(script("toy", "--pace=0.02", "--steps=25")) + "; true"]
    receipt = checkpace.drill(command, saved=SAVED, **NOTICE)
    assert "never reached" in not_passed(receipt)["notice"]
    assert "notice_would_not_arrive" in codes(receipt)
