"""Documents are saved whole, and the stored ones still open."""

import json
import os

import pytest

import checkpace
from checkpace import InputError
from checkpace._core.documents.kinds import KINDS
from checkpace._core.documents.plan import Plan
from tests.support.samples import SAMPLES, holds


@pytest.mark.parametrize("kind", KINDS)
def test_version_1_opens_whole(kind):
    """These samples stand for what users have stored. Never write them again."""
    path = SAMPLES / f"{kind}-v1.json"
    assert holds(json.loads(KINDS[kind]._load(path).to_json()), json.loads(path.read_text()))


def test_a_version_1_plan_replays(write):
    path = write("state,duration,gpus\npreempted,86400,8\n")
    replay = checkpace.replay(path, plan=SAMPLES / "plan-v1.json")
    assert replay.inputs.save_s == 129
    assert replay.candidates[-1].schedule_s


def test_a_document_comes_back_as_it_was_saved(tmp_path):
    plan = checkpace.plan(mtbf="8h", save="1m")
    plan.save(tmp_path / "plan.json")
    assert Plan._load(tmp_path / "plan.json") == plan


def test_a_failed_save_keeps_the_earlier_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "plan.json").write_text("earlier")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(InputError, match="No space left"):
        checkpace.plan(mtbf="8h", save="1m").save(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('{"kind": "plan", "version": 2}', "Upgrade checkpace"),
        ('{"kind": "fit"}', "is not a plan"),
        ("[" * 100_000, "is not a plan"),
    ],
    ids=["newer", "other", "deep"],
)
def test_other_files_are_refused(write, text, problem):
    with pytest.raises(InputError, match=problem):
        Plan._load(write(text))
