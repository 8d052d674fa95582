"""A run's own record, given where a log of jobs belongs."""

import gzip

import pytest

import checkpace
from tests.support import runs
from tests.support.runs import HOUR, Life

PLAYED = runs.play([Life(HOUR), Life(HOUR, "finished")])


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (runs.megatron(PLAYED), "is a training log.*checkpace review.*--costs"),
        ("2026-01-01 00:00:00 step 1 loss 2.5", "is a training log.*checkpace review.*--costs"),
        (runs.plain(PLAYED), "no header row.*checkpace review"),
        (runs.table(PLAYED), "no column for the state.*checkpace review"),
    ],
    ids=["megatron", "plain", "other", "events"],
)
def test_a_fit_points_to_the_review(write, text, said):
    with pytest.raises(checkpace.InputError, match=said):
        checkpace.fit(write(text))


def test_a_job_may_be_named_like_a_line_of_training(write):
    text = "JobID|State|ElapsedRaw|NNodes|JobName\n1|FAILED|5|1|step 1 loss 2.5\n"
    assert checkpace.fit(write(text)).attempts == 1
    with pytest.raises(checkpace.InputError, match="no column for the size"):
        checkpace.fit(write(text.replace("NNodes", "NCPUS")))


@pytest.mark.parametrize("command", [checkpace.fit, checkpace.review])
def test_a_packed_ledger_is_named_as_one(write, tmp_path, command):
    first = min(runs.ledger(PLAYED, tmp_path / "ledger").iterdir())
    with pytest.raises(checkpace.InputError, match=r"is a ledger.*Give its folder"):
        command(write(gzip.compress(first.read_bytes())))
