import itertools
import textwrap

import polars as pl
import pytest
from hypothesis import settings

from benchmarks.harness import DATA

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture
def write(tmp_path):
    """Save text, bytes or a table as a new file, and give its path."""
    numbers = itertools.count()

    def save(content):
        path = tmp_path / f"log{next(numbers)}"
        if isinstance(content, pl.DataFrame):
            content.write_csv(path, separator="|", quote_style="never")
        elif isinstance(content, bytes):
            path.write_bytes(content)
        else:
            path.write_text(textwrap.dedent(content).lstrip("\n"), encoding="utf-8")
        return path

    return save


@pytest.fixture(scope="session")
def data():
    if not DATA.exists():
        pytest.skip("the public traces are not beside the checkout (see docs/benchmarks.md)")
    return DATA
