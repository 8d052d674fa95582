"""A short seeded campaign for each parser. `python -m benchmarks fuzz` runs long ones."""

import pytest

from tests.fuzz import campaign

pytest.importorskip("atheris", reason="Atheris is built for Linux on x86-64 only")


@pytest.mark.slow
@pytest.mark.parametrize("name", campaign.names())
def test_each_input_is_read_or_refused(name, tmp_path, monkeypatch):
    monkeypatch.setenv("FUZZ_FOLDER", str(tmp_path))
    done = campaign.launch(name, "-seed=1", "-runs=100")
    assert done.returncode == 0, done.stderr[-4000:]
    assert "Done " in done.stderr
