"""docs/findings.md has each code once, with a remedy."""

import re

from checkpace._core import severity
from tests.docs.pages import ROOT, rows

ROWS = rows(ROOT / "docs/findings.md")


def test_every_finding_is_listed_once():
    source = "".join(path.read_text("utf-8") for path in (ROOT / "src").rglob("*.py"))
    raised = set(re.findall(r'(?:code=|_find\(\s*|messages\[|messages = \{\s*)"(\w+)"', source))
    assert sorted(code.strip("`") for code, _, _ in ROWS) == sorted(raised)


def test_every_finding_has_a_meaning_and_a_remedy():
    assert [code for code, *cells in ROWS if min(len(cell.split()) for cell in cells) < 2] == []


def test_the_severities_are_those_of_the_table():
    page = (ROOT / "docs/findings.md").read_text("utf-8")
    for name, codes in (("error", severity.ERRORS), ("info", severity.INFO)):
        listed = page.split(f"- **{name}**")[1].split("\n- ")[0]
        assert set(re.findall(r"`(\w+)`", listed)) == codes
        assert codes <= {code.strip("`") for code, _, _ in ROWS}
