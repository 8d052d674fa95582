"""Fixtures that the tests of both benchmarks use."""

import pytest


@pytest.fixture
def storage(tmp_path, monkeypatch):
    """Give a folder with a file of the user's. Afterwards, it and TMPDIR must be as they were."""
    folder, temporary = tmp_path / "storage", tmp_path / "t"
    folder.mkdir()
    temporary.mkdir()
    (folder / "mine").write_text("kept")
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setattr("tempfile.tempdir", None)
    yield folder
    assert [entry.name for entry in folder.iterdir()] == ["mine"]
    assert not list(temporary.glob("checkpace*"))
