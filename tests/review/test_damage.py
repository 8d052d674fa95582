"""A record with something wrong gives a finding or an error, and never a wrong total."""

import json
import re

import pytest

import checkpace
from checkpace._core.locations import open_location
from tests.support import runs
from tests.support.object_stores import BUCKET
from tests.support.runs import HOUR, Life

LIVES = [Life(2.3 * HOUR), Life(3.1 * HOUR), Life(1.4 * HOUR), Life(2 * HOUR, "finished")]


def codes(review):
    return {finding.code for finding in review.findings} - {"causes_assumed"}


def files(folder):
    return sorted(folder.iterdir())


def shift(path, seconds, from_line=0):
    records = list(map(json.loads, path.read_text().splitlines()))
    for record in records[from_line:]:
        record.update(
            {k: record[k] + seconds for k in record.keys() & {"time_s", "process_start_s"}}
        )
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def test_a_torn_last_line(ledger):
    whole = checkpace.review(folder := ledger(LIVES))
    files(folder)[1].write_bytes(files(folder)[1].read_bytes()[:-20])
    torn = checkpace.review(folder)
    assert codes(torn) == {"torn_line"}
    assert (torn.wall_s, torn.productive_s) == pytest.approx((whole.wall_s, whole.productive_s))


def test_a_missing_attempt_is_unaccounted_and_not_downtime(ledger):
    whole = checkpace.review(folder := ledger(LIVES))
    files(folder)[1].unlink()
    review = checkpace.review(folder)
    assert codes(review) == {"attempt_missing"}
    assert review.wall_s == pytest.approx(whole.wall_s)
    assert review.losses_s["unaccounted"] == pytest.approx(3.1 * HOUR + 1200, abs=60)
    assert review.productive_s == pytest.approx(whole.productive_s - whole.attempts[1].productive_s)


def test_a_missing_first_attempt(ledger):
    files(folder := ledger(LIVES))[0].unlink()
    assert codes(checkpace.review(folder)) == {"starts_midway"}


@pytest.mark.parametrize("back", [90, HOUR, 30 * HOUR])
def test_a_clock_that_steps_back_in_an_attempt(ledger, back):
    whole = checkpace.review(folder := ledger(LIVES))
    shift(files(folder)[1], -back, from_line=100)
    for path in files(folder)[2:]:
        shift(path, -back)
    review = checkpace.review(folder)
    assert codes(review) == {"clock_stepped_back"}
    assert review.losses_s == pytest.approx(whole.losses_s, abs=1)
    assert review.wall_s == pytest.approx(whole.wall_s, abs=1)


def test_a_node_whose_clock_is_a_day_behind(ledger):
    whole = checkpace.review(folder := ledger(LIVES))
    for path in files(folder)[2:]:
        shift(path, -24 * HOUR)
        path.rename(path.with_name(path.name.replace("20260101", "20251231")))
    review = checkpace.review(folder)
    assert codes(review) == {"clock_stepped_back"}
    assert review.productive_s == pytest.approx(whole.productive_s)
    assert review.wall_s == pytest.approx(whole.wall_s - 600, abs=30)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('"version":1', '"version":2', "format version 2. Upgrade"),
        ('"type":"restore"', '"type":restore"', "line 3"),
        ('"step":1,', '"step":1e30,', "cannot be true"),
    ],
)
def test_what_cannot_be_read(ledger, command, old, new, said):
    path = files(folder := ledger(LIVES))[0]
    path.write_text(path.read_text().replace(old, new))
    result = command("review", folder)
    assert (result.exit_code, result.stdout, said in result.stderr) == (2, "", True)


def test_records_of_a_later_release_are_passed_over(ledger):
    whole = checkpace.review(folder := ledger(LIVES))
    with files(folder)[0].open("a") as file:
        file.write('{"type":"weather","time_s":0}\n')
    assert checkpace.review(folder).losses_s == whole.losses_s


@pytest.mark.parametrize(
    ("text", "options", "said"),
    [
        ("", {}, "is empty"),
        ("a\n", {}, "is not a ledger"),
        ("JobID|State|Elapsed\n1|FAILED|01:00:00\n", {}, "--scheduler-log"),
        ("time,event\n2026-01-01 00:00,lunch\n", {}, "line 2: the event 'lunch' is not known"),
        ("time,event\n2026-01-01 00:00,launch\n,end\n", {}, "line 3"),
        ("step 1 loss 2.0\n", {}, "line 1: has no date and time"),
        ("2026-01-01 00:00:00 a\n", {"progress": r"b (?P<step>\d+)"}, "no line matches"),
        ("a", {"progress": r"\d+"}, "no group named step"),
        ("a", {"saved": "("}, "is not a pattern"),
        ("a", {"threshold": 0.2}, "For 20%, write 20"),
        ("a", {"step_flops": 1e15}, "needs both"),
        ("a", {"peak_flops": "fast"}, "is not in FLOPs"),
    ],
)
def test_bad_input(write, text, options, said):
    with pytest.raises(checkpace.InputError, match=re.escape(said)):
        checkpace.review(write(text), **options)


@pytest.mark.parametrize("flag", ["-o", "--prometheus"])
def test_no_input_is_overwritten(write, command, flag):
    path = write(text := runs.table(runs.play(LIVES)))
    assert "overwrite" in command("review", path, flag, path).stderr
    assert path.read_text() == text


@pytest.mark.slow
def test_a_ledger_on_an_object_store(ledger, s3):
    place = open_location(url := f"s3://{BUCKET}/reviewed/ledger")
    for path in files(folder := ledger(LIVES)):
        place.put(path.name, path.read_bytes())
    assert checkpace.review(url.removesuffix("/ledger")).losses == checkpace.review(folder).losses
    assert checkpace.plan(mtbf="8h", costs=url).inputs.save_s == 20
