from contextlib import nullcontext

import pytest

from tests.drill import recordings
from tests.support import jobs


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    """Have the default scratch folder made in `tmp_path`, and check that it is gone afterwards."""
    for name, value in jobs.ENV.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    yield
    assert not list(tmp_path.glob("checkpace-*"))


@pytest.fixture(
    params=["recorded", pytest.param("live", marks=[pytest.mark.slow, pytest.mark.long])]
)
def recorded_or_live(request):
    """Run the test on recorded traces, and again on real launches among the long tests."""
    with recordings.replaying() if request.param == "recorded" else nullcontext():
        yield
