import gzip
import io
from datetime import UTC, datetime, timedelta

import polars as pl
import pytest

from checkpace import InputError
from checkpace._tables import streams
from tests.support.logs import attempts, codes, read

CLEAN = "state,duration,gpus\nfailed,5400,8\ncompleted,1800,16\n"
EXPECTED = [("completed", 1800, 16, None), ("crash", 5400, 8, None)]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\n\n,,\n"),
        "\ufeff" + CLEAN.upper(),
        "Jobs by state, duration and size\n\n# exported today\n" + CLEAN,
        "Final Status;Run time (h);Num GPUs\nError;1,5;8\nSucceeded;0,5;16\n",
        '"state","note","duration","gpus"\n"OOM","a, ""b""\nc","5,400.0","8"\nok,,1800,16\n',
        "status,runtime,ngpus\ncrashed,1h30m,8\ndone,00:30:00,16.0\n",
        '{"state":"failed","duration_ms":5400000,"gpus":8}\n\n'
        '{"gpus":"16","state":"completed","duration_ms":1.8e6}\n',
        '```json\n[{"state":"failed","duration":5400,"gpus":8},\n'
        '{"state":"completed","duration":1800,"gpus":16}]\n```\n',
    ],
)
def test_files_as_people_save_them(write, text):
    assert attempts(write(text.encode())) == EXPECTED
    assert attempts(write(gzip.compress(text.encode()))) == EXPECTED


@pytest.mark.parametrize(
    "spell",
    [
        datetime.isoformat,
        lambda time: str(time.timestamp()),
        lambda time: str(int(time.timestamp() * 1000)),
        lambda time: (time + timedelta(hours=2)).strftime("%Y-%m-%d %H:%M:%S+02:00"),
        *(
            lambda time, pattern=pattern: time.strftime(pattern)
            for pattern in (
                "%Y-%m-%dT%H:%M:%SZ",
                "%d/%m/%Y %H:%M",
                "%m/%d/%Y %I:%M %p",
                "%d.%m.%Y %H:%M:%S",
                "%d %b %Y %H:%M",
                "%Y%m%d%H%M%S",
            )
        ),
    ],
)
def test_date_spellings(write, spell):
    start = datetime(2026, 3, 24, 23, 30, tzinfo=UTC)
    path = write(f"state,start,end,gpus\nok,{spell(start)},{spell(start + timedelta(hours=2))},1\n")
    assert read(path).attempts.select("start", "duration").row(0) == (start.timestamp(), 7200)


@pytest.mark.parametrize("mark", [",", ".", "\xa0"])
def test_epoch_times_with_grouped_digits(write, mark):
    rows = "state;start;end;gpus\nok;1_767_225_600;1_767_229_200;1\n".replace("_", mark)
    assert read(write(rows)).attempts.select("start", "duration").row(0) == (1767225600, 3600)


def test_a_fraction_is_not_taken_for_a_group_of_digits(write):
    with pytest.raises(InputError, match="line 2: start"):
        read(write("state;start;duration;gpus\nok;1,767,225,600.250;60;1\n"))


def test_an_ambiguous_date_needs_its_format(write):
    path = write("state,start,end,gpus\nok,01/02/2026,02/02/2026,1\n")
    with pytest.raises(InputError, match=r"line 2.*day or the month first.*--date-format"):
        read(path)
    assert attempts(path, date_format="%d/%m/%Y")[0][1] == 86400


def test_parquet_with_real_types(write):
    start, buffer = datetime(2026, 1, 1, tzinfo=UTC), io.BytesIO()
    pl.DataFrame(
        {
            "state": pl.Series(["FAILED", "COMPLETED"], dtype=pl.Categorical),
            "start_time": [start, start],
            "run_time": [timedelta(minutes=90), timedelta(minutes=30)],
            "gpus": pl.Series([8, 16], dtype=pl.Int16),
        }
    ).write_parquet(buffer)
    assert attempts(write(buffer.getvalue())) == EXPECTED
    with pytest.raises(InputError, match="cannot be read as Parquet"):
        read(write(buffer.getvalue()[:-30]))


def test_column_and_treat(write):
    path = write("why,took,cards\nzapped,5400,8\nfine,1800,16\n")
    column = {"state": "why", "duration": "took", "gpus": "cards"}
    with pytest.raises(InputError, match=r"'zapped' \(1 row\) and 'fine'"):
        read(path, column=column)
    treat = ["ZAPPED=hardware", "fine=censored", "zaped=crash"]
    assert [row[0] for row in attempts(path, column=column, treat=treat)] == [
        "censored",
        "hardware",
    ]
    assert "treat_unused" in codes(read(path, column=column, treat=treat))


def test_a_constant_size(write):
    path = write("state,duration\nfailed,5\n")
    assert attempts(path, column="nodes=1", gpus_per_node=8) == [("crash", 5, 8, 1)]


def test_where(write):
    path = write("state,duration,gpus,team\nok,1,1,a\nok,2,1,B\nok,3,2,b\nok,4,1,c\n")

    def durations(*where):
        return [row[1] for row in attempts(path, where=where)]

    assert durations("team=b") == [2, 3]
    assert durations("team=a", "team=c") == [1, 4]
    assert durations("team!=a", "gpus=1") == [2, 4]


def test_gaps_are_reported(write):
    path = write("""
        state,start,end,gpus
        running,2026-01-01 00:00,,1
        failed,2026-01-01 00:00,,1
        ok,2026-01-01 00:00,2026-01-01 01:00,1
        ok,2026-01-01 00:00,2026-01-01 01:00,
    """)
    history = read(path)
    assert history.rows.left_out == {"has no duration": 1, "has no size": 1}
    assert codes(history) == {"missing_values", "still_running"}
    assert history.attempts["duration"].to_list() == [3600, 3600]


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"", "is empty"),
        (bytes(range(256)) * 9, "binary file"),
        (CLEAN.encode("utf-16"), "UTF-16"),
        (gzip.compress(CLEAN.encode())[:-9], "damaged or cut short"),
        ("state,duration,gpus\n", "has no rows"),
        ("state,gpus\nok,1\n", "--column duration=COLUMN"),
        ("state,duration,gpus,gpus\nok,1,1,2\n", "two columns named 'gpus'"),
        (CLEAN + "ok,-5,1\n", "line 4: duration '-5' is negative"),
        (CLEAN + "ok,1:30,1\n", "line 4.*hours and minutes or minutes and seconds"),
        (CLEAN + "ok,soon,1\n", "line 4.*not a duration"),
        (CLEAN + "ok,5,many\n", "line 4.*not a number of gpus"),
        (CLEAN + "ok,5,1,1\n", "line 4: has 4 fields"),
        (CLEAN + "ok,5\n", "line 4: has 2 fields"),
        (CLEAN + ",5,1\n", "line 4.*needs a state"),
        (CLEAN + '"ok,5,1\n', "line 4.*never ends"),
        (CLEAN + "x" * 2**21, "limit of 1 MiB"),
        ("state,duration,gpus" + ",c" * 2000 + "\n", "2,000 columns"),
        ("state,start,duration,gpus\nok,1772323200,1,1\nok,1772323200000,1,1\n", "another unit"),
        ("state,start,end,gpus\nok,2026-01-02,2026-01-01,1\n", "line 2.*before the start"),
        ("state,start,end,duration,gpus\nok,2026-01-01,2026-01-02,24,1\n", "duration_h"),
        ('{"state":"ok","duration":1,"gpus":1}\n{"state":\n', "line 2: is not valid JSON"),
    ],
    ids=lambda value: str(value)[-25:],
)
def test_bad_tables(write, content, problem):
    path = write(content)
    with pytest.raises(InputError, match=problem) as error:
        read(path)
    assert str(error.value).startswith(str(path))


def test_the_earliest_bad_line_is_named_although_reading_runs_ahead(write, monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_BYTES", 40)
    monkeypatch.setattr(streams, "_HEAD_BYTES", 40)
    with pytest.raises(InputError, match="line 24: duration '-1'"):
        read(write(CLEAN + "ok,1,1\n" * 20 + "ok,-1,1\n" + "ok,1,1\n" * 7 + "ragged\n"))


def test_an_address_is_only_ever_a_file_name():
    with pytest.raises(InputError, match="No such file"):
        read("http://127.0.0.1:9/jobs.parquet")


@pytest.mark.parametrize(
    "text",
    [
        "state,duration,gpus\nok,1.5,1\n",
        "state,duration,gpus\nok,3600000,1\n",
        "state,start,end,duration,gpus\nok,2026-01-01 00:00,2026-01-01 01:00,10800,1\n",
    ],
)
def test_durations_that_may_not_be_seconds_are_flagged(write, text):
    assert "doubtful_durations" in codes(read(write(text)))
    assert not codes(read(write(CLEAN)))


def test_a_field_can_be_left_unread(write):
    path = write("state,duration,gpu,nodes\nok,60,A100,2\n")
    assert attempts(path, column="gpus=") == [("completed", 60, None, 2)]
