"""Markers, retention and the mirror, around files that stand for a framework's."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import checkpace
from checkpace import InputError, RestoreError, SaveError
from checkpace._checkpoints import hashing
from tests.support.jobs import records
from tests.support.object_stores import BUCKET
from tests.support.sessions import latest, launch, options, save
from tests.support.training import flip


def held(folder):
    return sorted(path.name[11:] for path in folder.glob("checkpoint-*"))


def test_damage_is_passed_over_and_not_counted(tmp_path):
    assert latest(chosen := options(tmp_path)) == (None, [])
    save(chosen, 1, 2, 3)
    (tmp_path / "checkpoint-3/inner/weights").write_text("short")
    assert (held(tmp_path), latest(chosen)) == (["2", "3"], ("step 2", ["fell_back"]))
    save(chosen, 4, resumed=2)
    assert held(tmp_path) == ["2", "3", "4"]
    for step in (2, 4):
        (tmp_path / f"checkpoint-{step}/empty").unlink()
    with pytest.raises(RestoreError, match="empty is missing"):
        latest(chosen)


def test_a_flipped_byte_is_passed_over_and_not_counted(tmp_path):
    save(chosen := options(tmp_path), 1, 3)
    assert latest(chosen) == ("step 3", [])
    flip(tmp_path / "checkpoint-3/inner/weights")
    assert latest(chosen) == ("step 1", ["fell_back"])
    save(chosen, 4, resumed=1)
    assert held(tmp_path) == ["1", "3", "4"]
    for step in (1, 4):
        flip(tmp_path / f"checkpoint-{step}/inner/weights")
    with pytest.raises(RestoreError, match="weights does not match its checksum"):
        latest(chosen)


def test_a_marker_without_checksums_opens(tmp_path):
    save(chosen := options(tmp_path), 1)
    marker = json.loads((path := tmp_path / "checkpoint-1/checkpace-complete.json").read_text())
    del marker["xxh3"]
    path.write_text(json.dumps(marker))
    assert latest(chosen) == ("step 1", [])


def test_ranks_that_ask_together_read_once(tmp_path, monkeypatch):
    save(chosen := options(tmp_path), 1, 2)
    flip(tmp_path / "checkpoint-2/inner/weights")
    read, checksums = [], hashing.checksums

    def slowly(location, name, *more):
        read.append(name.folder)
        time.sleep(0.2)
        return checksums(location, name, *more)

    monkeypatch.setattr(hashing, "checksums", slowly)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(latest, [chosen] * 4)) == [("step 1", ["fell_back"])] * 4
    assert read == ["checkpoint-2", "checkpoint-1"]


def test_only_what_was_saved_through_it_is_deleted(tmp_path):
    for name in ("checkpoint-0/mine", "checkpoint-5/mine"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    with pytest.raises(RestoreError, match="checkpoint-5 has no marker"):
        latest(chosen := options(tmp_path, keep=1))
    save(chosen, 1)
    (tmp_path / "checkpoint-1/notes").touch()
    with pytest.raises(KeyError), (session := launch(chosen, 1)).saving(5) as saving:
        {}[(saving.folder / "half").touch()]
    session.attempt.close()
    save(chosen, 5, 6, resumed=1)
    left = {str(path.relative_to(tmp_path)) for path in tmp_path.glob("checkpoint-[015]/*")}
    assert left == {"checkpoint-0/mine", "checkpoint-1/notes", "checkpoint-5/mine"}


@pytest.mark.parametrize("name", ["../outside", "{}/outside"])
def test_a_marker_cannot_name_a_file_outside_its_folder(tmp_path, name):
    save(chosen := options(tmp_path, keep=1), 1)
    (tmp_path / "outside").touch()
    marker = tmp_path / "checkpoint-1/checkpace-complete.json"
    marker.write_text(
        json.dumps(json.loads(marker.read_text()) | {"files": {name.format(tmp_path): 0}})
    )
    with pytest.raises(RestoreError, match="cannot be understood"):
        latest(chosen)
    save(chosen, 2, resumed=1)
    assert (tmp_path / "outside").exists()


def test_a_marker_whose_files_cannot_be_removed(tmp_path):
    save(chosen := options(tmp_path), 1)
    marker = tmp_path / "checkpoint-1/checkpace-complete.json"
    marker.write_text(json.dumps(json.loads(marker.read_text()) | {"files": {"inner": 0}}))
    with pytest.raises(SaveError, match=r"Step 1 was not saved: .*directory"):
        save(chosen, 1, resumed=1)
    assert (tmp_path / "checkpoint-1/inner/weights").exists()


def test_a_mirrors_checksums(tmp_path):
    save(chosen := options(tmp_path / "run", tmp_path / "mirror"), 1, 2, 3)
    assert held(tmp_path / "mirror") == ["2", "3"]
    assert all(cost["lag_s"] > 0 for cost in records(tmp_path / "mirror/ledger", "cost"))
    shutil.rmtree(tmp_path / "run")
    flip(tmp_path / "mirror/checkpoint-3/inner/weights")
    assert latest(chosen) == ("step 2", ["fell_back"])
    assert held(tmp_path / "run") == ["2"]
    flip(tmp_path / "run/checkpoint-2/inner/weights")
    assert latest(chosen) == ("step 2", ["fell_back"])
    assert (tmp_path / "run/checkpoint-2/inner/weights").read_text() == "step 2" * 1000


def test_a_save_that_is_not_mirrored_is_an_error(tmp_path):
    (tmp_path / "mirror").mkdir()
    (tmp_path / "mirror/checkpoint-1").touch()
    with pytest.raises(SaveError, match="Step 1 was not mirrored"):
        save(options(tmp_path / "run", tmp_path / "mirror"), 1)


@pytest.mark.slow
def test_a_mirror_on_gcs(gs, tmp_path):
    save(chosen := options(tmp_path / "run", f"gs://{BUCKET}/mirror"), 1, 2, 3)
    shutil.rmtree(tmp_path / "run")
    assert latest(chosen) == ("step 3", [])
    assert len(gs.glob(f"{BUCKET}/mirror/checkpoint-*/**/weights")) == 2


def test_version_1_opens(tmp_path):
    """The sample stands for what users have stored. Never write it again."""
    shutil.copytree(Path(__file__).parents[1] / "samples/mirror-v1", tmp_path / "mirror")
    assert latest(options(tmp_path / "run", tmp_path / "mirror")) == ("step 1", [])


def test_bad_arguments(tmp_path):
    for arguments in [(tmp_path, tmp_path), (tmp_path, None, 0), (tmp_path, "ftp://x")]:
        with pytest.raises(InputError):
            options(*arguments)


@pytest.mark.parametrize("which", ["local", "mirror"])
def test_the_checkpoints_command_lists_and_verifies_them(tmp_path, which):
    def statuses(**options):
        found = checkpace.checkpoints(tmp_path / which, **options)
        return {entry.step: entry.status for entry in found.checkpoints}

    save(options(tmp_path / "local", tmp_path / "mirror", keep=3), 1, 2, 10)
    flip(tmp_path / which / "checkpoint-10/inner/weights")
    (tmp_path / which / "checkpoint-1/empty").unlink()
    assert statuses() == {1: "damaged", 2: "complete", 10: "complete"}
    assert statuses(verify=True) == {1: "damaged", 2: "verified", 10: "damaged"}
    assert statuses(step=2) == {2: "complete"}
    with pytest.raises(InputError, match="need no export"):
        statuses(export=tmp_path / "model")
    with pytest.raises(InputError, match="Give the folder above"):
        checkpace.checkpoints(tmp_path / which / "checkpoint-2")


def test_a_fresh_start_is_refused_where_only_the_mirror_has_a_run(tmp_path):
    save(options(tmp_path / "old", tmp_path / "mirror"), 5)
    with pytest.raises(InputError, match="has a checkpoint of step 5"):
        save(options(tmp_path / "new", tmp_path / "mirror"), 1)
