"""What users type is read as they meant it, or refused."""

from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from checkpace import InputError
from checkpace._core import units, wording


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("17s", 17),
        ("1h30m", 5400),
        ("1h 30m", 5400),
        ("3748.25d", 323_848_800),
        ("01:30:00", 5400),
        ("2-00:00:00", 172_800),
        ("PT1H30M", 5400),
        ("1mo15d", 45 * 86400),
        ("1yr12d", 377 * 86400),
        (timedelta(minutes=6), 360),
        (90, 90),
    ],
)
def test_durations(text, seconds):
    assert units.duration(text, "--save") == seconds


@pytest.mark.parametrize("text", ["90", "1e3", "1:30", "-5m", "0s", "1.2.3s", "1,5h", "nan", ""])
def test_doubtful_durations_are_refused(text):
    with pytest.raises(InputError, match=r"^--save "):
        units.duration(text, "--save")


@pytest.mark.parametrize(
    "value", ["1h" + " " * 55 + "x", "P\udcff", "|90", "1yr5", True, None, [1], 10**400]
)
def test_odd_durations_are_refused(value):
    with pytest.raises(InputError, match=r"^--save .* is not a duration"):
        units.duration(value, "--save")


def test_a_time_to_come_is_not_read_as_one_gone_by():
    with pytest.raises(InputError, match="is not a time"):
        units.moment("now+2d", "--until")


def test_a_letter_that_only_looks_like_a_prefix():
    with pytest.raises(InputError, match="is not in FLOPs"):
        units.flops("5\N{KELVIN SIGN}", "--peak-flops")


def test_sizes():
    assert units.size("800GB", "--size") == 8e11
    assert units.size("734GiB", "--size") == 734 * 2**30
    assert units.size("500MB/s", "--bandwidth", per_second=True) == 5e8
    assert units.size("8Gbit/s", "--bandwidth", per_second=True) == 1e9


@pytest.mark.parametrize("text", ["800", "1,5GB", "10Gb", "-1GB", "5 parsecs"])
def test_doubtful_sizes_are_refused(text):
    with pytest.raises(InputError, match=r"^--size "):
        units.size(text, "--size")


def test_moments():
    spellings = ("2026-01-01", "2026-01-01T01:00+01:00", "1767225600")
    assert {units.moment(text, "--since") for text in spellings} == {1767225600}
    ago = units.moment("now", "--until") - units.moment("now-2d", "--since")
    assert ago == pytest.approx(172_800, abs=60)


@given(st.floats(0.01, 1e9))
def test_a_suggested_duration_can_be_typed_back_and_is_enough(seconds):
    assert (
        seconds * (1 - 1e-8)
        <= units.duration(wording.format_duration_for_flag(seconds), "")
        <= seconds * 1.11
    )


@given(st.floats(1e3, 1e18))
def test_a_suggested_size_can_be_typed_back_and_is_enough(size):
    assert size * (1 - 1e-8) <= units.size(wording.format_bytes(size, up=True), "") <= size * 1.011


@given(st.integers(60, 170_000))
def test_an_exact_span_loses_no_second(seconds):
    assert units.duration(wording.format_exact_duration(seconds), "") == seconds
