"""A saved document of each kind, drawn as a page."""

import checkpace
from tests.fuzz.campaign import ROOT, target

SAMPLES = sorted((ROOT / "tests/samples").glob("*-v1.json"))


@target(lambda: [each.read_bytes() for each in SAMPLES], name="saved.json")
def page(path):
    checkpace.report(path, output=(written := path.with_name("report.html")))
    assert written.stat().st_size < 3e6
