"""A saved document of each kind, drawn as a page."""

import checkpace
from tests.fuzz.campaign import target
from tests.report.documents import DOCUMENTS


@target(lambda: [path.read_bytes() for path in DOCUMENTS.values()], name="saved.json")
def page(path):
    checkpace.report(path, output=(written := path.with_name("report.html")))
    assert written.stat().st_size < 3e6
