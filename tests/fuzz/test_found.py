"""Inputs at the far ends of their ranges, which a short campaign may not reach."""

import polars as pl
import pytest

import checkpace
from checkpace._schedulers.hostlist import expand
from tests.fuzz.targets.documents import LOG
from tests.report.documents import edited


def test_the_limit_on_a_node_list_is_on_all_its_names():
    assert len(expand(pl.DataFrame({"nodelist": ["a[1-600]b[1-1000]"] * 2}))) == 1_200_000
    with pytest.raises(checkpace.InputError, match="over the limit"):
        expand(pl.DataFrame({"nodelist": ["a[1-600000],b[1][1-600000]"]}))


@pytest.mark.parametrize("size", [-1.0, 1.7e308])
def test_an_impossible_value_in_a_plan_is_named(tmp_path, write, size):
    path = edited("plan", tmp_path / "p.json", lambda plan: plan["inputs"].update(size_bytes=size))
    with pytest.raises(checkpace.InputError, match="for size_bytes, which cannot be right"):
        checkpace.replay(write(LOG), plan=path)
