"""The reference has all that is public."""

import re

import checkpace
from tests.docs import reference
from tests.docs.pages import ROOT, code_spans

NAMED = set(code_spans(reference.PAGE))


def test_its_commands_are_up_to_date():
    stale = "To regenerate it: make generated"
    assert reference.PAGE.read_text("utf-8") == reference.text(), stale


def test_it_has_every_python_name():
    assert set(checkpace.__all__) <= NAMED


def test_it_has_every_variable_and_no_other():
    source = "".join(path.read_text("utf-8") for path in (ROOT / "src").rglob("*.py"))
    named = {span for span in NAMED if span.startswith("CHECKPACE_")}
    assert named == set(re.findall(r'"(CHECKPACE_\w+)"', source))
