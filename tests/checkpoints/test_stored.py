"""Jobs that were stored in each version of the formats. Never write a sample again."""

import shutil
from pathlib import Path

import pytest

import checkpace
from checkpace import DivergedError, InputError
from tests.support.training import forge, frozen
from tests.support.writers import Job, at, statuses

SAMPLES = Path(__file__).parents[1] / "samples"
every_kind = pytest.mark.parametrize("kind", ["run", "trainer", "lightning"])


def stored(version, kind, tmp_path):
    return shutil.copytree(SAMPLES / f"jobs-v{version}" / kind, tmp_path / kind)


@every_kind
@pytest.mark.parametrize("version", [1, 2])
def test_it_resumes_to_the_weights_of_an_uninterrupted_run(tmp_path, version, kind):
    whole = Job(kind, tmp_path / "whole", 14).run()
    resumed = Job(kind, stored(version, kind, tmp_path), 14).run()
    assert resumed.resumed == (1, 8 if (version, kind) == (1, "run") else 4)
    assert frozen(resumed.model) == frozen(whole.model)
    assert frozen(resumed.optimizer) == frozen(whole.optimizer)


@every_kind
def test_version_2_keeps_its_pin_its_rollback_and_its_settings(tmp_path, kind):
    listed = checkpace.checkpoints(folder := stored(2, kind, tmp_path), verify=True).checkpoints
    assert [(found.step, found.status, found.pinned) for found in listed[-2:]] == [
        (4, "verified", True),
        (6, "rolled_back", False),
    ]
    with pytest.raises(InputError, match=r"is 0\.5 and was 0\.01"):
        Job(kind, folder, 8, lr=0.5).run()


@pytest.mark.parametrize(("kind", "left"), [("run", [2, 14]), ("trainer", [14])])
def test_version_1_is_pruned_apart_from_its_milestones(tmp_path, kind, left):
    """The Run's was saved with keep_every, which kept step 2."""
    Job(kind, folder := stored(1, kind, tmp_path), 14, options={"keep": 1}).run()
    assert sorted(statuses(folder)) == left


def test_version_1_can_be_rolled_back_and_pinned(tmp_path):
    checkpace.checkpoints(folder := stored(1, "run", tmp_path), rollback=6, pin=8)
    assert Job("run", folder, 14, options={"keep": 1}).run().resumed == (1, 6)
    assert statuses(folder) == {2: "complete", 8: "rolled_back", 14: "complete"}


def test_a_divergence_that_version_1_did_not_record_is_found_at_launch(tmp_path):
    with pytest.raises(DivergedError):
        Job("store", tmp_path, 4, at(3, Job.poison)).run()
    for folder in tmp_path.glob("step-*"):
        forge(folder, lambda body: body.pop("provenance"))
    with pytest.raises(DivergedError, match=r"step 4 had already diverged.*--rollback"):
        Job("store", tmp_path, 8).run()
    checkpace.checkpoints(tmp_path, rollback=2)
    assert Job("store", tmp_path, 8).run().resumed == (0, 2)
