import json

import pytest

from checkpace import InputError
from tests.support.listings import job, wrapped
from tests.support.logs import attempts, codes, read


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "record", [job(), job(number=wrapped), job(["NODE_FAIL", "REQUEUED"], number=wrapped)]
)
def test_each_release(write, record, indent):
    path = write(json.dumps({"jobs": [record]}, indent=indent))
    assert attempts(path) == [("hardware", 60, 4, 1)]


def test_a_requeued_job_and_a_warning_above_it(write):
    document = json.dumps({"jobs": [job("COMPLETED", 1767229200), job()]}, indent=1)
    path = write(f"sacct: warning: something\n{document}")
    assert [row[0] for row in attempts(path)] == ["completed", "hardware"]


def test_the_recorded_command_gives_findings_and_clips_nothing(write):
    meta = {"command": ["sacct", "-D", "-S", "2026-01-02", "--state=CD", "--json"]}
    history = read(write(json.dumps({"meta": meta, "jobs": [job("COMPLETED")]})))
    assert codes(history) == {"export_window", "filtered_by_state"}
    assert history.attempts["duration"].to_list() == [60]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (json.dumps({"jobs": [job()]}, indent=1)[:-20], "not valid JSON"),
        (json.dumps({"jobs": [job(), {"job_id": 2}]}), "job record 2.*`time`"),
        (json.dumps({"jobs": [], "errors": [{"error": "timeout"}]}), "sacct reported an error"),
        ('{"jobs": ' + "[" * 100_000, "nested too deeply"),
        ('{\n"nodes": []\n}', "neither the 'jobs'"),
    ],
    ids=["cut", "field", "errors", "deep", "other"],
)
def test_bad_documents(write, text, problem):
    with pytest.raises(InputError, match=problem):
        read(write(text))
