"""What a table of a run's events may say."""

import pytest

import checkpace

ROWS = "time,event,step,cause\n1767225600,launch,0,\n1767225700,step,10,\n1767225800,step,20,\n"


@pytest.mark.parametrize(
    ("ending", "states"),
    [
        ("hardware", "NODE_FAIL node_failure NodeLost"),
        ("preemption", "PREEMPTED evicted reclaimed"),
        ("crash", "FAILED OUT_OF_MEMORY error OOMKilled"),
        ("finished", "COMPLETED succeeded"),
        ("stopped", "CANCELLED TIMEOUT REQUEUED BOOT_FAIL DEADLINE killed stopped"),
    ],
)
def test_a_cause_can_be_any_state_that_the_manual_lists(write, ending, states):
    for state in states.split():
        review = checkpace.review(write(f"{ROWS}1767225850,interruption,,{state}\n"))
        assert [attempt.ended for attempt in review.attempts] == [ending]


def test_a_field_that_first_appears_late_is_not_lost(write):
    early = '{"time":1767225600,"event":"launch","note":"' + "x" * 600_000 + '"}\n'
    late = '{"time":1767225700,"event":"step","step":10}\n'
    with pytest.raises(checkpace.InputError, match="line 3: has the key 'step'"):
        checkpace.review(write(early + early + late))
