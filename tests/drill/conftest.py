import pytest

from tests.support import jobs


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    """The default scratch folder is made here, and must be gone afterwards."""
    for name, value in jobs.ENV.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    yield
    assert not list(tmp_path.glob("checkpace-*"))
