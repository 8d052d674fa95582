"""Every command and code block runs, or is listed with its reason and another check."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.docs.given import GIVEN
from tests.docs.listed import LISTED
from tests.docs.pages import PAGES, ROOT, Block, blocks
from tests.docs.reader import Reader
from tests.support.jobs import ENV

SLOW = {"drill.md", "notices.md", "transformers.md", "lightning.md", "orbax.md", "trl.md"}
PRINTS = {
    "drill.md": ["The drill passed", "From receipt.json: a drill"],
    "store.md": ["Exported model at step 300", "verified"],
}
LEAVES = {
    "first-plan.md": ["report.html"],
    "reference.md": ["plan.json"],
    "training.md": ["runs/demo/checkpoints/step-000000100-*", "runs/own/ledger/*.jsonl"],
    "transformers.md": ["runs/llm/checkpoint-6/checkpace-complete.json"],
    "trl.md": ["runs/sft/checkpoint-6/adapter_model.safetensors"],
    "lightning.md": ["runs/llm/checkpoint-12/checkpace-complete.json"],
    "orbax.md": ["runs/llm/10"],
    "alternatives.md": ["runs/llm/step-3/.metadata"],
}


@pytest.fixture
def reader(tmp_path, monkeypatch):
    for folder in ("docs", "examples"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    for name, value in (ENV | {"PET_LOCAL_ADDR": "127.0.0.1"}).items():
        monkeypatch.setenv(name, value)
    return Reader(monkeypatch)


def marks_of(page):
    if page.name == "drill.md":
        return [pytest.mark.slow, pytest.mark.thorough]
    return [pytest.mark.slow] if page.name in SLOW else []


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, id=page.name, marks=marks_of(page)) for page in PAGES if any(blocks(page))],
)
def test_docs_page_runs(page, reader):
    reader.names |= GIVEN.get(page.name, dict)()
    for block in blocks(page):
        if listed := next((entry for entry in LISTED if entry.covers(block)), None):
            listed.check(reader, block.text)
        else:
            reader.follow(block)
    printed = " ".join(" ".join(reader.outputs).split())
    assert [text for text in PRINTS.get(page.name, ()) if text not in printed] == []
    assert [pattern for pattern in LEAVES.get(page.name, ()) if not any(Path().glob(pattern))] == []


def test_the_store_example_resumes(reader):
    code, listing, _ = blocks(ROOT / "docs/store.md")
    for start in (0, 300):
        reader.follow(code)
        assert (reader.names["start"], len(reader.names["state"]["losses"])) == (start, 300)
    reader.follow(listing)
    assert reader.outputs[0].count("verified") == 2


def test_nothing_is_listed_in_vain():
    found = [block for page in PAGES for block in blocks(page)]
    assert [entry.pattern for entry in LISTED if not any(map(entry.covers, found))] == []
    assert {*SLOW, *PRINTS, *LEAVES, *GIVEN} <= {block.page.name for block in found}


@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("sh", "checkpace plan --no-such-flag"),
        ("sh", "true, but not one of ours"),
        ("sh", "checkpace checkpoints scheme://elsewhere"),
        ("python", 'dict(cloud="aws")'),
        ("text", "What no command has printed"),
        ("yaml", "a: 1"),
    ],
)
def test_a_wrong_or_unlisted_block_fails(reader, language, text):
    with pytest.raises(AssertionError):
        reader.follow(Block(PAGES[0], language, text))
